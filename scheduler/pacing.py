"""How much of the waiting prompts a step reads, and whose."""

from collections import deque
from collections.abc import Collection
from math import inf, sqrt
from statistics import median_low

from scheduler.plan import Capacity, Chunk
from scheduler.sequence import Sequence

# A stream's gaps must stay under 5 times their usual length, or 250 ms if that is more. Aim lower: timings are noisy.
GAP_FACTOR = 3.5
GAP_SECONDS = 0.175
LONE_SECONDS = 5.0  # for a step with no streams, since arrivals, aborts and the watchdog all wait for its end
DOUBLING_POSITION = 4096  # a first guess at the position where attention doubles the cost of a row


class Pacer:
    """Learns what a prompt row costs: a fixed part, and a part for each position that it attends to."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._row_seconds = 0.0
        self._position_seconds = 0.0
        self._plain_steps: deque[tuple[float, int]] = deque(maxlen=5)  # seconds and streams of steps with no prompt

    def share(self, readers: Collection[Sequence], streams: int) -> dict[Sequence, int]:
        """Rows for each reader, oldest first. Half go to the oldest, so none starves; the rest to the shortest."""
        counts = dict.fromkeys(readers, 0)
        oldest = next(iter(counts))
        rows = self._capacity.step_tokens - streams
        outputs = self._capacity.step_outputs - streams
        if size := self._capacity.own_cache_chunk:
            return _whole_chunks(counts, size, rows, outputs)
        seconds = inf
        if self._row_seconds:
            usual = self._usual_seconds(streams)
            allowed = max(GAP_SECONDS - usual, (GAP_FACTOR - 1) * usual) if streams else LONE_SECONDS
            seconds = max(allowed, self._seconds(oldest.planned, self._capacity.efficient_rows))
        turns = [(oldest, 2)] + [(reader, 1) for reader in sorted(readers, key=_rows_until_useful)]
        for reader, parts in turns:
            start = reader.planned + counts[reader]
            silent = max(reader.first_output - start, 0)
            fitting = min(rows // parts, silent + outputs // parts, self._rows_within(start, seconds / parts))
            count = min(reader.unread - counts[reader], max(fitting, parts - 1))
            counts[reader] += count
            rows -= count
            outputs -= max(count - silent, 0)
            seconds -= self._seconds(start, count)
        return counts

    def observe(self, streams: int, chunks: list[Chunk], seconds: float) -> None:
        """Learn from a step that computed these prompt chunks beside `streams` other sequences."""
        if seconds <= 0:
            return
        if not chunks:
            self._plain_steps.append((seconds, streams))
            return
        rows = sum(chunk.count for chunk in chunks)
        positions = sum(chunk.count * (chunk.start + chunk.count / 2) for chunk in chunks)
        seconds = max(seconds - self._usual_seconds(streams), seconds / 4)
        if not self._row_seconds:
            self._row_seconds = seconds / (rows + positions / DOUBLING_POSITION)
            self._position_seconds = self._row_seconds / DOUBLING_POSITION
        expected = rows * self._row_seconds + positions * self._position_seconds
        if seconds > expected and rows < self._capacity.efficient_rows:
            return  # so small a step shows the fixed cost of a step, not that of a row
        # Go half way to what was seen, each part by its share of the time. The limit keeps one stall from misleading.
        error = min(seconds / expected, 2)
        row_share = rows * self._row_seconds / expected
        pull = 0.5 / (row_share**2 + (1 - row_share) ** 2)
        self._row_seconds *= error ** (pull * row_share)
        self._position_seconds *= error ** (pull * (1 - row_share))

    def _usual_seconds(self, streams: int) -> float:
        """A low estimate of a step for these streams alone."""
        seconds, measured_streams = median_low(self._plain_steps or [(0.0, 1)])
        return max(seconds * min(streams / measured_streams, 1), streams * self._row_seconds)

    def _seconds(self, start: int, count: int) -> float:
        return count * (self._row_seconds + self._position_seconds * (start + count / 2))

    def _rows_within(self, start: int, seconds: float) -> int:
        if seconds == inf:
            return self._capacity.step_tokens
        first, seconds = self._row_seconds + self._position_seconds * start, max(seconds, 0)
        return round(2 * seconds / (first + sqrt(first**2 + 2 * self._position_seconds * seconds)))


def _whole_chunks(counts: dict[Sequence, int], size: int, rows: int, outputs: int) -> dict[Sequence, int]:
    """One chunk for the oldest reader, and one for each of the shortest while there is room."""
    oldest, *others = counts
    for reader in [oldest, *sorted(others, key=_rows_until_useful)]:
        count = min(reader.unread, size)
        needed = max(count - max(reader.first_output - reader.planned, 0), 0)
        if count <= rows and needed <= outputs:
            counts[reader], rows, outputs = count, rows - count, outputs - needed
    return counts


def _rows_until_useful(reader: Sequence) -> int:
    """Rows until the reader gives a token, or lets a sequence that shares its prompt start."""
    return min([reader.unread, *(position - reader.planned for position in reader.followers.values())])
