"""Who may call: API keys, and which web pages may send requests."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from hashlib import sha256
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from model_runner.settings import StartupError
from server.errors import ApiError
from server.settings import Settings

PROBE_PATHS = ("/health", "/ready", "/metrics")
LOCAL_DOMAINS = ("localhost", "internal")  # nobody can register a name under these; Docker's name for its host is one


class Access:
    def __init__(self, settings: Settings, address: str) -> None:
        keys = settings.keys()
        if keys and settings.no_auth:
            raise StartupError("--no-auth was given together with an API key; leave out one of them")
        if not keys and not settings.no_auth and not ip_address(address).is_loopback:
            raise StartupError(
                f"other machines can reach {address}: set a key with --api-key, --api-key-file or TOKENMILL_API_KEY, "
                "or let everyone in with --no-auth"
            )
        # Looking up a digest tells an observer of the timing nothing about the key.
        self._callers = {sha256(key.encode()).digest(): caller for caller, key in enumerate(keys)}
        self.caller_count = max(len(keys), 1)
        self.origins = settings.allowed_origins
        self._local_only = not keys and not settings.no_auth
        self._own_name = settings.host.lower()

    def check(self, scope: Scope) -> int | None:
        """The caller's number, or None on a path that needs no key. Raises ApiError for a request to refuse."""
        headers, path = Headers(scope=scope), scope["path"]
        host = headers.get("host", "").lower()
        # A site can point its own name at 127.0.0.1, which makes its pages same-origin. Only `Host` shows that.
        if self._local_only and not self._is_local(host):
            message = "With no API key, this server answers only at localhost. Start it with --api-key or --no-auth."
            raise ApiError(message, code="host_not_allowed", status=403)
        if (origin := headers.get("origin")) is not None and not self._may_call(origin, host, headers):
            message = f"Pages from {origin[:200]} may not call this server. List the origin in --allowed-origins."
            raise ApiError(message, code="origin_not_allowed", status=403)
        if scope["method"] in ("GET", "HEAD") and (path == "/" or path in PROBE_PATHS or path.startswith("/static/")):
            return None
        return self._caller(headers) if self._callers else 0

    def _is_local(self, host: str) -> bool:
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].removesuffix(".")
        try:
            ip_address(name)
        except ValueError:
            return name in ("", self._own_name) or name.rpartition(".")[2] in LOCAL_DOMAINS
        return True

    def _may_call(self, origin: str, host: str, headers: Headers) -> bool:
        if origin in self.origins or "*" in self.origins:
            return True
        # The browser's own verdict holds behind a proxy that rewrites `Host`, but is not sent over plain HTTP.
        site = headers.get("sec-fetch-site")
        return site == "same-origin" if site else origin.lower() in (f"http://{host}", f"https://{host}")

    def _caller(self, headers: Headers) -> int:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        for key in offered:
            if (caller := self._callers.get(sha256(key.encode()).digest())) is not None:
                return caller
        problem = "The API key is wrong" if any(offered) else "This server needs an API key"
        message = f"{problem}. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise ApiError(message, code="invalid_api_key", status=401)


@dataclass
class Guard:
    """Refuses a request before its body is read, or notes who sent it.

    Plain ASGI, because Starlette's base class for middleware hides a client's hang-up.
    """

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
