"""Sends a generation to its client, streamed or whole, and stops it when the client hangs up."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Protocol

from msgspec import json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from server.connection import Connection
from server.dispatcher import Dispatcher
from server.errors import ApiError, hung_up
from server.events import Event, Usage
from server.generation import VALUES_A_TURN, Generation

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Writer(Protocol):
    """How a dialect writes one reply. All but `whole` give server-sent events."""

    streamed: bool

    def opening(self, usage: Usage) -> bytes: ...
    def events(self, events: list[Event], usage_of: Callable[[int], Usage]) -> bytes: ...
    def closing(self, usage: Usage) -> bytes: ...
    def failure(self, error: ApiError) -> bytes: ...
    def whole(self, events: list[Event], usage: Usage) -> Any: ...


def json_response(content: Any, status: int = 200) -> Response:
    return Response(json.encode(content), status, media_type="application/json")


class Reply(Response):
    def __init__(
        self,
        dispatcher: Dispatcher,
        generation: Generation,
        writer: Writer,
        ping_seconds: float | None,
        threads: asyncio.Semaphore,
    ) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._generation = generation
        self._writer = writer
        self._ping_seconds = ping_seconds
        self._threads = threads
        self._opened = False
        self._active_at = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._dispatcher.start(self._generation)
        watcher = asyncio.create_task(self._stop_at_hang_up(receive))
        try:
            if self._writer.streamed:
                self._connection: Connection = scope["state"]["connection"]
                await self._stream(send)
            else:
                await (await self._collect())(scope, receive, send)
        finally:
            watcher.cancel()
            self._generation.on_events = None
            self._dispatcher.stop(self._generation, hung_up())

    async def _stop_at_hang_up(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._dispatcher.stop(self._generation, hung_up())

    async def _stream(self, send: Send) -> None:
        generation, writer = self._generation, self._writer
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        generation.on_events = self._write_events
        while not generation.ended.is_set():
            silence_left = self._ping_seconds and self._active_at + self._ping_seconds - time.monotonic()
            try:
                await asyncio.wait_for(generation.ended.wait(), silence_left)
            except TimeoutError:
                self._ping_if_silent()
        body = self._take_events()
        while generation.events and not self._connection.is_gone():
            await send({"type": "http.response.body", "body": body, "more_body": True})
            await asyncio.sleep(0)
            body = self._take_events()
        body += writer.failure(generation.error) if generation.error else writer.closing(generation.usage)
        await send({"type": "http.response.body", "body": body})

    def _write_events(self) -> bool:
        """Straight to the socket: waking a task, and the way down through ASGI, would cost more than all the rest."""
        if not self._connection.keeps_up():
            return False
        if body := self._take_events():
            self._connection.write_chunk(body)
            self._active_at = time.monotonic()
        return bool(self._generation.events)

    def _ping_if_silent(self) -> None:
        if self._ping_seconds and time.monotonic() >= self._active_at + self._ping_seconds:
            self._active_at = time.monotonic()
            if self._connection.keeps_up():
                self._connection.write_chunk(b": ping\n\n")

    def _take_events(self) -> bytes:
        generation, writer = self._generation, self._writer
        events = generation.take_events()
        if self._opened or not events:
            return writer.events(events, generation.usage_of)
        self._opened = True  # only now, so that a client which times its first chunk times the model
        return writer.opening(generation.usage) + writer.events(events, generation.usage_of)

    async def _collect(self) -> Response:
        generation = self._generation
        await generation.ended.wait()
        if generation.error:
            raise generation.error

        def write() -> Response:
            return json_response(self._writer.whole(generation.events, generation.usage))

        if generation.unsent <= VALUES_A_TURN:
            return write()
        async with self._threads:
            return await asyncio.to_thread(write)
