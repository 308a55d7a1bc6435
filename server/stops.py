"""Finds stop strings in a stream of bytes, holding back only what may be the start of one."""

from bisect import bisect_left


class StopMatcher:
    """Its work for a token depends on the stop strings, never on how much came before."""

    def __init__(self, stops: list[bytes], include_stop: bool) -> None:
        """`stops` must be sorted."""
        self._stops = stops
        self._first_bytes = frozenset(stop[0] for stop in stops)
        self._include_stop = include_stop
        self.held = b""

    def feed(self, piece: bytes, may_stop: bool) -> tuple[bytes, bool]:
        """The bytes that are now safe to show, and whether a stop string ended the text after them."""
        held = self.held
        if not held and self._first_bytes.isdisjoint(piece):
            return piece, False
        window = held + piece
        if may_stop:
            matches = [
                (start, start + len(stop))
                for stop in self._stops
                if (start := window.find(stop, max(0, len(held) - len(stop) + 1))) >= 0
            ]
            if matches:
                start, end = min(matches)
                self.held = b""
                return window[: end if self._include_stop else start], True
        for start, byte in enumerate(window):
            if byte in self._first_bytes and self._begins_a_stop(window[start:]):
                self.held = window[start:]
                return window[:start], False
        self.held = b""
        return window, False

    def _begins_a_stop(self, tail: bytes) -> bool:
        nearest = bisect_left(self._stops, tail)
        return nearest < len(self._stops) and self._stops[nearest].startswith(tail)
