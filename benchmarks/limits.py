"""What this CPU can do at best, and what that allows a model."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.client import Figures
from model_runner import host
from model_runner.architecture import Architecture
from model_runner.cpu.generated import shared_code
from model_runner.cpu.instructions import host_instruction_sets
from model_runner.cpu.jit import Array, native
from model_runner.cpu.layout import PIECE, RESULT_WIDTH, SPAN, STREAMS, Format
from model_runner.cpu.machine import address_of, prefetch
from model_runner.cpu.memory import zeros
from model_runner.cpu.products import Strips, multiply, strips_of
from model_runner.cpu.simd import LANES, load, splat, store
from model_runner.cpu.workers import Items, Program, shared_workers
from model_runner.weight_budget import CPU_BFLOAT16_BYTES

READ_BYTES = 10**9  # not a power of two, which would put all the streams in the same cache sets
AHEAD_BYTES = 256
REPEATS = 2000


@dataclass(frozen=True)
class Machine:
    bandwidth: float  # bytes a second
    multiplies: float  # 16-bit multiply-adds a second

    def __str__(self) -> str:
        return f"{self.bandwidth / 1e9:.1f} GB/s and {self.multiplies / 1e9:.0f} billion 16-bit multiply-adds a second"

    def step_seconds(self, model: Architecture, context: int) -> float:
        """For one stream, which reads the bfloat16 weights that it uses, and its keys and values."""
        positions = sum(min(context, layer.window or context) for layer in model.layers)
        return self._reading_seconds(model, 1, positions)

    def rate_limit(self, model: Architecture, figures: Figures, concurrency: int) -> float:
        """The best rate for the work in `figures` with no drafts, if reading and multiplying overlapped perfectly."""
        written, head = figures["output tokens"], model.vocabulary * model.hidden
        per_position = 2 * len(model.layers) * model.head_size
        products = figures["rows"] * (model.active_parameters - head) + written * head
        products += figures["positions attended"] * per_position * model.heads
        reading = self._reading_seconds(model, written / concurrency, figures["positions read"] * len(model.layers))
        return figures["rate"] * figures["seconds"] / max(products / self.multiplies, reading)

    def _reading_seconds(self, model: Architecture, steps: float, positions: float) -> float:
        """`positions` are summed over the layers."""
        kv_bytes = 2 * 2 * positions * model.kv_heads * model.head_size
        return (steps * model.active_parameters * CPU_BFLOAT16_BYTES + kv_bytes) / self.bandwidth


def measure_machine() -> Machine:
    """A plain sum over a gigabyte, and the product's inner loop on operands that stay in the first cache."""
    threads, instructions = host.allowed_cores(), host_instruction_sets()[0]
    parts = 64 * threads
    data = zeros(STREAMS, parts, READ_BYTES // 4 // STREAMS // parts // LANES * LANES, huge_pages=True)
    data[:] = 1
    tiles = shared_code(instructions, Format(16)).tiles
    width, random = instructions.columns, np.random.default_rng(0)
    x = zeros(len(tiles), dtype=PIECE)
    x["values"], x["scale"] = random.integers(-2000, 2000, x["values"].shape), 1
    words = zeros(STREAMS, 1, SPAN // 2 // STREAMS, width, dtype=np.int32)
    words[:] = random.integers(0, 2000, words.shape) * 65537
    out = zeros(threads, len(tiles), RESULT_WIDTH)
    crossings = zeros(1, 1, width, dtype=np.int32)
    operands = tiles, x, strips_of(words, 16, crossings), out
    return Machine(
        data.nbytes / _best_seconds(threads, _read, parts, data, out),
        parts * REPEATS * x["values"].size * width / _best_seconds(threads, _multiply, parts, *operands),
    )


def _best_seconds(threads: int, kernel: Callable[..., None], items: int, *arguments: object) -> float:
    program, times = Program(), []
    program.add(kernel, Items(np.array([items])), *arguments)
    for _ in range(15):
        started = time.perf_counter()
        shared_workers(threads).run(program)
        times.append(time.perf_counter() - started)
    return min(times)


@native
def _read(item: int, thread: int, data: Array, out: Array) -> None:
    total = splat(0)
    for i in range(0, data.shape[2], LANES):
        for stream in range(STREAMS):
            prefetch(address_of(data[stream, item]) + 4 * i + AHEAD_BYTES)
        first, second = load(data[0, item], i) + load(data[1, item], i), load(data[2, item], i) + load(data[3, item], i)
        total = total + (first + second)
    store(out[thread, 0], 0, total)


@native
def _multiply(item: int, thread: int, tiles: Array, x: Array, strips: Strips, out: Array) -> None:
    for _ in range(REPEATS):
        multiply(tiles, x, 0, strips, SPAN, strips.width, out[thread], strips.address)
