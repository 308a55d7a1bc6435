"""One sequence's state, from the queue to its last token."""

from array import array
from hashlib import sha256

from scheduler.constraint import Constraint
from scheduler.messages import Submit
from scheduler.plan import PAGE_TOKENS

TOKEN_BYTES = array("I").itemsize


class Sequence:
    """There is no prefill or decode phase: only tokens, and a count of the positions that plans have covered."""

    __slots__ = (
        "_hashes",
        "awaited",
        "constraint",
        "end",
        "first_held",
        "first_output",
        "followers",
        "id",
        "live",
        "pages_promised",
        "plain",
        "planned",
        "published",
        "request",
        "room",
        "scored",
        "slot",
        "started",
        "stop_tokens",
        "tables",
        "ticket",
        "tokens",
    )

    def __init__(self, request: Submit, tokens: list[int], ticket: tuple[int, int] = (0, 0)) -> None:
        self.request = request
        self.id = request.id
        self.ticket = ticket  # its place in the queue, which it keeps when preempted
        self.tokens = tokens  # the prompt and all output seen so far
        self.end = len(request.prompt) + request.max_tokens - 1  # positions to compute: the last token needs none
        self.stop_tokens = request.sampling.stop_tokens
        # Whether a result is just a token to append, with no logprobs or grammar.
        self.plain = request.sampling.logprobs is None and not request.score_prompt and request.grammar is None
        self.constraint: Constraint | None = None
        self.scored = 0  # how many of the prompt's logprobs have been given
        self.started = False  # whether the server has been told that it left the queue
        self.live = True  # once false, plans in flight finish and their results are dropped
        self._hashes = [sha256(request.cache_scope).digest()]

        self.slot = -1
        self.planned = 0  # positions below this hold keys and values once the launched plans have run
        self.first_output = 0  # the first position whose result is needed
        self.followers: dict[Sequence, int] = {}  # who waits for this prompt to be computed, and up to where
        self.awaited = 0  # up to where it last waited for another

        self.tables: list[list[int]] = []  # one for each group of layers
        self.first_held: list[int] = []  # for each table, the entries before this one were given back
        self.room = 0  # positions that the tables cover
        self.published = 0  # full pages offered to the prefix cache
        self.pages_promised = 0

    def restarted(self) -> Sequence:
        """What goes back to the queue on preemption. Being a new object, it gets no result of a plan in flight."""
        successor = Sequence(self.request, self.tokens, self.ticket)
        successor.scored, successor.started, successor._hashes = self.scored, self.started, self._hashes
        successor.constraint = self.constraint
        return successor

    @property
    def scoring(self) -> bool:
        return self.request.score_prompt and self.scored < len(self.request.prompt) - 1

    @property
    def unread(self) -> int:
        """Known tokens that no plan has covered yet."""
        return min(len(self.tokens), self.end) - self.planned

    def page_bytes(self, index: int, limit: int) -> bytes:
        """The tokens of one page, leaving out those from position `limit` on."""
        start = index * PAGE_TOKENS
        return array("I", self.tokens[start : min(start + PAGE_TOKENS, limit)]).tobytes()

    def hash_before(self, index: int) -> bytes:
        """Names the cache scope and every token before a page."""
        hashes = self._hashes
        while len(hashes) <= index:
            hashes.append(sha256(hashes[-1] + self.page_bytes(len(hashes) - 1, len(self.tokens))).digest())
        return hashes[index]


def common_tokens(first: bytes, second: bytes) -> int:
    """How many tokens two pages have in common at their start."""
    size = min(len(first), len(second))
    difference = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    return (size * 8 - difference.bit_length()) // (TOKEN_BYTES * 8)
