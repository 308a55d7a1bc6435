"""uvicorn's HTTP connection, with the limits that it lacks: on clients that send too slowly or stop reading."""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from server import limits


class Connection(HttpToolsProtocol):
    _deadline: asyncio.TimerHandle | None = None  # runs whenever it is the client's turn to send
    _read_check: asyncio.TimerHandle | None = None  # runs whenever the client is behind in reading
    _header_bytes = 0  # received since the last byte that was not part of a header or a trailer

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._allow(limits.HEADER_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._allow(None)
        if self._read_check:
            self._read_check.cancel()

    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        data = bytes(data)
        # Counted from outside, because the parser gathers a header of any length before it reports it.
        while data and not self.transport.is_closing():
            room = limits.HEADER_BYTES - self._header_bytes
            if not room:
                self.send_400_response(f"The request's headers are larger than {limits.HEADER_BYTES >> 10} KiB.")
                return
            part, data = data[:room], data[room:]
            self._header_bytes += len(part)
            try:
                self.parser.feed_data(part)
            except httptools.HttpParserError:
                self.send_400_response("The request is not valid HTTP/1.1.")
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + part[upgrade.args[0] :] + data

    def _decline_upgrade(self) -> bytes:
        """The headers again, without the offer of HTTP/2 that Java's client makes: the parser skips such a body."""
        method = self.parser.get_method()
        if method == b"CONNECT":
            self.send_400_response("This server is not a proxy.")
        self.parser, self._header_bytes = httptools.HttpRequestParser(self), 0
        headers = b"".join(b"%b:%b\r\n" % header for header in self.headers if header[0] != b"upgrade")
        return b"%b %b HTTP/1.1\r\n%b\r\n" % (method, self.url, headers)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"]["connection"] = self
        self._allow(limits.HEADER_SECONDS)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        self._header_bytes = 0
        self._allow(limits.BODY_SECONDS)

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._header_bytes = 0

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        self._header_bytes = 0
        self._allow(self.timeout_keep_alive if self.cycle.response_complete else None)

    def on_response_complete(self) -> None:
        if not self._deadline and not self.pipeline:
            self._allow(self.timeout_keep_alive)  # any stray byte cancels uvicorn's own timer
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_reading(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._read_check:
            self._read_check.cancel()

    def is_gone(self) -> bool:
        return self.transport.is_closing()

    def keeps_up(self) -> bool:
        return not self.flow.write_paused and not self.transport.is_closing()

    def write_chunk(self, data: bytes) -> None:
        """More of a stream whose headers have been sent, for a client that keeps up."""
        self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))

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
