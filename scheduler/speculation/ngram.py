"""Drafts by finding the latest tokens earlier in the sequence, and copying what followed them."""

import sys
from array import array
from bisect import bisect_right

from scheduler.sequence import Sequence
from scheduler.speculation.drafting import Draft, Round
from scheduler.speculation.estimates import Acceptance

GRAM_SIZES = (1, 2, 4)
MATCH_LENGTHS = (1, 2, 3, 4, 6, 9, 14, 24)  # acceptance is measured apart for matches from each of these lengths
MOST_DRAFTS = 15
LEAST_CHANCE = 0.05
UTF_32 = "utf-32-le" if sys.byteorder == "little" else "utf-32-be"


class _History:
    """A sequence's tokens as a string, one character each, which `rfind` searches far faster than attention reads them.

    An index would take some 200 bytes a token, even for choices that share their prompt's pages.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._text = ""
        self._distance = 0  # back to the text that was copied last

    def match(self, drafted: list[int]) -> tuple[int, int]:
        """The length of the best match for the latest tokens, drafted ones too, and how far back it is."""
        self._text += _characters(self._tokens[len(self._text) :])
        text, distances = self._text + _characters(drafted), [self._distance]
        stop = len(text) - 1
        # A longer run ends no later than the latest shorter one, so together these pass over the text once.
        for size in GRAM_SIZES:
            if (start := text.rfind(text[-size:], 0, stop)) < 0:
                break
            stop = start + size
            distances.insert(1, len(text) - stop)
        # Stay with the text that was being copied unless another matches better.
        lengths = {distance: self._match_length(drafted, distance) for distance in dict.fromkeys(distances)}
        self._distance = max(lengths, key=lengths.__getitem__)
        return lengths[self._distance], self._distance

    def _match_length(self, drafted: list[int], distance: int) -> int:
        tokens, last, length = self._tokens, len(drafted) - 1, 0
        most = min(MATCH_LENGTHS[-1], len(tokens) + len(drafted) - distance) if distance else 0
        while length < most and _at(tokens, drafted, last - length) == _at(tokens, drafted, last - length - distance):
            length += 1
        return length


def _at(tokens: list[int], drafted: list[int], index: int) -> int:
    """Counts from the first drafted token."""
    return tokens[index] if index < 0 else drafted[index]


def _characters(tokens: list[int]) -> str:
    """Ids that are not characters all become one, which at worst gives a poor match."""
    return array("I", tokens).tobytes().decode(UTF_32, "replace")


class NgramDrafter:
    def __init__(self) -> None:
        self._histories: dict[Sequence, _History] = {}
        self._acceptance = [Acceptance(prior=length / (length + 3)) for length in MATCH_LENGTHS]

    def draft(self, round: Round, length: int | None) -> None:
        for sequence in round.streams:
            self.extend(draft := Draft(sequence), length)
            if draft.tokens:
                round.offer(draft)

    def extend(self, draft: Draft, length: int | None) -> None:
        """To this length or, given None, for as long as it has a chance."""
        sequence = draft.sequence
        if sequence not in self._histories:
            self._histories[sequence] = _History(sequence.tokens)
        matched, distance = self._histories[sequence].match(draft.tokens)
        if matched < (2 if length else 1):
            return
        most = min(length or MOST_DRAFTS, sequence.end - sequence.planned)
        while len(draft.tokens) < most and (length or draft.chance >= LEAST_CHANCE):
            # A match that runs into the present is a loop, and goes round again.
            token = _at(sequence.tokens, draft.tokens, len(draft.tokens) - distance)
            draft.add(token, self._acceptance[bisect_right(MATCH_LENGTHS, matched) - 1])
            matched += 1

    def forget(self, sequence: Sequence) -> None:
        self._histories.pop(sequence, None)
