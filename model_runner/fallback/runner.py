"""The Runner of the slow path. Sequences take turns, each with a cache of its own."""

import logging
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from model_runner.batch import Batch
from model_runner.draws import Draws, Samples
from model_runner.fallback.capacity import fit_caches
from model_runner.fallback.model import Cache, TransformersModel
from model_runner.fingerprint import fingerprint
from model_runner.reference.sampler import sample
from model_runner.runner import ModelRunner
from model_runner.settings import RunnerInfo, RunnerSettings, StartupError
from model_runner.slots import SlotTables
from scheduler.plan import PAGE_TOKENS, Capacity, StepResult
lazy from model_runner.cpu.memory import padded, zeros
lazy from model_runner.cpu.sampler import CpuSampler
lazy from model_runner.cpu.simd import LANES
lazy from model_runner.gpu.card import find_card
lazy from model_runner.gpu.sampler import Sampler

logger = logging.getLogger(__name__)


class SequenceSteps:
    """Computes a batch one chunk at a time, each against its own sequence's cache."""

    def __init__(self, model: TransformersModel, sampler: str) -> None:
        self.device, self._model, self._sampler = model.device, model, sampler
        self.caches: dict[int, Cache] = {}  # by slot
        self.failures: dict[int, str] = {}  # by slot, in the latest step

    def allocate(self, capacity: Capacity, tables: SlotTables) -> None:
        self._tokens = tables.tokens
        self._logits, self._sample = _sampler(
            self._sampler, capacity.step_outputs, self._model.vocabulary, self._tokens
        )

    def compile(self, forward: Callable[[], None]) -> Callable[[Batch], None]:
        def run(batch: Batch) -> None:
            self._batch = batch
            forward()

        return run

    def forward(self) -> None:
        batch, vocabulary = self._batch, self._model.vocabulary
        self.failures = {}
        for first, count in zip(batch.first_rows.tolist(), batch.counts.tolist(), strict=True):
            slot, start = int(batch.slots[first]), int(batch.positions[first])
            low, high = np.searchsorted(batch.output_rows, [first, first + count]).tolist()
            cache = self.caches.setdefault(slot, Cache())
            assert cache.tokens == start, "a cache can only be added to"
            try:
                logits = self._model.logits(self._tokens[slot, start : start + count], cache, high - low)
                self._logits[low:high, :vocabulary] = logits[:, :vocabulary]
            except Exception as error:
                # Only this sequence's cache is spoilt. An error that spoils a CUDA context is raised again by sampling.
                logger.exception("transformers failed at position %d of a sequence, which ends with an error", start)
                self.failures[slot] = type(error).__name__
                self._logits[low:high, :vocabulary] = 0

    def sample(self, draws: Draws) -> Callable[[], Samples]:
        return self._sample(draws)

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        raise AssertionError("sequences with caches of their own share no pages")


class FallbackRunner(ModelRunner):
    def __init__(self, steps: SequenceSteps, capacity: Capacity, info: RunnerInfo) -> None:
        super().__init__(steps, steps.forward, capacity, info)
        self.steps = steps

    def result(self) -> StepResult:
        return structs.replace(super().result(), failures=self.steps.failures)

    def release(self, slot: int) -> None:
        self.steps.caches.pop(slot, None)


def load_fallback(
    config: Any,
    model_context: int,
    reason: str,
    settings: RunnerSettings,
    progress: Callable[[str], None],
) -> FallbackRunner:
    tuned_only = {
        "--quantization": settings.quantization,
        "--kv-cache-dtype": settings.kv_cache_dtype != "auto",
        "--speculation": settings.speculation not in ("auto", "off"),
        "--draft-model": settings.draft_folder,
    }
    if flags := [flag for flag, given in tuned_only.items() if given]:
        raise StartupError(f"{flags[0]} does not work on the slow path, which this model needs: {reason}")
    progress(f"Taking the slow path, with no batching, prefix cache or speculation: {reason}")
    on_gpu = settings.device == "cuda"
    if on_gpu:
        torch.use_deterministic_algorithms(True, warn_only=True)  # or experts' outputs are added up by atomics
    model = TransformersModel(config, settings, progress)
    capacity = fit_caches(model, model_context, settings)
    processor = torch.cuda.get_device_name() if on_gpu else torch.backends.cpu.get_cpu_capability().lower()
    info = RunnerInfo(
        device=processor if on_gpu else f"cpu ({settings.threads} threads, {processor})",
        backend="transformers (the slow path)",
        vocabulary=model.vocabulary,
        context=capacity.context,
        model_context=model_context,
        kv_tokens=capacity.pages * PAGE_TOKENS,
        fingerprint=fingerprint(
            config.to_json_string(), settings.backend, model.dtype, processor, version("transformers")
        ),
    )
    return FallbackRunner(SequenceSteps(model, settings.backend), capacity, info)


def _sampler(
    backend: str, rows: int, vocabulary: int, tokens: Tensor
) -> tuple[Tensor, Callable[[Draws], Callable[[], Samples]]]:
    """A back end's sampler, and where it expects the logits."""
    if backend == "triton":
        sampler = Sampler(find_card(tokens.device), vocabulary, rows, tokens)
        sampler.idle_launch()()
        return sampler.logits, sampler.sample
    if backend == "cpu":
        logits = torch.from_numpy(zeros(rows, padded(vocabulary, LANES)))
        # More threads would spin on the cores that the model needs next.
        choose = CpuSampler(logits.numpy(), vocabulary, tokens.numpy(), threads=1).sample
    else:
        logits = torch.empty(rows, vocabulary, device=tokens.device)

        def choose(draws: Draws) -> Samples:
            return sample(logits.unbind(), draws, tokens)

    def start(draws: Draws) -> Callable[[], Samples]:
        samples = choose(draws)
        return lambda: samples

    return logits, start
