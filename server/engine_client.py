"""The server's end of the engine process: starts it, talks to it and sees it die."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from model_runner.settings import RunnerInfo, StartupError
from scheduler.messages import Report
from server.children import start_child
from server.wire import FrameReader, FromEngine, Loaded, LoadFailed, ToEngine, frame

PULSE_SECONDS = 0.5


class EngineClient(asyncio.Protocol):
    def __init__(self, module: str) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = start_child(module, theirs.fileno(), pass_fds=[theirs.fileno()])
        self._reader = FrameReader(FromEngine)
        self._load_result: Loaded | LoadFailed | None = None
        self._load_ended = asyncio.Event()
        self._closed = asyncio.Event()
        self._silent_seconds = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()  # it holds nothing that needs saving
        self._process.wait()

    async def connect(self, on_report: Callable[[Report], None]) -> None:
        self._on_report = on_report
        self._transport, _ = await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=self._socket)

    def send(self, message: ToEngine) -> None:
        """Never blocks: the transport keeps what the pipe cannot take yet."""
        if not self._transport.is_closing():
            self._transport.write(frame(message))

    async def loaded(self) -> RunnerInfo:
        await self._load_ended.wait()
        if not isinstance(self._load_result, Loaded):
            raise StartupError(await self.death())
        return self._load_result.info

    async def failure(self, stall_seconds: float) -> str:
        """Waits for a loaded engine to end or to stop making progress, and says which."""
        # Pulses are counted and no clock is read, so that a machine which was suspended is not taken for a stall.
        while self._silent_seconds < stall_seconds:
            self.send([])  # an idle engine answers this with a report
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closed.wait(), PULSE_SECONDS)
                return await self.death()
            self._silent_seconds += PULSE_SECONDS
        return f"the engine made no progress for {stall_seconds:g} s (--stall-seconds)"

    async def death(self) -> str:
        """Waits for the engine to end, and says why it did."""
        await self._closed.wait()
        if isinstance(self._load_result, LoadFailed):
            return self._load_result.reason
        status = await asyncio.to_thread(self._process.wait)
        if status == -9:
            return "the engine process was killed, which most often means that memory ran out"
        return f"the engine process ended with status {status}"

    def data_received(self, data: bytes) -> None:
        for message in self._reader.feed(data):
            if isinstance(message, Report):
                if message.seconds or message.outputs or not message.stats.running + message.stats.waiting:
                    self._silent_seconds = 0.0
                self._on_report(message)
            else:
                self._load_result = message
                self._load_ended.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set()
        self._load_ended.set()
