"""Receives request bodies, within the limits on their size."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request

from server import limits
from server.errors import ApiError


class Intake:
    """One key's bodies on their way to the engine. Each key has its own, so that none can take all the room."""

    def __init__(self) -> None:
        self.threads = asyncio.Semaphore(2)  # its share of asyncio's pool, for large bodies and large replies
        self._bytes = 0

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        _check_size(int(request.headers.get("content-length", 0)))
        chunks, size = [], 0
        try:
            async for chunk in request.stream():
                chunks.append(chunk)
                size += len(chunk)
                self._bytes += len(chunk)
                _check_size(size)
                if self._bytes > limits.PENDING_BODY_BYTES:
                    raise ApiError("Too many large requests at once. Try again shortly.", code="queue_full", status=429)
            chunks = [b"".join(chunks)]
            yield chunks[0]
        finally:
            self._bytes -= size


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise ApiError(f"The request body is larger than {limits.BODY_BYTES >> 20} MiB.", status=413)
