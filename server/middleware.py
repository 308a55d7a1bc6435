"""What every request passes through. Plain ASGI, because Starlette's own base class hides a client's hang-up."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.access import Access
from server.errors import ApiError


@dataclass
class Guard:
    """Refuses a request before its body is read, or notes who sent it."""

    app: ASGIApp
    access: Access
    refuse: Callable[[Request, Exception], Awaitable[Response]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            scope["state"]["caller"] = self.access.check(scope)
            app = self.app
        except ApiError as error:
            app = await self.refuse(Request(scope), error)
        await app(scope, receive, send)


@dataclass
class Pings:
    """Writes a comment into an event stream that has been silent, so that a proxy does not take it for dead."""

    app: ASGIApp
    seconds: float

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        clock = asyncio.get_running_loop().time
        pinger: asyncio.Task[None] | None = None
        due = 0.0

        async def send_and_note(message: Message) -> None:
            nonlocal pinger, due
            due = clock() + self.seconds
            if message["type"] == "http.response.start":
                if dict(message["headers"]).get(b"content-type", b"").startswith(b"text/event-stream"):
                    pinger = asyncio.create_task(ping())
            elif pinger and not message.get("more_body"):
                pinger.cancel()
            await send(message)

        async def ping() -> None:
            while True:
                await asyncio.sleep(due - clock())
                if clock() >= due:
                    await send_and_note({"type": "http.response.body", "body": b": ping\n\n", "more_body": True})

        try:
            await self.app(scope, receive, send_and_note)
        finally:
            if pinger:
                pinger.cancel()
