"""Drafts by finding the latest tokens earlier in the sequence, and copying what followed them."""

from bisect import bisect_right

from scheduler.sequence import Sequence
from scheduler.speculation.drafting import Draft, Round
from scheduler.speculation.estimates import Acceptance

GRAM_SIZES = (1, 2, 4)
MATCH_LENGTHS = (1, 2, 3, 4, 6, 9, 14, 24)  # acceptance is measured apart for matches from each of these lengths
MOST_DRAFTS = 15
LEAST_CHANCE = 0.05
INDEXED_PER_STEP = 8192  # tokens, for all streams together, so that long prompts do not stall a step


class _Index:
    """For each short run of tokens, the position just after its latest occurrence."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._after: dict[int, int] = {}  # by the run's hash; a collision only gives a poor match
        self._indexed = 0
        self._distance = 0  # back to the text that was copied last

    def extend(self, most: int) -> int:
        """Index up to `most` more tokens, never the last, which would only match itself. Returns how many."""
        start, stop = self._indexed, min(self._indexed + most, len(self._tokens) - 1)
        for size in GRAM_SIZES:
            first = max(start + 1, size)
            columns = [self._tokens[first - back : max(stop + 1 - back, 0)] for back in range(size, 0, -1)]
            self._after.update(zip(map(hash, zip(*columns, strict=False)), range(first, stop + 1), strict=False))
        self._indexed = stop
        return stop - start

    def match(self) -> tuple[int, int]:
        """The length of the best match for the latest tokens, and how far back it is."""
        tokens, end = self._tokens, len(self._tokens)
        # Stay with the text that was being copied unless another matches better.
        distances = [self._distance]
        distances += [end - self._after.get(hash(tuple(tokens[-size:])), end) for size in reversed(GRAM_SIZES)]
        self._distance = max(dict.fromkeys(distances), key=self._match_length)
        return self._match_length(self._distance), self._distance

    def _match_length(self, distance: int) -> int:
        tokens, length = self._tokens, 0
        most = min(MATCH_LENGTHS[-1], len(tokens) - distance) if distance else 0
        while length < most and tokens[-1 - length] == tokens[-1 - length - distance]:
            length += 1
        return length


class NgramDrafter:
    def __init__(self) -> None:
        self._indexes: dict[Sequence, _Index] = {}
        self._acceptance = [Acceptance(prior=length / (length + 3)) for length in MATCH_LENGTHS]

    def draft(self, round: Round, length: int | None) -> None:
        indexable = INDEXED_PER_STEP
        for sequence in round.streams:
            if sequence not in self._indexes:
                self._indexes[sequence] = _Index(sequence.tokens)
            index = self._indexes[sequence]
            indexable -= index.extend(indexable)
            matched, distance = index.match()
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
        self._indexes.pop(sequence, None)
