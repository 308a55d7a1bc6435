"""The scheduler's Runner, over any back end."""

import copy
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np
import torch

from model_runner.batch import Batch
from model_runner.draws import Draws, Samples, SlotSampling
from model_runner.settings import RunnerInfo
from model_runner.slots import SlotTables
from scheduler.messages import Logprob
from scheduler.plan import Capacity, StepPlan, StepResult
from scheduler.speculation import Speculation


class Steps(Protocol):
    """The part of a `Backend` that runs steps, which the slow path has too."""

    device: torch.device

    def allocate(self, capacity: Capacity, tables: SlotTables) -> None: ...

    def compile(self, forward: Callable[[], None]) -> Callable[[Batch], None]: ...

    def copy_pages(self, copies: list[tuple[int, int]]) -> None: ...

    def sample(self, draws: Draws) -> Callable[[], Samples]: ...


class ModelRunner:
    def __init__(self, backend: Steps, forward: Callable[[], None], capacity: Capacity, info: RunnerInfo) -> None:
        self.capacity, self.info = capacity, info
        self._backend = backend
        self._tables = SlotTables(capacity, backend.device)
        self._sampling = SlotSampling(capacity.slots, info.vocabulary)
        backend.allocate(capacity, self._tables)
        self._run = backend.compile(forward)
        self._in_flight: deque[tuple[float, Draws, Callable[[], Samples]]] = deque()
        self._last_ended = 0.0
        self._drafting = False
        self.speculation = Speculation()  # the drafters that were loaded with this model

    def as_drafter(self, forward: Callable[[], None] | None = None) -> ModelRunner:
        """A runner on the same slots and pages, perhaps with other weights, that says how sure it is of each token."""
        drafter = copy.copy(self)
        drafter._drafting, drafter._in_flight = True, deque()
        if forward:
            drafter._run = self._backend.compile(forward)
        return drafter

    def forward(self, plan: StepPlan) -> None:
        self._launched = time.perf_counter()
        for admission in plan.admissions:
            self._sampling.admit(admission)
        self._tables.apply(plan)
        if plan.page_copies:
            self._backend.copy_pages(plan.page_copies)
        self._batch = Batch.of(plan.chunks)
        self._run(self._batch)

    def sample(self, masks: Mapping[int, bytes] | None = None) -> None:
        draws = self._sampling.draws(self._batch, masks or {})
        if self._drafting:
            draws.rows["alternatives"] = 0
        self._in_flight.append((self._launched, draws, self._backend.sample(draws)))

    def result(self) -> StepResult:
        launched, draws, wait = self._in_flight.popleft()
        samples = wait()
        # A plan that queued behind another began when that one ended.
        began, self._last_ended = max(launched, self._last_ended), time.perf_counter()
        tokens, seconds = samples.tokens.tolist(), self._last_ended - began
        if self._drafting:
            return StepResult(tokens, {}, seconds, confidence=np.exp(samples.logprobs).tolist())
        return StepResult(tokens, _logprobs(draws, samples), seconds)

    def release(self, slot: int) -> None:
        """A slot of the tuned path holds no memory of its own."""


def _logprobs(draws: Draws, samples: Samples) -> dict[int, Logprob]:
    counts = draws.rows["alternatives"]
    logprobs = {}
    for row in np.flatnonzero(counts >= 0).tolist():
        tokens, values = samples.top_tokens[row, : counts[row]], samples.top_logprobs[row, : counts[row]]
        logprobs[row] = Logprob(float(samples.logprobs[row]), list(zip(tokens.tolist(), values.tolist(), strict=True)))
    return logprobs
