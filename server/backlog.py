"""Counts what waits for the engine, so that a full queue is refused at once and no key can fill it for the others."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from scheduler.messages import Abort, Report, Submit
from server import limits
from server.errors import ApiError
from server.events import GenerationRequest


class Backlog:
    def __init__(self, most_requests: int, callers: int) -> None:
        self._most_requests = most_requests
        self._callers = callers
        self._waiting: dict[int, Submit] = {}
        self._requests: Counter[int] = Counter()
        self._tokens: Counter[int] = Counter()

    def check(self, caller: int) -> None:
        """One key may use the whole queue while it is alone. The others can then still add their equal share."""
        for counts, most in ((self._requests, self._most_requests), (self._tokens, limits.QUEUED_TOKENS)):
            if counts[caller] * self._callers >= most and counts.total() >= most:
                raise ApiError("The queue is full. Try again shortly.", code="queue_full", status=429)

    @contextmanager
    def holding(self, request: GenerationRequest) -> Iterator[None]:
        """Counts a request while it waits on its way to the engine."""
        tokens = request.choices * sum(len(prompt.tokens) for prompt in request.prompts)
        self._count(request.caller, request.sequences, tokens)
        try:
            yield
        finally:
            self._count(request.caller, -request.sequences, -tokens)

    def on_commands(self, commands: list[Submit | Abort]) -> None:
        for command in commands:
            if isinstance(command, Abort):
                self._leave(command.id)
            else:
                self._waiting[command.id] = command
                self._count(command.caller, 1, len(command.prompt))

    def on_report(self, report: Report) -> None:
        for started in report.started:
            self._leave(started.id)

    def _leave(self, id: int) -> None:
        if submit := self._waiting.pop(id, None):
            self._count(submit.caller, -1, -len(submit.prompt))

    def _count(self, caller: int, requests: int, tokens: int) -> None:
        self._requests[caller] += requests
        self._tokens[caller] += tokens
