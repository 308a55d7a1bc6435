"""Sends a generation to its client, streamed or whole, and stops it when the client hangs up."""

import asyncio
from typing import Any, Protocol

from msgspec import json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from server.errors import ApiError
from server.events import Event, Usage
from server.generation import Dispatcher, Generation

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Writer(Protocol):
    """How a dialect writes one reply. All but `whole` give server-sent events."""

    streamed: bool

    def opening(self, usage: Usage) -> bytes: ...
    def event(self, event: Event) -> bytes: ...
    def closing(self, usage: Usage) -> bytes: ...
    def failure(self, error: ApiError) -> bytes: ...
    def whole(self, events: list[Event], usage: Usage) -> Any: ...


def json_response(content: Any, status: int = 200) -> Response:
    return Response(json.encode(content), status, media_type="application/json")


class Reply(Response):
    def __init__(self, dispatcher: Dispatcher, generation: Generation, writer: Writer) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._generation = generation
        self._writer = writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._dispatcher.start(self._generation)
        watcher = asyncio.create_task(self._stop_at_hang_up(receive))
        try:
            if self._writer.streamed:
                await self._stream(send)
            else:
                await (await self._collect())(scope, receive, send)
        finally:
            watcher.cancel()
            self._stop()

    async def _stop_at_hang_up(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._stop()

    def _stop(self) -> None:
        self._dispatcher.stop(self._generation, ApiError("The client closed the connection.", status=499))

    async def _stream(self, send: Send) -> None:
        generation, writer = self._generation, self._writer
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        # The opening waits for the first token, so that a client which times its first chunk times the model.
        body = b""
        try:
            events = await generation.read()
            body = writer.opening(generation.usage)
            while events:
                body += b"".join(map(writer.event, events))
                await send({"type": "http.response.body", "body": body, "more_body": True})
                body = b""
                events = await generation.read()
            body = writer.closing(generation.usage)
        except ApiError as error:
            body += writer.failure(error)
        await send({"type": "http.response.body", "body": body})

    async def _collect(self) -> Response:
        generation = self._generation
        events: list[Event] = []
        while more := await generation.read():
            events += more

        def write() -> Response:
            return json_response(self._writer.whole(events, generation.usage))

        # Logprobs can run to many megabytes, and other streams must flow while they are written out.
        return write() if generation.request.prompts[0].sampling.logprobs is None else await asyncio.to_thread(write)
