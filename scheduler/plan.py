"""What the scheduler asks of a runner, and what it gets back.

A running sequence owns a slot. For each slot the runner remembers the sampling settings, the token at every
position and the page tables, so a plan carries only what changed. The runner writes each token that it samples
into the slot itself, which lets the next plan start before the scheduler has seen that token.
"""

from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct

from scheduler.messages import Logprob, Sampling

PAGE_TOKENS = 64


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Capacity(Struct, frozen=True):
    pages: int  # in one pool, numbered from 0, that all groups of layers draw on
    slots: int
    context: int  # the most tokens in a sequence, prompt and output together; one such always fits the pool
    step_tokens: int  # the most rows in a plan
    step_outputs: int  # the most rows with logits in a plan; never fewer than `slots`
    # One entry for each group of layers, which has a page table of its own: how many of the latest positions
    # (the token's own among them) its attention reads, or None for all.
    windows: tuple[int | None, ...] = (None,)
    plans_in_flight: int = 1
    # Below about this many rows a step's time hardly grows with its rows, so smaller chunks gain nothing.
    efficient_rows: int = 1
    # Set by a runner that keeps a cache of its own for each sequence, and whose bits depend on where a prompt is cut.
    # Prompts are then cut every this many tokens, a sequence starts only when all its pages can be promised, and there
    # are no prefix hits, drafts or preemption. A plan must have room for one such chunk beside a row for each slot.
    own_cache_chunk: int | None = None

    def window_pages(self, window: int | None) -> int:
        """The most pages that one table holds at once. A step's first row reads a window, and the others add to it."""
        return pages_for(self.context) if window is None else pages_for(window + self.step_tokens) + 1

    def most_pages(self, tokens: int) -> int:
        """The most that a sequence of this length holds at once."""
        return sum(min(pages_for(tokens), self.window_pages(window)) for window in self.windows)


class Admission(Struct, frozen=True):
    """A sequence takes a slot, when it first runs and again after each preemption."""

    slot: int
    prompt_length: int
    choice: int
    sampling: Sampling


class TokenWrite(Struct, frozen=True):
    """Tokens for a slot, from `position` on: all known ones at admission, and later any drafts."""

    slot: int
    position: int
    tokens: list[int]


class PageWrite(Struct, frozen=True):
    """Entries for one of a slot's page tables, from `index` on. Entry i holds positions from i * PAGE_TOKENS."""

    slot: int
    group: int
    index: int
    pages: list[int]


class Chunk(Struct, frozen=True, gc=False):
    """Compute `count` positions of a slot from `start`, and give a result for the last `outputs` of them.

    The result for position p is the token at p + 1. Inside the prompt that token is given, and is only scored.
    Past the prompt it is sampled and written to the slot.
    """

    slot: int
    start: int
    count: int
    outputs: int


class StepPlan(Struct, frozen=True):
    """Applied in the order of its fields.

    Every chunk stores a layer's keys and values before any chunk reads them, so a chunk may read a page that
    another chunk of the same plan fills. A copy comes earlier, and sees only the work of earlier plans.
    """

    admissions: list[Admission]
    token_writes: list[TokenWrite]
    page_writes: list[PageWrite]
    page_copies: list[tuple[int, int]]  # (source, destination); all sources are read before any is overwritten
    chunks: list[Chunk]  # at least one, and at most one for a slot


class StepResult(Struct, frozen=True):
    tokens: list[int]  # one for each output row, in the order of the plan's chunks
    logprobs: dict[int, Logprob]  # by output row, for the sequences that asked
    seconds: float
    # Only from a runner that drafts: for each output row, the chosen token's probability after temperature
    # (at temperature 1, for a greedy sequence).
    confidence: list[float] = []
    # Only from a runner with `own_cache_chunk`: by slot, why a chunk could not be computed. Its tokens mean nothing.
    failures: dict[int, str] = {}


class Runner(Protocol):
    """Each plan gets `forward`, then `sample`, and later `result`. Plans take effect in the order given."""

    @property
    def capacity(self) -> Capacity: ...

    def forward(self, plan: StepPlan) -> None:
        """Start computing the plan's logits. May return before they are done."""

    def sample(self, masks: Mapping[int, bytes] | None = None) -> None:
        """Start choosing tokens from the logits of the latest `forward`. May return before they are chosen.

        `masks` limits some output rows. Bit `token % 8` of byte `token // 8` allows a token, and a mask is padded
        to a multiple of four bytes. An earlier plan's `result` may be asked for between `forward` and this.
        """

    def result(self) -> StepResult:
        """Wait for the oldest plan in flight."""

    def release(self, slot: int) -> None:
        """The slot's sequence has ended. Only a runner with `own_cache_chunk` is told."""
