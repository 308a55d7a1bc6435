"""Drafters that run a second model, through ordinary plans.

They sample with the sequence's own settings, and so with the same noise, which makes them agree more often.
"""

from abc import ABC, abstractmethod

from msgspec import structs

from scheduler.page_tables import Hit, PageTables
from scheduler.plan import Admission, Chunk, Runner, StepPlan, TokenWrite
from scheduler.sequence import Sequence
from scheduler.speculation.drafting import Draft, Round
from scheduler.speculation.estimates import ROW_STEPS, Acceptance

MOST_DRAFTS = 7
LOOKAHEAD = 3  # whether to draft on is judged by the best of this many further steps
LEAST_CHANCE = 0.15
CONFIDENCE_LEVELS = 8
CATCH_UP_SECONDS = 0.1  # of one step, so that streams keep flowing while a draft model reads a prompt
PAYBACK_STEPS = 100  # the most steps over which catching up is expected to pay for itself


class ModelDrafter(ABC):
    def __init__(self, name: str, runner: Runner) -> None:
        self._name, self._runner, self._capacity = name, runner, runner.capacity
        self._overall = Acceptance(prior=0.8)
        self._faded_at = 0
        # Confidence means one thing for a greedy token and another for a sampled one, so they are measured apart.
        self._by_confidence = {
            (greedy, level): Acceptance((level + 0.5) / CONFIDENCE_LEVELS, self._overall)
            for greedy in (False, True)
            for level in range(CONFIDENCE_LEVELS)
        }

    def forecast(self, round: Round) -> float:
        """Tokens a second if this drafter is used for the step."""
        # An idle drafter drifts back to its hopeful prior, and so gets another try.
        self._overall.fade(0.995 ** (round.costs.steps - self._faded_at))
        self._faded_at = round.costs.steps
        drafts = self._empty_drafts(round, None)
        return self._rate_going_on(round, drafts, drafts, self._entry_seconds(round, drafts))

    def draft(self, round: Round, length: int | None) -> None:
        drafts = active = self._empty_drafts(round, length)
        for depth in range(1, (length or MOST_DRAFTS) + 1):
            active = [draft for draft in active if round.make_room(draft.sequence, depth) == depth]
            active = self._step(round, active)
            if not length:
                active = [draft for draft in active if draft.chance * self._overall.chance > LEAST_CHANCE]
                stopping = round.rate({draft.sequence: draft.chances for draft in drafts if draft.tokens})
                if self._rate_going_on(round, drafts, active, 0.0) <= stopping:
                    break
        for draft in drafts:
            round.offer(draft)

    def _empty_drafts(self, round: Round, length: int | None) -> list[Draft]:
        """One for each stream that has no better draft than this model is likely to give."""
        likely = 0.0 if length else sum(self._overall.chance ** (depth + 1) for depth in range(LOOKAHEAD))
        most = min(round.spare_rows, self._capacity.step_tokens, self._capacity.step_outputs)
        streams = [stream for stream in round.streams if round.expected(stream) <= likely and self._serves(stream)]
        return [Draft(stream) for stream in streams[:most]]

    def _rate_going_on(self, round: Round, drafts: list[Draft], active: list[Draft], seconds: float) -> float:
        if not active:
            return 0.0
        chances = {draft.sequence: draft.chances for draft in drafts if draft.tokens}
        chances |= {draft.sequence: draft.chances.copy() for draft in active}
        best = 0.0
        for steps in range(1, LOOKAHEAD + 1):
            for draft in active:
                chances[draft.sequence].append(draft.chance * self._overall.chance**steps)
            best = max(best, round.rate(chances, seconds + steps * self._step_seconds(round, len(active))))
        return best

    def _step_seconds(self, round: Round, rows: int) -> float:
        return round.costs.seconds(self._name, rows) + round.host_seconds

    def _step(self, round: Round, drafts: list[Draft]) -> list[Draft]:
        """Run the model once. Returns the drafts that got a token."""
        plan = StepPlan([], [], [], [], [])
        drafts = self._fill_plan(round, drafts, plan)
        if not plan.chunks:
            return []
        self._runner.forward(plan)
        self._runner.sample()
        result = self._runner.result()
        round.seconds += result.seconds
        round.charged += self._step_seconds(round, len(plan.chunks))
        round.costs.observe(self._name, sum(chunk.count for chunk in plan.chunks), result.seconds)
        for draft, token, confidence in zip(drafts, result.tokens, result.confidence, strict=True):
            level = sum(confidence * CONFIDENCE_LEVELS >= edge for edge in range(1, CONFIDENCE_LEVELS))
            draft.add(token, self._by_confidence[not draft.sequence.request.sampling.temperature, level])
        return drafts

    @abstractmethod
    def forget(self, sequence: Sequence) -> None: ...

    def _serves(self, sequence: Sequence) -> bool:
        return sequence.planned < sequence.end

    @abstractmethod
    def _entry_seconds(self, round: Round, drafts: list[Draft]) -> float:
        """This step's share of the work that must be done before these sequences can be drafted for."""

    @abstractmethod
    def _fill_plan(self, round: Round, drafts: list[Draft], plan: StepPlan) -> list[Draft]:
        """Plan one more token for each draft. Returns those that the plan has an output for."""


