"""The HTTP process from start to end. It answers while the model loads, and ends when the engine does."""

import asyncio
import os
import signal
import socket
import sys
import time
from pathlib import Path
from types import FrameType

import psutil
import uvicorn
import uvloop
from starlette.types import ASGIApp

from model_runner.settings import StartupError
from server.access import Access
from server.app import create_app
from server.backlog import Backlog
from server.collector import calm_collector
from server.connection import Connection
from server.dialects.sampling import model_defaults
from server.download import find_model
from server.engine_client import EngineClient
from server.errors import ApiError
from server.model import ServedModel
from server.service import Service, shutting_down
from server.settings import Settings
lazy from server.prompter import Prompter

KEEP_ALIVE_SECONDS = 90  # longer than clients and proxies keep an idle connection, so that they close it first
LAST_WRITE_SECONDS = 3  # how long a client that has stopped reading can delay the exit


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, service: Service, drain_seconds: float) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=LAST_WRITE_SECONDS,
        )
        super().__init__(config)
        self._service = service
        self._drain_seconds = drain_seconds
        self._drain_ends = 0.0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own handler would raise the signal again, and spoil the exit status."""
        if sig != signal.SIGTERM:
            self.should_exit = True
        elif not self._service.draining:
            self._drain_ends = time.monotonic() + self._drain_seconds
            self._service.draining = True

    async def on_tick(self, counter: int) -> bool:
        """Whether to stop. The port stays open during a drain, so that probes and late requests get an answer."""
        if self._service.draining:
            state = self.server_state
            busy = state.tasks or any(each.transport.get_write_buffer_size() for each in state.connections)
            if not busy or time.monotonic() > self._drain_ends:
                return True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.dispatcher.close(shutting_down())
        await super().shutdown(sockets)


def serve(settings: Settings, listener: socket.socket, engine: EngineClient) -> None:
    """Returns after a signal. Raises StartupError when the model cannot be loaded or the engine fails."""
    # Not `uvloop.run`, which at its end would wait for a download's thread.
    uvloop.new_event_loop().run_until_complete(_serve(settings, listener, engine))


async def _serve(settings: Settings, listener: socket.socket, engine: EngineClient) -> None:
    access = Access(settings, listener.getsockname()[0])
    service = Service(
        engine.send, Backlog(settings.max_queued_requests, access.caller_count), settings.sse_ping_seconds
    )
    await engine.connect(service.on_report)
    http = HttpServer(create_app(service, access, settings), service, settings.drain_seconds)

    async def run_model() -> None:
        try:
            service.model = await _load(settings, engine)
            calm_collector()
            _announce(service.model, listener)
            reason = await engine.failure(settings.stall_seconds)
            service.dispatcher.close(ApiError(f"The server failed: {reason}.", code="engine_failed", status=503))
            raise StartupError(reason)
        finally:
            http.should_exit = True

    running = asyncio.create_task(run_model())
    await http.serve([listener])
    if running.done():
        running.result()


async def _load(settings: Settings, engine: EngineClient) -> ServedModel:
    with_weights = settings.load_format != "dummy"
    folder = await asyncio.to_thread(find_model, settings.model, settings.revision, with_weights)
    draft_folder = None
    if settings.draft_model:
        draft_folder = str(await asyncio.to_thread(find_model, settings.draft_model, None, with_weights))
    engine.send(settings.for_runner(str(folder), draft_folder))
    prompter, info = await asyncio.gather(
        asyncio.to_thread(_load_prompter, folder, settings.chat_template, draft_folder), engine.loaded()
    )
    model = ServedModel(settings.served_model_name or settings.model, folder, prompter, info)
    model_defaults(model)  # a bad generation config stops the start, not each request
    model.grammars.prepare()
    return model


def _load_prompter(folder: Path, chat_template: Path | None, draft_folder: str | None) -> Prompter:
    # transformers imports torch if it can, which costs seconds and 240 MB that text does not need.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the other cores belong to the kernels
    prompter = Prompter(folder, chat_template)
    if draft_folder:
        prompter.require_same_tokens(Path(draft_folder))
    return prompter


def _announce(model: ServedModel, listener: socket.socket) -> None:
    info = model.info
    host, port = listener.getsockname()[:2]
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    cut = f" (the model allows {info.model_context})" if info.context < info.model_context else ""
    seconds = time.time() - psutil.Process().create_time()
    print(
        f"Ready in {seconds:.0f} s at http://{address}/v1\n"
        f"  model     {model.name}\n"
        f"  device    {info.device}\n"
        f"  back end  {info.backend}\n"
        f"  context   {info.context} tokens{cut}\n"
        f"  KV cache  {info.kv_tokens} tokens",
        file=sys.stderr,
    )
