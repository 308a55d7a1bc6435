"""The queue: first come, first served for each caller, and the caller with the fewest running goes first."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from heapq import heappop, heappush
from itertools import count

from scheduler.sequence import Sequence

Ticket = tuple[int, int]  # a round, and the order of arrival


class WaitingQueue:
    def __init__(self) -> None:
        self.running: Counter[int] = Counter()  # slots held or claimed by each caller
        self._heaps: dict[int, list[Ticket]] = defaultdict(list)  # by caller; removed ones go when they surface
        self._turns: list[tuple[int, Ticket]] = []  # sorted: the slots and first ticket of each caller that waits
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

    def first(self) -> Sequence:
        _, ticket = self._turns[0]
        self._round = max(self._round, ticket[0])
        return self._sequences[ticket]

    def push(self, sequence: Sequence) -> None:
        heap = self._drop_turn(sequence.request.caller)
        self._sequences[sequence.ticket] = sequence
        heappush(heap, sequence.ticket)
        self._add_turn(sequence.request.caller)

    def remove(self, sequence: Sequence) -> None:
        heap = self._drop_turn(sequence.request.caller)
        del self._sequences[sequence.ticket]
        if len(heap) > 2 * len(self._sequences):
            heap[:] = sorted({ticket for ticket in heap if ticket in self._sequences})
        while heap and heap[0] not in self._sequences:
            heappop(heap)
        self._add_turn(sequence.request.caller)

    def count_running(self, sequence: Sequence, change: int) -> None:
        """The sequence takes a slot (1) or gives one up (-1)."""
        self._drop_turn(sequence.request.caller)
        self.running[sequence.request.caller] += change
        self._add_turn(sequence.request.caller)

    def _drop_turn(self, caller: int) -> list[Ticket]:
        if heap := self._heaps[caller]:
            del self._turns[bisect_left(self._turns, (self.running[caller], heap[0]))]
        return heap

    def _add_turn(self, caller: int) -> None:
        if heap := self._heaps[caller]:
            insort(self._turns, (self.running[caller], heap[0]))
