"""The queue: first come, first served for each caller, and the caller with the fewest running goes first."""

from collections import Counter
from heapq import heapify, heappop, heappush
from itertools import count

from scheduler.sequence import Sequence

Ticket = tuple[int, int]


class WaitingQueue:
    def __init__(self) -> None:
        self.running: Counter[int] = Counter()  # slots held by each caller, which the planner keeps up to date
        self._heaps: dict[int, list[Ticket]] = {}  # by caller; removed sequences are dropped when they surface
        self._sequences: dict[Ticket, Sequence] = {}
        self._arrivals = count()
        self._round = 0
        self._last_round: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._sequences)

    def ticket(self, caller: int) -> Ticket:
        """A caller gets one place in each round, so callers that hold equally many slots take turns."""
        self._last_round[caller] = max(self._last_round.get(caller, 0) + 1, self._round)
        return self._last_round[caller], next(self._arrivals)

    def push(self, sequence: Sequence) -> None:
        self._sequences[sequence.ticket] = sequence
        heappush(self._heaps.setdefault(sequence.request.caller, []), sequence.ticket)

    def first(self) -> Sequence:
        _, ticket = min((self.running[caller], heap[0]) for caller, heap in self._heaps.items())
        self._round = max(self._round, ticket[0])
        return self._sequences[ticket]

    def remove(self, sequence: Sequence) -> None:
        del self._sequences[sequence.ticket]
        heap = self._heaps[sequence.request.caller]
        if len(heap) > 2 * len(self._sequences):
            heap[:] = {ticket for ticket in heap if ticket in self._sequences}
            heapify(heap)
        while heap and heap[0] not in self._sequences:
            heappop(heap)
        if not heap:
            del self._heaps[sequence.request.caller]
