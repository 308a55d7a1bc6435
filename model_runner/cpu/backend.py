"""Records the decoder's operations once, as kernels over fixed buffers, and replays them for each step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from model_runner import host
from model_runner.architecture import Architecture, Attention
from model_runner.backend import Weights
from model_runner.batch import Batch
from model_runner.cpu import attention, linear
from model_runner.cpu.jit import Array
from model_runner.cpu.linear import BLOCK_ROWS, PANEL, Matrix
from model_runner.cpu.memory import Arena, padded, zeros
from model_runner.cpu.pool import AttentionWork, Pool, page_bytes
from model_runner.cpu.products import Integers, Strips
from model_runner.cpu.sampler import CpuSampler
from model_runner.cpu.simd import LANES
from model_runner.cpu.tile import GROUP, STREAMS, UNROLL, host_instruction_sets, tile_addresses
from model_runner.cpu.workers import Items, Program, shared_workers
from model_runner.draws import Draws, Samples
from model_runner.settings import RunnerSettings, StartupError
from model_runner.slots import SlotTables
from scheduler.plan import Capacity

PACK_COLUMNS = 512  # widened to float32 at a time


@dataclass(frozen=True)
class Rows:
    values: Any  # float32 [row, padded width], or Integers
    count: Array  # one number: how many rows the step uses


class CpuBackend:
    def __init__(self, model: Architecture, settings: RunnerSettings) -> None:
        if model.head_size > GROUP:
            raise StartupError(f"attention heads of more than {GROUP} values are not supported")
        self._model, self._instructions = model, host_instruction_sets()[0]
        self._threads = settings.threads or 1
        self._workers = shared_workers(self._threads)
        torch.set_num_threads(1)  # torch's own threads would spin on the workers' cores
        self.device = torch.device("cpu")
        self.description = f"cpu ({self._threads} threads, {self._instructions.name})"
        self.arithmetic = "int16"
        self._arena = Arena()
        self._buffers: dict[tuple[Any, ...], Array] = {}

    def pack(self, weights: Weights) -> Matrix:
        outputs, inputs = weights.values.shape
        columns, size, width = padded(outputs, PANEL), padded(inputs, PANEL), self._instructions.columns
        words = self._arena.zeros(STREAMS, columns // width, size // UNROLL, width, dtype=np.int32)
        strips = Strips(words.ctypes.data, width, *words.strides[1:3], words.strides[0])
        scales, bias = self._arena.zeros(2, columns, dtype=np.float32)
        if weights.bias is not None:
            bias[:outputs] = weights.bias.float()
        matrix = Matrix(strips, scales, bias, size, tile_addresses(self._instructions))

        widened, (first, count) = torch.zeros(PACK_COLUMNS, size), np.zeros((2, 1), np.int64)
        program, scratch = Program(), zeros(self._threads, size, dtype=np.int16)
        program.add(linear.pack_columns, Items(count, per=LANES), matrix, first, widened.numpy(), scratch)
        for part in weights.values.split(PACK_COLUMNS):
            count[0], widened[: len(part), :inputs], widened[len(part) :] = len(part), part, 0
            self._workers.run(program)
            first += count
        return matrix

    def pack_gated(self, gate: Weights, up: Weights) -> Matrix:
        def interleave(*parts: Tensor) -> Tensor:
            whole = [pad(part, (0, 0, 0, -len(part) % PANEL)) if len(part) % PANEL else part for part in parts]
            return torch.stack([part.unflatten(0, (-1, PANEL // 2)) for part in whole], dim=1).flatten(0, 2)

        biased = gate.bias is not None and up.bias is not None
        bias = interleave(*(w.bias[:, None] for w in (gate, up) if w.bias is not None))[:, 0] if biased else None
        return self.pack(Weights(interleave(gate.values, up.values), bias))

    def preferred_capacity(self) -> Capacity:
        return Capacity(pages=0, context=0, slots=256, step_tokens=512, step_outputs=256, efficient_rows=16)

    def affordable_pages(self, forward: Callable[[], None], capacity: Capacity, asked: bool) -> int:
        return host.pool_bytes(asked) // page_bytes(self._model, self._instructions)

    def allocate(self, capacity: Capacity, tables: SlotTables) -> None:
        model, threads = self._model, self._threads
        self._capacity, self._tokens = capacity, tables.tokens.numpy()
        self._pool = Pool(model, self._instructions, capacity, tables.pages.numpy())
        self._work = AttentionWork(model, self._instructions, capacity, threads)
        rotaries = {layer.rotary for layer in model.layers}
        self._rotations = {r: r.table(capacity.context).numpy() if r else zeros(0, 2, 0) for r in rotaries}
        self._row_count, self._output_count = np.zeros((2, 1), np.int64)
        self._output_rows = zeros(capacity.step_outputs, dtype=np.int64)
        self._products, self._normed = zeros(threads, BLOCK_ROWS, PANEL), zeros(threads, padded(model.hidden, PANEL))
        self._logits = zeros(capacity.step_outputs, padded(model.vocabulary, PANEL))
        self._sampler = CpuSampler(self._logits, model.vocabulary, self._tokens, threads)

    def compile(self, forward: Callable[[], None]) -> Callable[[Batch], None]:
        program = self._program = Program()
        forward()

        def run(batch: Batch) -> None:
            self._row_count[0], self._output_count[0] = len(batch.slots), len(batch.output_rows)
            self._output_rows[: len(batch.output_rows)] = batch.output_rows
            self._work.divide(batch)
            self._workers.run(program)

        return run

    def embed(self, table: Matrix) -> Rows:
        out, step, scale = self._buffer("residual", self._model.hidden), self._work.step, self._model.embedding_scale
        self._program.add(
            linear.embed, Items(self._row_count), table, scale, self._tokens, step.slots, step.positions, out
        )
        return Rows(out, self._row_count)

    def norm(self, residual: Rows, gain: Tensor) -> Rows:
        out = self._integers(len(gain))
        self._program.add(linear.norm, Items(residual.count), residual.values, *self._norming(gain), self._normed, out)
        return Rows(out, residual.count)

    def linear(self, x: Rows, matrix: Matrix) -> Rows:
        return self._multiply(x, matrix, linear.WRITE, self._buffer("product", len(matrix.scales)))

    def gated_linear(self, x: Rows, matrix: Matrix) -> Rows:
        activation = {"silu": linear.SILU, "gelu_tanh": linear.GELU_TANH}[self._model.activation]
        return self._multiply(x, matrix, activation, self._buffer("activated", self._model.intermediate))

    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix, gain: Tensor | None) -> Rows:
        if gain is None:
            return self._multiply(x, matrix, linear.ADD, residual.values)
        product = self.linear(x, matrix).values
        self._program.add(linear.add_norm, Items(x.count), product, *self._norming(gain), residual.values)
        return residual

    def rotate_and_store(self, qkv: Rows, layer: Attention, gains: tuple[Tensor, Tensor] | None) -> Rows:
        work, size = self._work, self._work.scratch.head.shape[1]
        head_gains = np.stack([_pad_to(gain, size) for gain in gains]) if gains else zeros(0, size)
        self._program.add(
            attention.rotate_and_store,
            work.blocks,
            *(qkv.values, work.heads, head_gains, self._rotations[layer.rotary]),
            *(work.step, self._pool.cache(layer), work.scratch, work.queries),
        )
        return Rows(work.queries, qkv.count)

    def attend(self, queries: Rows, layer: Attention) -> Rows:
        work, cache, add = self._work, self._pool.cache(layer), self._program.add
        out = self._buffer("attended", self._model.heads * self._model.head_size)
        add(attention.attend, work.tasks, queries.values, work.heads, work.step, cache, work.scratch, work.partials)
        add(attention.finish, work.blocks, work.partials, work.heads, work.step, work.scratch, out)
        return Rows(out, queries.count)

    def keep_outputs(self, residual: Rows, attended: Rows) -> tuple[Rows, Rows]:
        def keep(x: Rows, purpose: str) -> Rows:
            out = self._buffer(purpose, x.values.shape[1])
            self._program.add(linear.gather, Items(self._output_count), x.values, self._output_rows, out)
            return Rows(out, self._output_count)

        return keep(residual, "kept residual"), keep(attended, "kept attended")

    def logits(self, x: Rows, head: Matrix) -> None:
        self._multiply(x, head, linear.WRITE, self._logits)

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        self._pool.copy(copies)

    def sample(self, draws: Draws) -> Callable[[], Samples]:
        samples = self._sampler.sample(draws)
        return lambda: samples

    def _multiply(self, x: Rows, matrix: Matrix, finish: int, out: Array) -> Rows:
        integers = x.values
        if not isinstance(integers, Integers):
            integers = self._integers(x.values.shape[1])
            self._program.add(linear.round_rows, Items(x.count), x.values, integers)
        items = Items(x.count, per=BLOCK_ROWS, times=len(matrix.scales) // PANEL)
        self._program.add(linear.linear, items, integers, x.count, matrix, finish, self._products, out)
        return Rows(out, x.count)

    def _norming(self, gain: Tensor) -> tuple[Array, int, float]:
        return _pad_to(gain, padded(len(gain), PANEL)), len(gain), self._model.norm_epsilon

    def _integers(self, width: int) -> Integers:
        # One more panel keeps rows of a power of two from falling in the same cache sets.
        return Integers(self._buffer("integers", width + PANEL, np.int16), self._buffer("scales", -(-width // GROUP)))

    def _buffer(self, purpose: str, width: int, dtype: Any = np.float32) -> Array:
        key = purpose, padded(width, PANEL)
        if key not in self._buffers:
            self._buffers[key] = zeros(self._capacity.step_tokens, key[1], dtype=dtype)
        return self._buffers[key]


def _pad_to(values: Tensor, size: int) -> Array:
    return pad(values, (0, size - len(values))).numpy()
