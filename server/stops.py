"""Finds stop strings in a stream of bytes, holding back only what may be the start of one."""

from bisect import bisect_left
from collections.abc import Iterable


class StopStrings:
    """One request's stop strings. The work for a token never depends on how much text came before it."""

    def __init__(self, strings: Iterable[str], include_stop: bool) -> None:
        self._sorted = sorted(string.encode() for string in strings)
        self._first_bytes = frozenset(stop[0] for stop in self._sorted)
        self._ending_in: dict[int, tuple[bytes, ...]] = {}
        for stop in self._sorted:
            self._ending_in[stop[-1]] = (*self._ending_in.get(stop[-1], ()), stop)
        self._include_stop = include_stop

    def scan(self, held: bytes, piece: bytes, may_stop: bool) -> tuple[bytes, bytes | None]:
        """The bytes that are now safe to show, and those to hold: None if a stop string has ended the text."""
        if not held and self._first_bytes.isdisjoint(piece):
            return piece, b""
        window = held + piece
        if may_stop and (matches := self._matches(held, piece)):
            start, end = min(matches)
            return window[: end if self._include_stop else start], None
        for start, byte in enumerate(window):
            if byte in self._first_bytes and self._begins_a_stop(window[start:]):
                return window[:start], window[start:]
        return window, b""

    def found(self, held: bytes, piece: bytes) -> str:
        """The stop string that made `scan` end the text."""
        start, end = min(self._matches(held, piece))
        return (held + piece)[start:end].decode()

    def _matches(self, held: bytes, piece: bytes) -> list[tuple[int, int]]:
        window, ending_in = held + piece, self._ending_in
        return [
            (end - len(stop), end)
            for end, byte in enumerate(piece, len(held) + 1)
            if byte in ending_in and window.endswith(ending_in[byte], 0, end)
            for stop in ending_in[byte]
            if window.endswith(stop, 0, end)
        ]

    def _begins_a_stop(self, tail: bytes) -> bool:
        nearest = bisect_left(self._sorted, tail)
        return nearest < len(self._sorted) and self._sorted[nearest].startswith(tail)
