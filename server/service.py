"""What the paths share: whether requests are taken, and the way from a request's body to the engine."""

import asyncio
from collections import defaultdict
from collections.abc import Callable

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from scheduler.messages import Abort, Report, Submit
from server.backlog import Backlog
from server.dispatcher import Dispatcher
from server.errors import ApiError
from server.events import GenerationRequest
from server.generation import Generation
from server.intake import Intake
from server.metrics import Metrics
from server.model import ServedModel
from server.reply import Reply, Writer
from server.wire import ToEngine, abridged

INLINE_BODY_BYTES = 4096  # a larger body takes over a millisecond to tokenize, so a thread does it


def shutting_down() -> ApiError:
    return ApiError("The server is shutting down.", code="shutting_down", status=503)


class Service:
    def __init__(self, send: Callable[[ToEngine], None], backlog: Backlog, ping_seconds: float | None) -> None:
        self.metrics = Metrics()
        self.dispatcher = Dispatcher(self._command, self.metrics)
        self.model: ServedModel | None = None  # None while it loads
        self.draining = False
        self._send = send
        self._backlog = backlog
        self._ping_seconds = ping_seconds
        self._intakes: defaultdict[int, Intake] = defaultdict(Intake)

    def _command(self, commands: list[Submit | Abort]) -> None:
        self._backlog.on_commands(commands)
        self._send(abridged(commands))

    def on_report(self, report: Report) -> None:
        self._backlog.on_report(report)
        self.dispatcher.on_report(report)

    def check_alive(self) -> None:
        if refusal := self.dispatcher.refusal:
            raise refusal.with_traceback(None)

    def ready_model(self) -> ServedModel:
        self.check_alive()
        if self.draining:
            raise shutting_down()
        if self.model is None:
            raise ApiError("The model is still loading.", code="model_loading", status=503)
        return self.model

    async def translate[Result](self, request: Request, dialect: Callable[[bytes, ServedModel], Result]) -> Result:
        model, intake = self.ready_model(), self._intakes[request.state.caller]
        async with intake.read(request) as body:
            if len(body) <= INLINE_BODY_BYTES:
                return dialect(body, model)
            async with intake.threads:
                return await asyncio.to_thread(dialect, body, model)

    async def generate(
        self, request: Request, dialect: Callable[[bytes, ServedModel], tuple[GenerationRequest, Writer]]
    ) -> Response:
        model, caller = self.ready_model(), request.state.caller
        self._backlog.check(caller)  # before the work of reading it
        translated, writer = await self.translate(request, dialect)
        self._backlog.check(caller)
        translated = replace(translated, caller=caller, cache_scope=caller.to_bytes(4) + translated.cache_scope)
        if grammar := translated.grammar:
            with self._backlog.holding(translated):
                await model.grammars.check(grammar, translated.sequences, caller, request.state.connection.is_gone)
        request.state.generation = generation = Generation(translated, model.prompter.vocabulary)
        return Reply(self.dispatcher, generation, writer, self._ping_seconds, self._intakes[caller].threads)