class SelfDrafter(ModelDrafter):
    """Reads the model's own keys and values, so it has no prompt to compute.

    It writes its own only from a stream's last token on. Those places are neither shared nor published, and the
    model overwrites each of them before reading it.
    """

    def forget(self, sequence: Sequence) -> None:
        """It keeps nothing of its own for a sequence."""

    def _entry_seconds(self, round: Round, drafts: list[Draft]) -> float:
        return 0.0

    def _fill_plan(self, round: Round, drafts: list[Draft], plan: StepPlan) -> list[Draft]:
        if drafts:
            # The tables are shared and this plan runs first, so it takes over the model's writes to them.
            plan.page_writes.extend(round.plan.page_writes)
            round.plan.page_writes.clear()
        plan.chunks.extend(Chunk(draft.sequence.slot, draft.position + len(draft.tokens) - 1, 1, 1) for draft in drafts)
        return drafts


class SeparateDrafter(ModelDrafter):
    """A smaller model with its own slots, pages and prefix cache. It reads a sequence only once drafts are wanted."""

    def __init__(self, name: str, runner: Runner) -> None:
        super().__init__(name, runner)
        self.pages = PageTables(self._capacity)
        # A sequence as this model has it: the same tokens, with other pages. `planned` counts no drafts.
        self.shadows: dict[Sequence, Sequence] = {}
        self._last_drafts: dict[Sequence, Draft] = {}
        self._free_slots = list(reversed(range(self._capacity.slots)))

    def forget(self, sequence: Sequence) -> None:
        self._last_drafts.pop(sequence, None)
        if shadow := self.shadows.pop(sequence, None):
            self.pages.release(shadow)
            self._free_slots.append(shadow.slot)

    def _serves(self, sequence: Sequence) -> bool:
        return super()._serves(sequence) and len(sequence.tokens) + MOST_DRAFTS < self._capacity.context

    def _entry_seconds(self, round: Round, drafts: list[Draft]) -> float:
        rows = self._capacity.step_tokens
        row_seconds, seconds = round.costs.seconds(self._name, rows) / rows, 0.0
        for sequence in (draft.sequence for draft in drafts):
            steps_left = min((sequence.end - sequence.planned) / 2, PAYBACK_STEPS)
            seconds += self._unread(sequence) * row_seconds / steps_left
        return seconds

    def _fill_plan(self, round: Round, drafts: list[Draft], plan: StepPlan) -> list[Draft]:
        if drafts and not drafts[0].tokens:
            return self._catch_up(round, drafts, plan)
        planned = []
        for draft in drafts:
            shadow, stop = self.shadows[draft.sequence], draft.position + len(draft.tokens)
            if stop <= shadow.end and self.pages.grow(shadow, stop, plan):
                plan.chunks.append(Chunk(shadow.slot, stop - 1, 1, 1))
                planned.append(draft)
        return planned

    def _catch_up(self, round: Round, drafts: list[Draft], plan: StepPlan) -> list[Draft]:
        """Compute the tokens that this model has not seen, as far as one step allows, those nearly done first."""
        for draft in drafts:
            self._keep_right_drafts(draft.sequence)
        sizes = [size for size in ROW_STEPS if size <= self._capacity.step_tokens]
        quick = [size for size in sizes if round.costs.seconds(self._name, size) <= CATCH_UP_SECONDS]
        rows = min(max([2 * len(drafts) + 8, *quick]), self._capacity.step_tokens)
        caught_up = []
        for draft in sorted(drafts, key=lambda draft: self._unread(draft.sequence)):
            if not rows or not (shadow := self.shadows.get(draft.sequence) or self._admit(draft.sequence, plan)):
                continue
            start, stop = shadow.planned, min(shadow.planned + rows, draft.position)
            if not self.pages.grow(shadow, stop, plan):
                self.forget(draft.sequence)
                continue
            plan.token_writes.append(TokenWrite(shadow.slot, start, shadow.tokens[start:stop]))
            plan.chunks.append(Chunk(shadow.slot, start, stop - start, int(stop == draft.position)))
            shadow.planned = stop
            rows -= stop - start
            if stop == draft.position:
                self._last_drafts[draft.sequence] = draft
                caught_up.append(draft)
        return caught_up

    def _unread(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - (self.shadows[sequence].planned if sequence in self.shadows else 0)

    def _keep_right_drafts(self, sequence: Sequence) -> None:
        """Drafts that came true need not be computed again. The last of each run never was."""
        if not (shadow := self.shadows.get(sequence)):
            return
        if last := self._last_drafts.pop(sequence, None):
            for token in last.tokens[:-1]:
                if shadow.unread <= 1 or token != shadow.tokens[shadow.planned]:
                    break
                shadow.planned += 1
        self.pages.advance(shadow)

    def _admit(self, sequence: Sequence, plan: StepPlan) -> Sequence | None:
        request, shadow = sequence.request, Sequence(sequence.request, sequence.tokens)
        shadow.end = min(shadow.end, self._capacity.context - 1)
        if not self._free_slots or self.pages.pages_to_admit(shadow, Hit(0, [], [])) > self.pages.unpromised:
            return None
        hit = self.pages.find(shadow, len(shadow.tokens) - 1)
        if self.pages.pages_to_admit(shadow, hit) > self.pages.unpromised:
            return None
        self.shadows[sequence] = shadow
        shadow.slot = self._free_slots.pop()
        self.pages.attach(shadow, hit, plan)
        sampling = structs.replace(request.sampling, logprobs=None)
        plan.admissions.append(Admission(shadow.slot, len(request.prompt), request.choice, sampling))
        plan.token_writes.append(TokenWrite(shadow.slot, 0, shadow.tokens.copy()))
        return shadow
