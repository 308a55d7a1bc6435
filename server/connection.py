"""uvicorn's HTTP connection, with the limits that it lacks: on clients that send too slowly or stop reading."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from server import limits


class Connection(HttpToolsProtocol):
    _deadline: asyncio.TimerHandle | None = None  # runs whenever it is the client's turn to send
    _read_check: asyncio.TimerHandle | None = None  # runs whenever the client is behind in reading
    _header_bytes: int | None = 0  # None from the end of the headers to the end of the body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._allow(limits.HEADER_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._allow(None)
        if self._read_check:
            self._read_check.cancel()

    def data_received(self, data: bytes) -> None:
        # Counted from outside, because the parser gathers a header of any length before it reports it.
        while data and not self.transport.is_closing():
            if self._header_bytes is None:
                return super().data_received(data)
            room = limits.HEADER_BYTES - self._header_bytes
            if not room:
                return self.send_400_response(f"The request's headers are larger than {limits.HEADER_BYTES >> 10} KiB.")
            part, data = data[:room], data[room:]
            self._header_bytes += len(part)
            super().data_received(part)
        return None

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._allow(limits.HEADER_SECONDS)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._header_bytes = None
        self._allow(limits.BODY_SECONDS)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._header_bytes = 0
        self._allow(self.timeout_keep_alive if self.cycle.response_complete else None)

    def on_response_complete(self) -> None:
        if not self._deadline and not self.pipeline:
            self._allow(self.timeout_keep_alive)  # any stray byte cancels uvicorn's own timer
        super().on_response_complete()  # type: ignore[no-untyped-call, unused-ignore]

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_reading(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._read_check:
            self._read_check.cancel()

    def _allow(self, seconds: float | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None if seconds is None else self.loop.call_later(seconds, self._expire)

    def _expire(self) -> None:
        if self.flow.write_paused:  # a large reply is still on its way, under the reader's own limit
            self._allow(self.timeout_keep_alive)
        else:
            self.transport.abort()

    def _check_reading(self, unsent_before: int | None) -> None:
        """Nothing is written while the client is behind, so what is unsent can only shrink."""
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.transport.abort()
        else:
            self._read_check = self.loop.call_later(limits.READER_SECONDS, self._check_reading, unsent)
