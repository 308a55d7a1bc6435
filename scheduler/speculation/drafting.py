"""What drafters share: one step's drafts, and the sum that says which of them pay."""

from collections import Counter
from collections.abc import Iterable
from itertools import accumulate, chain, takewhile
from typing import Protocol

from scheduler.page_tables import PageTables
from scheduler.plan import Capacity, StepPlan
from scheduler.sequence import Sequence
from scheduler.speculation.estimates import ROW_STEPS, TARGET, Acceptance, StepCosts

WORTHWHILE = 1.03  # a smaller gain is lost in the estimates' noise

# Where plans overlap, host work is hidden, but a step with drafts must wait for the one before. The scheduler
# has no clock to measure that wait, so these are assumed, for each plan.
HOST_SECONDS = 0.0005
HOST_SECONDS_PER_STREAM = 0.00002


class Draft:
    """Guesses at one sequence's next tokens."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.position = len(sequence.tokens)
        self.tokens: list[int] = []
        self.chances: list[float] = []  # for each token, that it and all before it are right
        self._kinds: list[Acceptance] = []

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    def add(self, token: int, kind: Acceptance) -> None:
        self.tokens.append(token)
        self.chances.append(self.chance * kind.chance)
        self._kinds.append(kind)

    def learn(self) -> None:
        """Compare with what the model went on to say. This works for a draft that was never offered, too."""
        for token, kind, truth in zip(self.tokens, self._kinds, self.sequence.tokens[self.position :], strict=False):
            kind.observe(token == truth)
            if token != truth:
                break


class Round:
    """The drafting for one step, whose plan has one row for each of `streams` so far."""

    def __init__(
        self, streams: list[Sequence], plan: StepPlan, pages: PageTables, costs: StepCosts, capacity: Capacity
    ) -> None:
        self.streams, self.plan, self.costs = streams, plan, costs
        self.spare_rows = min(capacity.step_tokens, capacity.step_outputs) - len(streams)
        self.best: dict[Sequence, Draft] = {}
        self.made: list[Draft] = []
        self.seconds = 0.0  # that drafters' steps took
        self.charged = 0.0  # that they usually take: a steadier figure to decide by
        overlapping = capacity.plans_in_flight > 1
        self.host_seconds = overlapping * (HOST_SECONDS + HOST_SECONDS_PER_STREAM * len(streams))
        self._pages = pages

    def make_room(self, sequence: Sequence, drafts: int) -> int:
        """How many of this many drafts the sequence has positions and pages for. Nobody is preempted for a draft."""
        stop = min(sequence.planned + drafts, sequence.end)
        self._pages.grow(sequence, stop, self.plan)
        return min(stop, sequence.room) - sequence.planned

    def offer(self, draft: Draft) -> None:
        self.made.append(draft)
        if sum(draft.chances) > self.expected(draft.sequence):
            self.best[draft.sequence] = draft

    def expected(self, sequence: Sequence) -> float:
        """The tokens that a sequence's best draft so far would add."""
        return sum(self.best[sequence].chances) if sequence in self.best else 0.0

    def rate(self, instead: dict[Sequence, list[float]], more_seconds: float = 0.0) -> float:
        """Tokens a second, if some sequences had drafts with these chances after this much more drafting."""
        chances = {sequence: draft.chances for sequence, draft in self.best.items()} | instead
        return self._best_rows(chain.from_iterable(chances.values()), self.charged + more_seconds)[0]

    def paying_lengths(self) -> dict[Sequence, int]:
        """How much of each draft to check: the likeliest tokens, as many as give the most tokens a second."""
        rows = [(chance, sequence) for sequence, draft in self.best.items() for chance in draft.chances]
        rows.sort(key=lambda row: -row[0])
        _, count = self._best_rows((chance for chance, _ in rows), self.charged)
        return Counter(sequence for _, sequence in rows[:count])

    def _best_rows(self, chances: Iterable[float], drafting_seconds: float) -> tuple[float, int]:
        streams = len(self.streams)
        tokens = list(accumulate(sorted(chances, reverse=True)[: self.spare_rows], initial=float(streams)))
        most = streams + len(tokens) - 1
        best = (streams / (drafting_seconds + self.costs.seconds(TARGET, streams)), 0)
        for rows in (*takewhile(lambda size: size < most, ROW_STEPS), most):
            if rows > streams:
                seconds = drafting_seconds + self.host_seconds + self.costs.seconds(TARGET, rows)
                best = max(best, (tokens[rows - streams] / seconds / WORTHWHILE, rows - streams))
        return best


class Drafter(Protocol):
    def draft(self, round: Round, length: int | None) -> None:
        """Offer drafts of this length or, given None, of any length that may pay."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has ended or was preempted."""
