"""Sends requests' sequences to the engine, and hands each step's outputs back to them."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from scheduler.messages import Abort, Failed, Output, Report, Submit
from server import limits
from server.choice import Choice
from server.errors import ApiError
from server.events import Prompt
from server.generation import Generation
from server.grammar import Grammar
from server.metrics import Metrics

logger = logging.getLogger(__name__)

WRITES_A_TURN = 64  # of the event loop, so that a probe or a new request does not wait for a large step's writes


@dataclass(slots=True)
class Sequence:
    generation: Generation
    choice: Choice
    heard_at: float  # when it was submitted, and later when its latest tokens came
    values_per_token: int
    said: list[int] | None  # kept until a thinking budget is spent


class Dispatcher:
    def __init__(self, send: Callable[[list[Submit | Abort]], None], metrics: Metrics) -> None:
        self._send = send
        self._metrics = metrics
        self._ids = itertools.count()
        self._sequences: dict[int, Sequence] = {}
        self._with_events: dict[Generation, None] = {}
        self._behind = False  # whether a step has arrived before the last one was written
        self.refusal: ApiError | None = None  # set once no more requests are taken

    def start(self, generation: Generation) -> None:
        if self.refusal:
            raise self.refusal
        request, now = generation.request, time.monotonic()
        submits: list[Submit | Abort] = []
        for choice in generation.choices:
            values = 1 + (choice.prompt.sampling.logprobs or 0)
            sequence = Sequence(generation, choice, now, values, [] if request.budget else None)
            submits.append(self._enter(sequence, choice.prompt, request.grammar))
        self._send(submits)  # in one message, so that the engine sees that they share a prefix

    def _enter(self, sequence: Sequence, prompt: Prompt, grammar: Grammar | None) -> Submit:
        id, request = next(self._ids), sequence.generation.request
        self._sequences[id] = sequence
        sequence.generation.sequence_ids.append(id)
        return Submit(
            id,
            prompt.tokens,
            prompt.max_tokens,
            prompt.sampling,
            choice=sequence.choice.index % request.choices,
            score_prompt=request.echo and prompt.sampling.logprobs is not None,
            cache_scope=request.cache_scope,
            caller=request.caller,
            grammar=grammar.lark if grammar else None,
        )

    def stop(self, generation: Generation, error: ApiError) -> None:
        """Frees whatever is left of a generation. Does nothing to one that has finished."""
        if aborts := [id for id in generation.sequence_ids if self._sequences.pop(id, None)]:
            self._metrics.aborted_sequences += len(aborts)
            self._send([Abort(id) for id in aborts])
            generation.error, generation.on_events = error, None
            generation.ended.set()

    def close(self, error: ApiError) -> None:
        """Ends every open request with the error, and refuses later ones with it."""
        self.refusal = self.refusal or error
        for generation in {sequence.generation for sequence in self._sequences.values()}:
            self.stop(generation, error)

    def on_report(self, report: Report) -> None:
        sequences, metrics, now = self._sequences, self._metrics, time.monotonic()
        metrics.stats = report.stats
        for started in report.started:
            if (sequence := sequences.get(started.id)) and not sequence.choice.token_count:
                started_at = max(now - report.seconds, sequence.heard_at)
                sequence.generation.started_at = sequence.generation.started_at or started_at
                metrics.queue_time.observe(started_at - sequence.heard_at)
                prompt_number, choice_number = divmod(sequence.choice.index, sequence.generation.request.choices)
                if choice_number == 0:
                    sequence.generation.cached_tokens[prompt_number] = started.cached_tokens
                    metrics.prompt_tokens += len(sequence.choice.prompt.tokens)
                    metrics.cached_tokens += started.cached_tokens
        for failed in report.failed:
            if sequence := sequences.get(failed.id):
                self.stop(sequence.generation, _explain(failed, sequence))
        self._behind = bool(self._with_events)
        if report.outputs and not self._behind:
            # Later, so that when the server is behind, the steps that have arrived together share a write.
            asyncio.get_running_loop().call_soon(self._announce_events)
        for output in report.outputs:
            if sequence := sequences.get(output.id):  # the engine runs on until an abort reaches it
                try:
                    if sequence.said is None:
                        self._advance(sequence, output, now)
                    else:
                        self._advance_within_budget(sequence, output, now)
                except Exception:
                    self._blame(sequence.generation)

    def _advance(self, sequence: Sequence, output: Output, now: float) -> None:
        generation, choice, metrics = sequence.generation, sequence.choice, self._metrics
        before, echoed = choice.token_count, choice.echoed
        ended = choice.advance(output, generation.events)
        self._with_events[generation] = None
        if values := (choice.echoed - echoed) * sequence.values_per_token:
            generation.unsent += values
            generation.unsent_echo += values
        if count := choice.token_count - before:
            metrics.generated_tokens += count
            if before:
                metrics.time_between_tokens.observe((now - sequence.heard_at) / count, count)
            else:
                metrics.time_to_first_token.observe(now - sequence.heard_at)
                generation.first_token_at = generation.first_token_at or now
            sequence.heard_at = now
            generation.unsent += count * sequence.values_per_token
        if ended:
            del self._sequences[output.id]
            metrics.finished_sequences += 1
            if output.finish is None:
                self._send([Abort(output.id)])
            generation.unfinished -= 1
            if not generation.unfinished:
                generation.on_events = None
                generation.ended.set()
        if generation.unsent - generation.unsent_echo > limits.UNSENT_VALUES:
            message = f"Over {limits.UNSENT_VALUES} tokens and logprobs are unsent. Stream them, and keep reading."
            self.stop(generation, ApiError(message, code="reply_too_large"))

    def _advance_within_budget(self, sequence: Sequence, output: Output, now: float) -> None:
        """Where the budget runs out in mid-thought, starts anew from a longer prompt, which the prefix cache holds."""
        budget, said, choice = sequence.generation.request.budget, sequence.said, sequence.choice
        assert budget and said is not None and choice.parser
        room = budget.tokens - len(said)
        said += output.tokens[:room]
        if len(output.tokens) < room + bool(output.finish):
            return self._advance(sequence, output, now)
        sequence.said = None
        self._advance(sequence, Output(output.id, output.tokens[:room]), now)
        if output.id not in self._sequences:
            return None
        if not choice.parser.thinking:
            return self._advance(sequence, replace(output, tokens=output.tokens[room:]), now)
        said += budget.closing
        first = choice.prompt
        sampling = replace(first.sampling, min_tokens=max(first.sampling.min_tokens - len(said), 0))
        submit = self._enter(
            sequence, Prompt(first.tokens + said, first.max_tokens - len(said), sampling), budget.grammar
        )
        del self._sequences[output.id]
        self._send([Abort(output.id), submit])
        return self._advance(sequence, Output(submit.id, budget.closing), now)

    def _announce_events(self) -> None:
        # Once behind, write to all. Otherwise reading the steps that arrive between turns would crowd out writes.
        most, self._behind = None if self._behind else WRITES_A_TURN, False
        for generation in list(itertools.islice(self._with_events, most)):
            del self._with_events[generation]
            if generation.on_events:
                try:
                    if generation.on_events():
                        self._with_events[generation] = None
                except Exception:
                    self._blame(generation)
        if self._with_events:
            asyncio.get_running_loop().call_soon(self._announce_events)

    def _blame(self, generation: Generation) -> None:
        """A fault in one request must not cost the others their step."""
        logger.exception("Could not turn tokens into text")
        self.stop(generation, ApiError("The server could not write this reply.", status=500))


def _explain(failed: Failed, sequence: Sequence) -> ApiError:
    grammar, parser = sequence.generation.request.grammar, sequence.choice.parser
    if failed.cause == "model" or not grammar:
        return ApiError(f"The model failed on this request: {failed.reason}", code="model_failed", status=500)
    param = grammar.answer.param if grammar.answer and not (parser and parser.calls) else grammar.param
    return ApiError(f"`{param}` could not be followed to the end: {failed.reason}", param, "grammar_failed")
