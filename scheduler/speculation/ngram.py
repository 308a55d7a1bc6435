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

    def match(self) -> tuple[int, int]:
        """The length of the best match for the latest tokens, and how far back it is."""
        # Ids that are not characters all become one, which at worst gives a poor match.
        self._text += array("I", self._tokens[len(self._text) :]).tobytes().decode(UTF_32, "replace")
        text, distances = self._text, []
        stop = len(text) - 1
        # A longer run ends no later than the latest shorter one, so together these pass over the text once.
        for size in GRAM_SIZES:
            if (start := text.rfind(text[-size:], 0, stop)) < 0:
                break
            stop = start + size
            distances.append(len(text) - stop)
        # Stay with the text that was being copied unless another matches better.
        self._distance = max(dict.fromkeys([self._distance, *reversed(distances)]), key=self._match_length)
        return self._match_length(self._distance), self._distance

    def _match_length(self, distance: int) -> int:
        tokens, length = self._tokens, 0
        most = min(MATCH_LENGTHS[-1], len(tokens) - distance) if distance else 0
        while length < most and tokens[-1 - length] == tokens[-1 - length - distance]:
            length += 1
        return length


class NgramDrafter:
    def __init__(self) -> None:
        self._histories: dict[Sequence, _History] = {}
        self._acceptance = [Acceptance(prior=length / (length + 3)) for length in MATCH_LENGTHS]

    def draft(self, round: Round, length: int | None) -> None:
        for sequence in round.streams:
            if sequence not in self._histories:
                self._histories[sequence] = _History(sequence.tokens)
            matched, distance = self._histories[sequence].match()
            if matched < (2 if length else 1):
                continue
            draft = Draft(sequence)
            for offset in range(min(length or MOST_DRAFTS, sequence.end - sequence.planned)):
                # A match that runs into the present is a loop, and goes round again.
                token = sequence.tokens[offset % distance - distance]
                draft.add(token, self._acceptance[bisect_right(MATCH_LENGTHS, matched + offset) - 1])
                if draft.chance < LEAST_CHANCE and not length:
                    break
            round.offer(draft)

    def forget(self, sequence: Sequence) -> None:
        self._histories.pop(sequence, None)
