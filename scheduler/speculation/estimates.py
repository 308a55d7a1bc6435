"""Running estimates of how often drafts are right and of what steps cost."""

from bisect import bisect_left
from collections import deque
from statistics import median

TARGET = "target"
ROW_STEPS = (*range(1, 9), *(size << shift for shift in range(16) for size in (10, 12, 14, 16)))

PRIOR_WEIGHT = 8  # how many observations a first guess counts for
TRUSTED_SAMPLES = 3
LIFETIME_STEPS = 600  # a size that has not run for this long counts as unknown again, and so gets another try
DRAFT_COST_GUESS = 0.3  # of the model's own step


class Acceptance:
    """How often one kind of draft has been right lately."""

    def __init__(self, prior: float, overall: "Acceptance | None" = None) -> None:
        self._prior, self._overall = prior, overall
        self._right = self._tried = 0.0

    @property
    def chance(self) -> float:
        return (self._right + self._prior * PRIOR_WEIGHT) / (self._tried + PRIOR_WEIGHT)

    def observe(self, right: bool) -> None:
        self.fade(0.985)
        self._right += right
        self._tried += 1
        if self._overall:
            self._overall.observe(right)

    def fade(self, factor: float) -> None:
        self._right *= factor
        self._tried *= factor


class _Timings:
    def __init__(self) -> None:
        self.samples: deque[float] = deque(maxlen=7)
        self.median = 0.0
        self.last_step = 0


class StepCosts:
    """Seconds for a step, by model and rows.

    Only their proportions decide anything, and other load on the machine slows all sizes alike. So each size is
    recorded against a common level that follows the load, and a busy spell does not condemn the sizes tried in it.
    """

    def __init__(self, efficient_rows: int) -> None:
        self._knee = efficient_rows
        self._level = 1.0
        self._timings: dict[tuple[str, int], _Timings] = {}
        self._latest: _Timings | None = None
        self.steps = 0
        self._answers: dict[tuple[str, int], float] = {}

    @property
    def known(self) -> bool:
        return bool(self._trusted(TARGET))

    def seconds(self, model: str, rows: int) -> float:
        if (model, rows) not in self._answers:
            self._answers[model, rows] = self._estimate(model, rows)
        return self._answers[model, rows]

    def observe(self, model: str, rows: int, seconds: float) -> None:
        if seconds <= 0:
            return
        size = ROW_STEPS[bisect_left(ROW_STEPS, rows)]
        seconds *= self._growth(rows, size)
        timings = self._timings.setdefault((model, size), _Timings())
        timings.last_step = self.steps
        trusted = len(timings.samples) >= TRUSTED_SAMPLES
        # A run of one size says how the load is moving; only a change of size says how sizes compare.
        if not trusted or timings is not self._latest:
            timings.samples.append(seconds / self._level)
            timings.median = median(timings.samples)
        if trusted:
            self._level *= min(max(seconds / self._level / timings.median, 1 / 1.3), 1.3) ** 0.3
        self._latest = timings
        if model == TARGET:
            self.steps += 1
            self._answers.clear()
            oldest = self.steps - LIFETIME_STEPS
            self._timings = {key: kept for key, kept in self._timings.items() if kept.last_step > oldest}

    def _trusted(self, model: str) -> dict[int, float]:
        return {
            size: timings.median * self._level
            for (name, size), timings in self._timings.items()
            if name == model and len(timings.samples) >= TRUSTED_SAMPLES
        }

    def _estimate(self, model: str, rows: int) -> float:
        """A size that has not been timed gets the more hopeful guess from its neighbours, so that it is tried."""
        known = self._trusted(model)
        if not known:
            return 1.0 if model == TARGET else DRAFT_COST_GUESS * self.seconds(TARGET, rows)
        size = ROW_STEPS[bisect_left(ROW_STEPS, rows)]
        if size in known:
            return known[size] / self._growth(rows, size)
        below = max((other for other in known if other < rows), default=0)
        above = min((other for other in known if other > rows), default=0)
        guess = min(known[other] * self._growth(other, rows) for other in (below, above) if other)
        return max(guess, known.get(below, 0))

    def _growth(self, rows: int, to_rows: int) -> float:
        """How a step's time is likely to change with its rows: hardly below the knee, nearly in step above it."""
        memory_bound: float = (min(to_rows, self._knee) / min(rows, self._knee)) ** 0.1
        compute_bound: float = (max(to_rows, self._knee) / max(rows, self._knee)) ** 0.85
        return memory_bound * compute_bound
