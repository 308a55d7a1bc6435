"""Drives a runner: takes requests, launches plans, and turns their results into outputs."""

from collections import deque
from itertools import zip_longest
from typing import Literal

from msgspec import structs

from scheduler.messages import Output, Report, Started, Stats, Submit
from scheduler.plan import Runner, StepResult
from scheduler.planner import Batch, Planner
from scheduler.sequence import Sequence
from scheduler.speculation import Speculation
from scheduler.speculation.speculator import Speculator


class Engine:
    def __init__(self, runner: Runner, speculation: Speculation | None = None) -> None:
        self._runner = runner
        self._capacity = runner.capacity
        self._planner = Planner(self._capacity)
        self._in_flight: deque[Batch] = deque()
        self._needing_no_step: dict[int, Output] = {}
        self._drafted = self._accepted = 0
        self._speculator: Speculator | None = None
        if self._capacity.own_cache_chunk:
            self._planner.on_release = lambda sequence: runner.release(sequence.slot)
        elif speculation and (speculation.ngram or speculation.self_runner or speculation.draft_runner):
            self._speculator = Speculator(speculation, self._capacity, self._planner.pages)
            self._planner.on_release = self._speculator.forget

    @property
    def busy(self) -> bool:
        return bool(self._planner.sequences or self._in_flight or self._needing_no_step)

    def submit(self, request: Submit) -> None:
        """Queue a sequence. Raises ValueError for one that can never run."""
        length, context = len(request.prompt), self._capacity.context
        if not length:
            raise ValueError("The prompt is empty.")
        if request.max_tokens < 0:
            raise ValueError("max_tokens is negative.")
        if length + request.max_tokens > context:
            raise ValueError(f"{length} prompt tokens and {request.max_tokens} more exceed the context of {context}.")
        if request.id in self._planner.sequences or request.id in self._needing_no_step:
            raise ValueError(f"Sequence {request.id} is already running.")
        sequence = Sequence(request, request.prompt.copy(), self._planner.queue.ticket(request.caller))
        if request.max_tokens or sequence.scoring:
            self._planner.add(sequence)
        else:
            logprobs_asked = request.sampling.logprobs is not None
            self._needing_no_step[request.id] = Output(
                request.id, [], "length", [] if logprobs_asked else None, [] if request.score_prompt else None
            )

    def abort(self, id: int) -> None:
        """Drop a sequence, wherever it is. Nothing more is reported about it."""
        self._needing_no_step.pop(id, None)
        if sequence := self._planner.sequences.get(id):
            self._planner.remove(sequence)
            for batch in self._in_flight:
                batch.started = [started for started in batch.started if started.id != id]

    def stats(self) -> Stats:
        return structs.replace(self._planner.stats(), drafted=self._drafted, accepted=self._accepted)

    def step(self) -> Report:
        """Launch as many plans as the runner takes, then wait for the oldest."""
        while self._can_launch() and (batch := self._planner.plan()):
            if self._speculator and not self._in_flight:
                self._speculator.add_drafts(batch)
            self._runner.forward(batch.plan)
            self._runner.sample()
            self._in_flight.append(batch)

        outputs = list(self._needing_no_step.values())
        started = [Started(output.id, 0) for output in outputs]
        self._needing_no_step.clear()
        if not self._in_flight:
            return Report(started, outputs, self.stats(), 0.0)
        batch, result = self._in_flight.popleft(), self._runner.result()
        self._take_results(batch, result, outputs)
        streams = len(batch.streams)
        self._planner.pacer.observe(streams, batch.plan.chunks[streams:], result.seconds)
        if self._speculator:
            self._speculator.observe(batch, result.seconds)
        return Report(started + batch.started, outputs, self.stats(), batch.draft_seconds + result.seconds)

    def _can_launch(self) -> bool:
        if self._in_flight and self._speculator and self._speculator.wants_next_step(self._in_flight[-1]):
            return False
        return len(self._in_flight) < self._capacity.plans_in_flight

    def _take_results(self, batch: Batch, result: StepResult, outputs: list[Output]) -> None:
        sampled, row = result.tokens, 0
        for sequence, chunk in zip(batch.streams + batch.readers, batch.plan.chunks, strict=True):
            count = chunk.outputs
            if sequence.live and count:
                token, tokens = sampled[row], sequence.tokens
                # Nearly every row is this case, and a GPU brings a thousand of them a step.
                if count == 1 and sequence.plain and token not in sequence.stop_tokens and len(tokens) < sequence.end:
                    tokens.append(token)
                    outputs.append(Output(sequence.id, [token]))
                elif output := self._take_rows(
                    sequence, range(row, row + count), result, batch.drafts.get(sequence, [])
                ):
                    outputs.append(output)
            row += count

    def _take_rows(self, sequence: Sequence, rows: range, result: StepResult, drafts: list[int]) -> Output | None:
        request, tokens = sequence.request, sequence.tokens
        is_first = len(tokens) == len(request.prompt)
        if sequence.scoring:
            count = min(len(rows), len(request.prompt) - 1 - len(sequence.scores))
            sequence.scores += [result.logprobs[row] for row in rows[:count]]
            rows = rows[count:]

        # Each row after the first was computed from a draft, so it counts only while the drafts have been right.
        new: list[int] = []
        for row, draft in zip_longest(rows, drafts):
            new.append(result.tokens[row])
            if new[-1] != draft or new[-1] in sequence.stop_tokens:
                break
        tokens += new
        if drafts:
            sequence.planned += len(new) - 1
            self._drafted += len(drafts)
            self._accepted += len(new) - 1

        finish: Literal["stop", "length"] | None = None
        if new and new[-1] in sequence.stop_tokens:
            finish = "stop"
        elif len(tokens) > sequence.end and not sequence.scoring:
            finish = "length"
        if finish:
            self._planner.remove(sequence)
        elif not new:
            return None
        logprobs = None if request.sampling.logprobs is None else [result.logprobs[row] for row in rows[: len(new)]]
        return Output(
            sequence.id, new, finish, logprobs, sequence.scores if request.score_prompt and is_first else None
        )
