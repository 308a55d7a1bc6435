"""What every request passes through. Plain ASGI, because Starlette's own base class hides a client's hang-up."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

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
