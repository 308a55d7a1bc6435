"""Gives each request an id, and one line on standard output. The id is the only part that a client can choose."""

import logging
import re
import secrets
import sys
import time
from datetime import UTC, datetime
from typing import Any

from msgspec import json
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.access import PROBE_PATHS
from server.errors import HUNG_UP
from server.generation import Generation
from server.metrics import Metrics

USABLE_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")


class RequestLog:
    def __init__(self, app: ASGIApp, metrics: Metrics, as_json: bool) -> None:
        self._app = app
        self._metrics = metrics
        self._as_json = as_json
        self._logger = logging.Logger("requests")
        self._logger.addHandler(logging.StreamHandler(sys.stdout))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        id = given if USABLE_ID.fullmatch(given) else secrets.token_hex(16)
        arrived, status = time.monotonic(), HUNG_UP

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if scope["path"] not in PROBE_PATHS:
                self._record(scope, id, status, arrived)

    def _record(self, scope: Scope, id: str, status: int, arrived: float) -> None:
        state = scope["state"]
        generation: Generation | None = state.get("generation")
        error = state.get("error") or (generation and generation.error)
        status = error.status if error else status  # a stream that fails has sent 200 already
        self._metrics.responses[status] += 1
        fields: dict[str, Any] = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "id": id,
            "method": scope["method"],
            "path": getattr(scope.get("route"), "path", None),  # the pattern, since a URL can hold anything
            "status": status,
            "error": error.code if error else None,
            "key": state.get("caller"),
        }
        moments: dict[str, float | None] = {}
        if generation:
            usage = generation.usage
            fields["prompt_tokens"] = usage.prompt_tokens
            fields["cached_tokens"] = usage.cached_tokens
            fields["completion_tokens"] = usage.completion_tokens
            moments = {"queue_ms": generation.started_at, "first_token_ms": generation.first_token_at}
        moments["total_ms"] = time.monotonic()
        fields |= {name: round(1000 * (moment - arrived), 1) for name, moment in moments.items() if moment}
        fields = {name: value for name, value in fields.items() if value is not None}
        if self._as_json:
            self._logger.info(json.encode(fields).decode())
        else:
            self._logger.info(" ".join(f"{name}={value}" for name, value in fields.items()))
