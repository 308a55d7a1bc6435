"""Finds a running sequence that is about to compute what a waiting one needs, so that it is computed once."""

from collections.abc import Iterable

from scheduler.page_tables import MIN_SHARED_TOKENS
from scheduler.plan import PAGE_TOKENS
from scheduler.sequence import Sequence, common_tokens


class Leaders:
    """The readers of one step."""

    def __init__(self, earlier: Iterable[Sequence]) -> None:
        self._earlier = list(earlier)
        # A step may admit hundreds. Two with one start get the same hit, so they meet under the tokens that follow it.
        self._admitted: dict[tuple[object, ...], Sequence] = {}

    def add(self, admitted: Sequence) -> None:
        self._admitted[_next_tokens(admitted, admitted.planned)] = admitted

    def find(self, sequence: Sequence, cached: int) -> tuple[Sequence, int] | None:
        """A reader that is worth waiting for, given that `cached` tokens need no wait, and up to which position."""
        stop, index = cached + MIN_SHARED_TOKENS, cached // PAGE_TOKENS
        if stop > sequence.first_output:
            return None
        wanted, admitted = sequence.tokens[cached:stop], self._admitted.get(_next_tokens(sequence, cached))
        for leader in [*self._earlier, admitted] if admitted else self._earlier:
            if leader.tokens[cached:stop] == wanted and leader.hash_before(index) == sequence.hash_before(index):
                shared = _common_start(sequence, leader, index, min(sequence.first_output, leader.end))
                if shared >= max(cached, leader.planned) + MIN_SHARED_TOKENS:
                    return leader, shared
        return None


def _next_tokens(sequence: Sequence, position: int) -> tuple[object, ...]:
    """Equal for sequences that agree up to a little past the position."""
    index = position // PAGE_TOKENS
    return sequence.hash_before(index), *sequence.tokens[index * PAGE_TOKENS : position + MIN_SHARED_TOKENS]


def _common_start(first: Sequence, second: Sequence, index: int, limit: int) -> int:
    """How many of the first `limit` tokens agree, given that the pages before `index` do."""
    while (count := common_tokens(first.page_bytes(index, limit), second.page_bytes(index, limit))) == PAGE_TOKENS:
        index += 1
    return index * PAGE_TOKENS + count
