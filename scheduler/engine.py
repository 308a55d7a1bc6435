"""Drives a runner: takes requests, launches plans, and turns their results into outputs."""

from collections import deque
from collections.abc import Callable
from typing import Literal

from msgspec import structs

from scheduler.constraint import Constraint, ConstraintError, row_mask
from scheduler.messages import Failed, Output, Report, Started, Stats, Submit
from scheduler.plan import Runner, StepResult
from scheduler.planner import Planner, Step
from scheduler.sequence import Sequence
from scheduler.speculation import Speculation
from scheduler.speculation.speculator import Speculator


class Engine:
    def __init__(
        self,
        runner: Runner,
        speculation: Speculation | None = None,
        constrain: Callable[[str], Constraint] | None = None,
    ) -> None:
        self._runner = runner
        self._capacity = runner.capacity
        self._planner = Planner(self._capacity)
        self._in_flight: deque[Step] = deque()
        self._needing_no_step: dict[int, Output] = {}
        self._constrain = constrain
        self._compiling: dict[int, Sequence] = {}  # they join the queue when their constraints are ready
        self._failed: list[Failed] = []
        self._drafted = self._accepted = 0
        self._speculator: Speculator | None = None
        if self._capacity.own_cache_chunk:
            self._planner.on_release = lambda sequence: runner.release(sequence.slot)
        elif speculation and (speculation.ngram or speculation.self_runner or speculation.draft_runner):
            self._speculator = Speculator(speculation, self._capacity, self._planner.pages)
            self._planner.on_release = self._speculator.forget

    @property
    def busy(self) -> bool:
        return bool(self._planner.sequences or self._in_flight or self._needing_no_step or self._compiling)

    def submit(self, request: Submit) -> None:
        """Queue a sequence. Raises ValueError for one that can never run."""
        length, context = len(request.prompt), self._capacity.context
        if not length:
            raise ValueError("The prompt is empty.")
        if request.max_tokens < 0:
            raise ValueError("max_tokens is negative.")
        if length + request.max_tokens > context:
            raise ValueError(f"{length} prompt tokens and {request.max_tokens} more exceed the context of {context}.")
        if any(request.id in held for held in (self._planner.sequences, self._needing_no_step, self._compiling)):
            raise ValueError(f"Sequence {request.id} is already running.")
        sequence = Sequence(request, request.prompt.copy(), self._planner.queue.ticket(request.caller))
        if request.max_tokens and request.grammar is not None:
            if not self._constrain:
                raise ValueError("This engine cannot follow grammars.")
            sequence.constraint = self._constrain(request.grammar)
            self._compiling[request.id] = sequence
        elif request.max_tokens or sequence.scoring:
            self._planner.add(sequence)
        else:
            logprobs_asked = request.sampling.logprobs is not None
            self._needing_no_step[request.id] = Output(
                request.id, [], "length", [] if logprobs_asked else None, [] if request.score_prompt else None
            )

    def abort(self, id: int) -> None:
        """Drop a sequence, wherever it is. Nothing more is reported about it."""
        self._needing_no_step.pop(id, None)
        self._compiling.pop(id, None)
        if sequence := self._planner.sequences.get(id):
            self._planner.remove(sequence)
            for step in self._in_flight:
                step.started.pop(id, None)

    def stats(self) -> Stats:
        stats = self._planner.stats()
        waiting = stats.waiting + len(self._compiling)
        return structs.replace(stats, waiting=waiting, drafted=self._drafted, accepted=self._accepted)

    def step(self) -> Report:
        """Launch as many plans as the runner takes, then wait for the oldest."""
        for sequence in list(self._compiling.values()):
            if sequence.constraint and sequence.constraint.ready():
                self._planner.add(self._compiling.pop(sequence.id))
        outputs = list(self._needing_no_step.values())
        started = [Started(output.id, 0) for output in outputs]
        self._needing_no_step.clear()
        self._failed = []

        seconds: list[float] = []  # of each plan that this step sees end
        while not seconds and self._can_launch() and (step := self._planner.plan()):
            if self._speculator and not self._in_flight:
                self._speculator.add_drafts(step)
            self._runner.forward(step.plan)
            masks = {}
            if any(sequence.constraint for sequence in step.streams + step.readers):
                # Masks need the tokens of earlier plans. This plan's forward pass is running, so waiting costs nothing.
                while self._in_flight:
                    seconds.append(self._finish_oldest(started, outputs))
                masks = self._make_masks(step)
            self._runner.sample(masks)
            self._in_flight.append(step)

        if not self._in_flight:
            self._wait_for_a_constraint()
        elif not seconds:
            seconds.append(self._finish_oldest(started, outputs))
        return Report(started, outputs, self.stats(), sum(seconds), self._failed)

    def _finish_oldest(self, started: list[Started], outputs: list[Output]) -> float:
        step, result = self._in_flight.popleft(), self._runner.result()
        started += step.started.values()
        self._take_results(step, result, outputs)
        streams = len(step.streams)
        self._planner.pacer.observe(streams, step.plan.chunks[streams:], result.seconds)
        if self._speculator:
            self._speculator.observe(step, result.seconds)
        return step.draft_seconds + result.seconds

    def _wait_for_a_constraint(self) -> None:
        """With nothing else to do, sleep rather than spin."""
        for sequence in (*self._planner.streams, *self._compiling.values()):
            if sequence.constraint:
                sequence.constraint.wait()
                return

    def _make_masks(self, step: Step) -> dict[int, bytes]:
        by_row, stop = {}, 0
        for index, (sequence, chunk) in enumerate(zip(step.streams + step.readers, step.plan.chunks, strict=True)):
            stop += chunk.outputs
            constraint, request = sequence.constraint, sequence.request
            if not constraint or not sequence.live or chunk.start + chunk.count < len(sequence.tokens):
                continue
            if index < len(step.streams) and not self._capacity.own_cache_chunk and not constraint.ready():
                # Its grammar has just turned out slow. Its row is wasted, and done again when the mask is there.
                sequence.planned -= 1
                step.masks[sequence] = []
                if self._speculator:
                    self._speculator.forget(sequence)
                continue
            drafts, generated = step.drafts.get(sequence, []), len(sequence.tokens) - len(request.prompt)
            try:
                allowed = enumerate(constraint.allowed(drafts), generated)
                step.masks[sequence] = masks = [row_mask(each, request.sampling, count) for count, each in allowed]
            except ConstraintError as error:
                self._fail(sequence, str(error), "grammar")
            else:
                by_row.update({row: mask for row, mask in enumerate(masks, stop - 1 - len(drafts)) if mask})
        return by_row

    def _fail(self, sequence: Sequence, reason: str, cause: Literal["grammar", "model"]) -> None:
        self._planner.remove(sequence)
        self._failed.append(Failed(sequence.id, reason, cause))

    def _can_launch(self) -> bool:
        if self._in_flight and self._speculator and self._speculator.wants_next_step(self._in_flight[-1]):
            return False
        return len(self._in_flight) < self._capacity.plans_in_flight

    def _take_results(self, step: Step, result: StepResult, outputs: list[Output]) -> None:
        sampled, failures, row = result.tokens, result.failures, 0
        for sequence, chunk in zip(step.streams + step.readers, step.plan.chunks, strict=True):
            count = chunk.outputs
            if failures and sequence.live and chunk.slot in failures:
                self._fail(sequence, failures[chunk.slot], "model")
            if sequence.live and count:
                token, tokens = sampled[row], sequence.tokens
                # Nearly every row is this case, and a GPU brings a thousand of them a step.
                if count == 1 and sequence.plain and token not in sequence.stop_tokens and len(tokens) < sequence.end:
                    tokens.append(token)
                    outputs.append(Output(sequence.id, [token]))
                else:
                    try:
                        if output := self._take_rows(sequence, range(row, row + count), result, step):
                            outputs.append(output)
                    except ConstraintError as error:
                        self._fail(sequence, str(error), "grammar")
            row += count

    def _take_rows(self, sequence: Sequence, rows: range, result: StepResult, step: Step) -> Output | None:
        request, tokens, constraint = sequence.request, sequence.tokens, sequence.constraint
        drafts, masks = step.drafts.get(sequence, []), step.masks.get(sequence, [])
        is_first = len(tokens) == len(request.prompt)
        scores = []
        if sequence.scoring:
            count = min(len(rows), len(request.prompt) - 1 - sequence.scored)
            scores = [result.logprobs[row] for row in rows[:count]]
            sequence.scored += count
            rows = rows[count:]

        # Each row after the first was computed from a draft, so it counts only while the drafts have been right.
        new: list[int] = []
        finish: Literal["stop", "length", "complete"] | None = None
        for index, row in enumerate(rows[: len(masks)] if constraint else rows):
            if constraint and masks[index] is None:
                finish = "complete"
                break
            new.append(token := result.tokens[row])
            if token in sequence.stop_tokens:
                finish = "stop"
            elif constraint and constraint.advance(token):
                finish = "complete"
            if finish or drafts[index : index + 1] != [token]:
                break
        tokens += new
        if drafts and new:
            sequence.planned += len(new) - 1
            self._drafted += len(drafts)
            self._accepted += len(new) - 1

        if not finish and len(tokens) > sequence.end and not sequence.scoring:
            finish = "length"
        if finish:
            self._planner.remove(sequence)
        elif not new and not scores:
            return None
        logprobs = None if request.sampling.logprobs is None else [result.logprobs[row] for row in rows[: len(new)]]
        return Output(sequence.id, new, finish, logprobs, scores if request.score_prompt and is_first else None)
