"""Requests in flight: sends their sequences to the engine, and hands each step's outputs back to them."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from scheduler.messages import Abort, Output, Report, Submit
from server import limits
from server.choice import Choice
from server.errors import ApiError
from server.events import Event, GenerationRequest, Usage
from server.metrics import Metrics
from server.stops import StopStrings

if TYPE_CHECKING:
    from server.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


class Generation:
    """One request's events. A reader that falls behind takes several steps' events at once."""

    def __init__(self, request: GenerationRequest, vocabulary: "Vocabulary") -> None:
        self.request = request
        stops = StopStrings(request.stop_strings, request.include_stop)
        self.unfinished = len(request.prompts) * request.choices
        self.choices = [Choice(index, request, stops, vocabulary) for index in range(self.unfinished)]
        self.sequence_ids: list[int] = []
        self.cached_tokens = 0
        self.streamed = False
        self.unsent = 0  # tokens, and their alternatives, that are held for the client
        self.started_at: float | None = None
        self.first_token_at: float | None = None
        self._events: list[Event] = []
        self.error: ApiError | None = None
        self._reader: asyncio.Future[None] | None = None

    @property
    def usage(self) -> Usage:
        prompt_tokens = sum(len(prompt.tokens) for prompt in self.request.prompts)
        reasoning_tokens = sum(choice.parser.reasoning_tokens for choice in self.choices if choice.parser)
        completion_tokens = sum(choice.token_count for choice in self.choices)
        return Usage(prompt_tokens, self.cached_tokens, completion_tokens, reasoning_tokens)

    async def read(self) -> list[Event]:
        """The events since the last call, waiting for at least one. Empty once every choice has finished."""
        while not self._events and self.unfinished:
            if self.error:
                raise self.error
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        events, self._events = self._events, []
        if self.streamed:
            self.unsent = 0
        return events

    def advance(self, choice: Choice, output: Output) -> bool:
        ended = choice.advance(output, self._events)
        self.unfinished -= ended
        self.unsent += len(output.tokens) * (1 + (choice.prompt.sampling.logprobs or 0))
        self._wake()
        return ended

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self._wake()

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)


@dataclass(slots=True)
class Sequence:
    generation: Generation
    choice: Choice
    heard_at: float  # when it was submitted, and later when its latest tokens came


class Dispatcher:
    def __init__(self, send: Callable[[list[Submit | Abort]], None], metrics: Metrics) -> None:
        self._send = send
        self._metrics = metrics
        self._ids = itertools.count()
        self._sequences: dict[int, Sequence] = {}
        self.refusal: ApiError | None = None  # set once no more requests are taken

    def start(self, generation: Generation) -> None:
        if self.refusal:
            raise self.refusal
        request, now = generation.request, time.monotonic()
        submits: list[Submit | Abort] = []
        for choice, id in zip(generation.choices, self._ids, strict=False):
            prompt = choice.prompt
            scored = request.echo and prompt.sampling.logprobs is not None
            number = choice.index % request.choices
            submits.append(
                Submit(
                    id,
                    prompt.tokens,
                    prompt.max_tokens,
                    prompt.sampling,
                    number,
                    scored,
                    request.cache_scope,
                    request.caller,
                    request.grammar.lark if request.grammar else None,
                )
            )
            self._sequences[id] = Sequence(generation, choice, now)
            generation.sequence_ids.append(id)
        self._send(submits)  # in one message, so that the engine sees that they share a prefix

    def stop(self, generation: Generation, error: ApiError) -> None:
        """Frees whatever is left of a generation. Does nothing to one that has finished."""
        if aborts := [id for id in generation.sequence_ids if self._sequences.pop(id, None)]:
            self._metrics.aborted_sequences += len(aborts)
            self._send([Abort(id) for id in aborts])
            generation.fail(error)

    def close(self, error: ApiError) -> None:
        """Ends every open request with the error, and refuses later ones with it."""
        self.refusal = self.refusal or error
        for generation in {sequence.generation for sequence in self._sequences.values()}:
            self.stop(generation, error)

    def on_report(self, report: Report) -> None:
        sequences, metrics, now = self._sequences, self._metrics, time.monotonic()
        metrics.stats = report.stats
        for started in report.started:
            if sequence := sequences.get(started.id):
                started_at = max(now - report.seconds, sequence.heard_at)
                sequence.generation.started_at = sequence.generation.started_at or started_at
                metrics.queue_time.observe(started_at - sequence.heard_at)
                if sequence.choice.index % sequence.generation.request.choices == 0:
                    sequence.generation.cached_tokens += started.cached_tokens
                    metrics.prompt_tokens += len(sequence.choice.prompt.tokens)
                    metrics.cached_tokens += started.cached_tokens
        for failed in report.failed:
            if (sequence := sequences.get(failed.id)) and (grammar := sequence.generation.request.grammar):
                message = f"`{grammar.param}` could not be followed to the end: {failed.reason}"
                self.stop(sequence.generation, ApiError(message, grammar.param, "grammar_failed"))
        for output in report.outputs:
            if not (sequence := sequences.get(output.id)):
                continue  # the engine runs on until an abort reaches it
            choice = sequence.choice
            before = choice.token_count
            try:
                ended = sequence.generation.advance(choice, output)
            except Exception:  # a fault in one request must not cost the others their step
                logger.exception("Could not turn tokens into text")
                self.stop(sequence.generation, ApiError("The server could not write this reply.", status=500))
                continue
            if count := choice.token_count - before:
                metrics.generated_tokens += count
                if before:
                    metrics.time_between_tokens.observe((now - sequence.heard_at) / count, count)
                else:
                    metrics.time_to_first_token.observe(now - sequence.heard_at)
                    sequence.generation.first_token_at = sequence.generation.first_token_at or now
                sequence.heard_at = now
            if ended:
                del sequences[output.id]
                metrics.finished_sequences += 1
                if output.finish is None:
                    self._send([Abort(output.id)])
            if sequence.generation.unsent > limits.UNSENT_VALUES:
                message = f"Over {limits.UNSENT_VALUES} tokens and logprobs are unsent. Stream them, and keep reading."
                self.stop(sequence.generation, ApiError(message, code="reply_too_large"))
