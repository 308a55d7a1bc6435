"""Adds drafts to a planned step, and learns from how the step went."""

from scheduler.page_tables import PageTables
from scheduler.plan import Capacity, Chunk, TokenWrite
from scheduler.planner import Step
from scheduler.sequence import Sequence
from scheduler.speculation import Speculation
from scheduler.speculation.drafting import Draft, Drafter, Round
from scheduler.speculation.estimates import TARGET, StepCosts
from scheduler.speculation.forced import ForcedDrafter
from scheduler.speculation.models import ModelDrafter, SelfDrafter, SeparateDrafter
from scheduler.speculation.ngram import NgramDrafter

LEAST_KNEE = 8  # no processor is compute-bound below this many rows
MODEL_MARGIN = 1.06  # a forecast is the best of several noisy figures, and so runs high
LONGEST_PAUSE = 32  # steps that overlap before drafting is tried again


class Speculator:
    def __init__(self, speculation: Speculation, capacity: Capacity, pages: PageTables) -> None:
        self._capacity, self._pages = capacity, pages
        self._length = None if speculation.adaptive else speculation.length
        self._lookups: list[Drafter] = [ForcedDrafter()]  # they cost no step, so always run
        if speculation.ngram:
            self._lookups.append(NgramDrafter())
        self._models: list[ModelDrafter] = []
        if speculation.draft_runner:
            self._models.append(SeparateDrafter("draft", speculation.draft_runner))
        if speculation.self_runner:
            self._models.append(SelfDrafter("self", speculation.self_runner))
        knee = max(capacity.efficient_rows, LEAST_KNEE)
        self._costs = StepCosts(knee)
        self._most_streams = 2 * knee if speculation.adaptive else capacity.slots
        self._unjudged: list[Draft] = []
        self._pause = self._paused_for = 0

    def wants_next_step(self, latest: Step) -> bool:
        """Whether to wait for a plan's result before making the next, since drafts start from the latest token."""
        return bool(latest.drafts) or (self._suits(latest) and self._paused_for >= self._pause)

    def add_drafts(self, step: Step) -> None:
        """Lengthen the streams' chunks with drafts. No plan may be in flight."""
        if not self._suits(step) or not (self._length or self._costs.known):
            return
        round = Round(step.streams, step.plan, self._pages, self._costs, self._capacity)
        for drafter in self._lookups:
            drafter.draft(round, self._length)
        if model := self._choose_model(round):
            model.draft(round, self._length)
        lengths = dict.fromkeys(round.best, self._length) if self._length else round.paying_lengths()
        spare = round.spare_rows
        for index, stream in enumerate(step.streams):
            if stream in lengths:
                tokens = round.best[stream].tokens[: min(lengths[stream], spare)]
                if count := round.make_room(stream, len(tokens)):
                    spare -= count
                    step.drafts[stream] = tokens[:count]
                    step.plan.token_writes.append(TokenWrite(stream.slot, stream.planned, tokens[:count]))
                    step.plan.chunks[index] = Chunk(stream.slot, stream.planned - 1, 1 + count, 1 + count)
        step.draft_seconds = round.seconds
        self._unjudged = round.made
        self._paused_for = 0
        self._pause = 0 if step.drafts or self._length else min(2 * self._pause + 1, LONGEST_PAUSE)

    def observe(self, step: Step, seconds: float) -> None:
        """Learn from a step whose tokens have been added to its sequences."""
        for draft in self._unjudged:
            draft.learn()
        self._unjudged = []
        self._paused_for += 1
        if self._suits(step):
            self._costs.observe(TARGET, sum(chunk.count for chunk in step.plan.chunks), seconds)

    def forget(self, sequence: Sequence) -> None:
        for drafter in (*self._lookups, *self._models):
            drafter.forget(sequence)

    def _suits(self, step: Step) -> bool:
        """Prompt rows or many streams make a step compute-bound, and then a draft's row costs all that it can gain."""
        return not step.readers and not step.plan.admissions and len(step.streams) <= self._most_streams

    def _choose_model(self, round: Round) -> ModelDrafter | None:
        if self._length or not self._models:
            return next(iter(self._models), None)
        forecasts = {model: model.forecast(round) for model in self._models}
        best = max(forecasts, key=forecasts.__getitem__)
        return best if forecasts[best] > MODEL_MARGIN * round.rate({}) else None
