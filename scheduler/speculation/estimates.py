"""Running estimates of how often drafts are right and of what steps cost."""

from bisect import bisect_left
from collections import deque
from statistics import median

TARGET = "target"
ROW_STEPS = (*range(1, 9), *(size << shift for shift in range(16) for size in (10, 12, 14, 16)))

PRIOR_WEIGHT = 8  # how many observations a first guess counts for
TRUSTED_SAMPLES = 3
CLEAR_CHANGE = 1.25
DOUBT_STEPS = 10  # times the square of its samples: when an idle size is hoped to take half as long
LIFETIME_STEPS = 1000  # a size that has not run for this long counts as unknown again
DRAFT_COST_GUESS = 0.3  # of the model's own step


class Acceptance:
    """How often one kind of draft has been right lately."""

    def __init__(self, prior: float, overall: Acceptance | None = None) -> None:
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
        self.samples: deque[float] = deque(maxlen=11)
        self.median = 0.0
        self.last_step = 0

    def add(self, seconds: float) -> None:
        self.samples.append(seconds)
        stall = 2.5 * min(self.samples)
        self.median = median(sample for sample in self.samples if sample < stall)

    def hopeful(self, step: int) -> float:
        """The median, marked down as it ages, and faster if it rests on few samples, until it is tried again."""
        return self.median / (1 + (step - self.last_step) / (DOUBT_STEPS * len(self.samples) ** 2))


class StepCosts:
    """Seconds for a step, by model and rows.

    Only their proportions decide anything, and other load on the machine slows all sizes alike. So each size is
    recorded against a common level that follows the load, and a busy spell does not condemn the sizes tried in it.
    """

    def __init__(self, efficient_rows: int) -> None:
        self._knee = efficient_rows
        self._level = 1.0
        self._latest_levels = deque([1.0], maxlen=4)
        self._timings: dict[tuple[str, int], _Timings] = {}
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
        if len(timings.samples) >= TRUSTED_SAMPLES:
            self._follow_load(seconds / timings.median)
            for (name, smaller), other in self._timings.items():
                if name == model and smaller < size and other.median > CLEAR_CHANGE * timings.median:
                    other.samples.clear()  # fewer rows never cost more, so these samples caught stalls
        timings.add(seconds / self._level)
        if model == TARGET:
            self.steps += 1
            self._answers.clear()
            oldest = self.steps - LIFETIME_STEPS
            self._timings = {key: kept for key, kept in self._timings.items() if kept.last_step > oldest}

    def _follow_load(self, level: float) -> None:
        """The level moves only on a clear change. If it followed jitter, sizes in use would drift from idle ones."""
        self._latest_levels.append(level)
        if (
            min(self._latest_levels) > CLEAR_CHANGE * self._level
            or max(self._latest_levels) < self._level / CLEAR_CHANGE
        ):
            self._level = median(self._latest_levels)

    def _trusted(self, model: str) -> dict[int, float]:
        return {
            size: timings.hopeful(self.steps) * self._level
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
        guesses = [known[below] * self._growth(below, rows)] if below else []
        guesses += [known[above] * rows / above] if above else []
        return max(min(guesses), known.get(below, 0))

    def _growth(self, rows: int, to_rows: int) -> float:
        """How a step's time is likely to change with its rows: hardly below the knee, nearly in step above it."""
        memory_bound: float = (min(to_rows, self._knee) / min(rows, self._knee)) ** 0.1
        compute_bound: float = (max(to_rows, self._knee) / max(rows, self._knee)) ** 0.85
        return memory_bound * compute_bound
