"""The queue: first come, first served for each caller, and callers take turns."""

from heapq import heapify, heappop, heappush
from itertools import count

from scheduler.sequence import Sequence


class WaitingQueue:
    def __init__(self) -> None:
        self._heap: list[tuple[int, int]] = []  # tickets; those of removed sequences are skipped when they surface
        self._sequences: dict[tuple[int, int], Sequence] = {}
        self._arrivals = count()
        self._round = 0
        self._last_round: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._sequences)

    def ticket(self, caller: int) -> tuple[int, int]:
        """A caller gets one place in each round, so a flood from one delays another's request by a single place."""
        self._last_round[caller] = max(self._last_round.get(caller, 0) + 1, self._round)
        return self._last_round[caller], next(self._arrivals)

    def push(self, sequence: Sequence) -> None:
        self._sequences[sequence.ticket] = sequence
        heappush(self._heap, sequence.ticket)

    def first(self) -> Sequence:
        while self._heap[0] not in self._sequences:
            heappop(self._heap)
        self._round = max(self._round, self._heap[0][0])
        return self._sequences[self._heap[0]]

    def remove(self, sequence: Sequence) -> None:
        del self._sequences[sequence.ticket]
        if len(self._heap) > 2 * len(self._sequences):
            self._heap = list(self._sequences)
            heapify(self._heap)
