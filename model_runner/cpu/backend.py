"""Records the decoder's operations once, as kernels over fixed buffers, and replays them for each step."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from model_runner import host
from model_runner.architecture import Architecture, Attention
from model_runner.batch import Batch
from model_runner.cpu import attention, linear, partials, rowwise, store
from model_runner.cpu import experts as mixing
from model_runner.cpu.attention_work import AttentionWork
from model_runner.cpu.claiming import Claimer
from model_runner.cpu.division import item_columns, row_blocks
from model_runner.cpu.experts import Experts, Routes
from model_runner.cpu.instructions import host_instruction_sets
from model_runner.cpu.jit import Array
from model_runner.cpu.layout import PIECE, SPAN
from model_runner.cpu.linear import PANEL, Cut, Matrix, ProductScratch
from model_runner.cpu.memory import by_thread, padded, zeros
from model_runner.cpu.packing import Packer
from model_runner.cpu.pool import Pool
from model_runner.cpu.sampler import CpuSampler
from model_runner.cpu.workers import Items, Program, shared_workers
from model_runner.draws import Draws, Samples
from model_runner.settings import RunnerSettings, StartupError
from model_runner.slots import SlotTables
from model_runner.weights import GatedMlp, Weights
from scheduler.plan import PAGE_TOKENS, Capacity

ACTIVATIONS = {"silu": linear.SILU, "gelu_tanh": linear.GELU_TANH}


@dataclass(frozen=True)
class Rows:
    values: Array  # float32 [row, padded width], or pieces
    count: Array  # one number: how many rows the step uses


class CpuBackend:
    formats: tuple[str, ...] = ("int4", "int8")

    def __init__(self, model: Architecture, settings: RunnerSettings) -> None:
        if model.head_size > SPAN:
            raise StartupError(f"attention heads of more than {SPAN} values are not supported")
        self._model, self._instructions = model, host_instruction_sets()[0]
        self._threads = settings.threads or 1
        self._workers = shared_workers(self._threads)
        torch.set_num_threads(1)  # torch's own threads would spin on the workers' cores
        self.device = torch.device("cpu")
        self.description = f"cpu ({self._threads} threads, {self._instructions.name})"
        self.arithmetic = "int16"
        self._packer, self._kv_bits = Packer(self._instructions, self._threads), settings.kv_bits
        self._buffers: dict[tuple[Any, ...], Array] = {}
        self._cuts: dict[tuple[bool, int, int], Cut] = {}  # by whether of all rows, items a block and columns an item

    def pack(self, weights: Weights) -> Matrix:
        return self._packer.pack(weights)

    def pack_gated(self, gate: Weights, up: Weights) -> Matrix:
        return self._packer.pack(gate, up)

    def pack_experts(self, router: Weights, experts: Iterable[GatedMlp]) -> Experts:
        assert self._model.mixture
        matrices: list[Matrix] = []
        for index, (gate, up, down) in enumerate(experts):
            parts = (gate, up), (down,)
            matrices = matrices or [self._packer.allocate(*part, copies=self._model.mixture.experts) for part in parts]
            for matrix, part in zip(matrices, parts, strict=True):
                self._packer.fill(matrix, index, *part)
        return Experts(self.pack(router), *matrices)

    def preferred_capacity(self) -> Capacity:
        return Capacity(pages=0, context=0, slots=256, step_tokens=512, step_outputs=256, efficient_rows=8)

    def affordable_pages(self, forward: Callable[[], None], capacity: Capacity, asked: bool) -> int:
        model, mixture = self._model, self._model.mixture
        widths = model.intermediate + (mixture.chosen * (mixture.intermediate + 2 * model.hidden) if mixture else 0)
        row_bytes = 6 * widths + 28 * max(model.hidden, model.heads * model.head_size)  # about all of `_buffer`'s
        step_bytes = capacity.step_tokens * row_bytes + capacity.step_outputs * 4 * model.vocabulary
        host.require_memory(step_bytes, "the buffers for --max-num-batched-tokens and --max-num-seqs")
        room = min(host.pool_bytes(asked), host.memory()[1] - step_bytes)
        return room // Pool(model, self._instructions, self._kv_bits, pages=1).bytes

    def allocate(self, capacity: Capacity, tables: SlotTables) -> None:
        model, threads = self._model, self._threads
        self._capacity, self._tokens, self._page_tables = capacity, tables.tokens.numpy(), tables.pages.numpy()
        self._pool = Pool(model, self._instructions, self._kv_bits, capacity.pages)
        self._claimer = Claimer(self._pool.by_page, self._workers)
        self._work = AttentionWork(model, self._kv_bits, self._pool.head_size, capacity, threads)
        if model.mixture:
            self._routes = Routes.allocate(capacity.step_tokens, model.mixture.experts, model.mixture.chosen)
        rotaries = {layer.rotary for layer in model.layers}
        self._rotations = {r: r.table(capacity.context).numpy() if r else zeros(0, 2, 0) for r in rotaries}
        self._row_count, self._output_count = np.zeros((2, 1), np.int64)
        self._output_rows = zeros(capacity.step_outputs, dtype=np.int64)
        self._scratch = ProductScratch.allocate(threads)
        self._normed = by_thread(threads, 1, padded(model.hidden, PANEL))
        self._logits = zeros(capacity.step_outputs, padded(model.vocabulary, PANEL))
        self._sampler = CpuSampler(self._logits, model.vocabulary, self._tokens, threads)

    def compile(self, forward: Callable[[], None]) -> Callable[[Batch], None]:
        program = self._program = Program()
        forward()

        def run(batch: Batch) -> None:
            self._row_count[0], self._output_count[0] = len(batch.slots), len(batch.output_rows)
            self._output_rows[: len(batch.output_rows)] = batch.output_rows
            for (_, items_a_block, _), cut in self._cuts.items():
                cut.blocks[0] = row_blocks(
                    int(cut.rows[0]), items_a_block, self._threads, self._instructions.block_rows
                )
            self._claimer.claim_through(self._page_tables[:, batch.slots, batch.positions // PAGE_TOKENS].max())
            self._work.divide(batch, self._page_tables)
            self._workers.run(program)

        return run

    def embed(self, table: Matrix) -> Rows:
        model, step, out = self._model, self._work.step, self._buffer("residual", self._model.hidden)
        arguments = table, model.hidden, model.embedding_scale, self._tokens, step.slots, step.positions, out
        self._program.add(rowwise.embed, Items(self._row_count), *arguments)
        return Rows(out, self._row_count)

    def norm(self, residual: Rows, gain: Tensor) -> Rows:
        out = self._pieces(len(gain))
        self._program.add(rowwise.norm, Items(residual.count), residual.values, *self._norming(gain), self._normed, out)
        return Rows(out, residual.count)

    def linear(self, x: Rows, matrix: Matrix) -> Rows:
        return self._multiply(x, matrix, linear.WRITE, self._buffer("product", len(matrix.scales)))

    def gated_linear(self, x: Rows, matrix: Matrix) -> Rows:
        out = self._buffer("activated", self._model.intermediate)
        return self._multiply(x, matrix, ACTIVATIONS[self._model.activation], out)

    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix, gain: Tensor | None) -> Rows:
        if gain is None:
            return self._multiply(x, matrix, linear.ADD, residual.values)
        product = self.linear(x, matrix).values
        self._program.add(rowwise.add_norm, Items(x.count), product, *self._norming(gain), residual.values)
        return residual

    def add_experts(self, residual: Rows, x: Rows, experts: Experts) -> Rows:
        model, mixture, add = self._model, self._model.mixture, self._program.add
        assert mixture
        routes, chosen = self._routes, mixture.chosen
        add(mixing.route, Items(x.count), self.linear(x, experts.router).values, int(mixture.renormalize), routes)
        add(mixing.sort, Items(np.ones(1, np.int64)), x.count, routes)
        inputs = self._pieces(model.hidden, chosen, "sorted")  # apart from x, even if one expert is chosen
        add(mixing.scatter, Items(x.count), x.values.view(np.float32), routes, inputs.view(np.float32))

        def multiply(x: Array, matrix: Matrix, finish: int, out: Array) -> Rows:
            items = Items(routes.block_count, times=len(matrix.scales) // mixture.experts // PANEL)
            add(mixing.linear, items, x, routes, matrix, finish, self._scratch, out)
            return Rows(out, routes.place_count)

        activated = self._buffer("activated", mixture.intermediate, chosen)
        rounded = self._rounded(multiply(inputs, experts.gate_up, ACTIVATIONS[model.activation], activated), chosen)
        products = multiply(rounded, experts.down, linear.WRITE, self._buffer("product", model.hidden, chosen))
        add(mixing.combine, Items(x.count), products.values, routes, residual.values)
        return residual

    def rotate_and_store(self, qkv: Rows, layer: Attention, gains: tuple[Tensor, Tensor] | None) -> Rows:
        work, size = self._work, self._pool.head_size
        head_gains = np.stack([_pad_to(gain, size) for gain in gains]) if gains else zeros(0, size)
        self._program.add(
            store.rotate_and_store,
            work.blocks,
            *(qkv.values, work.heads, head_gains, self._rotations[layer.rotary]),
            *(work.step, self._pool.cache(layer, self._page_tables), work.head_scratch, work.queries),
        )
        return Rows(work.queries, qkv.count)

    def attend(self, queries: Rows, layer: Attention) -> Rows:
        work, cache, add = self._work, self._pool.cache(layer, self._page_tables), self._program.add
        out = self._buffer("attended", self._model.heads * self._model.head_size)
        needed = work.outputs_before if layer == self._model.layers[-1] else work.rows_before
        arguments = queries.values, work.heads, work.step, cache, work.scratch, work.partials, needed, out
        add(attention.attend, work.tasks, *arguments)
        add(partials.join, work.joins, work.partials, work.heads, work.step, out)
        return Rows(out, queries.count)

    def keep_outputs(self, residual: Rows, attended: Rows) -> tuple[Rows, Rows]:
        def keep(x: Rows, purpose: str) -> Rows:
            out = self._buffer(purpose, x.values.shape[1])
            self._program.add(rowwise.gather, Items(self._output_count), x.values, self._output_rows, out)
            return Rows(out, self._output_count)

        return keep(residual, "kept residual"), keep(attended, "kept attended")

    def logits(self, x: Rows, head: Matrix) -> None:
        self._multiply(x, head, linear.WRITE, self._logits)

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        self._claimer.claim_through(max(destination for _, destination in copies))
        self._pool.copy(copies)

    def sample(self, draws: Draws) -> Callable[[], Samples]:
        samples = self._sampler.sample(draws)
        return lambda: samples

    def _multiply(self, x: Rows, matrix: Matrix, finish: int, out: Array) -> Rows:
        width, narrowest = len(matrix.scales), matrix.strips.width if finish <= linear.ADD else PANEL
        columns = item_columns(width, narrowest, self._threads)
        key = x.count is self._row_count, width // columns, columns
        cut = self._cuts.setdefault(key, Cut(x.count, np.zeros(1, np.int64), columns))
        items = Items(cut.blocks, times=width // columns)
        self._program.add(linear.linear, items, self._rounded(x), cut, matrix, finish, self._scratch, out)
        return Rows(out, x.count)

    def _rounded(self, x: Rows, per_row: int = 1) -> Array:
        if x.values.dtype == PIECE:
            return x.values
        out = self._pieces(x.values.shape[1], per_row)
        self._program.add(rowwise.round_rows, Items(x.count), x.values, out)
        return out

    def _norming(self, gain: Tensor) -> tuple[Array, int, float]:
        return _pad_to(gain, padded(len(gain), PANEL)), len(gain), self._model.norm_epsilon

    def _pieces(self, width: int, per_row: int = 1, purpose: str = "rounded") -> Array:
        count = -(-width // SPAN) | 1  # odd, so that rows fall in different cache sets
        return self._shared(purpose, (self._capacity.step_tokens * per_row, count), PIECE)

    def _buffer(self, purpose: str, width: int, per_row: int = 1) -> Array:
        return self._shared(purpose, (self._capacity.step_tokens * per_row, padded(width, PANEL)), np.float32)

    def _shared(self, purpose: str, shape: tuple[int, int], dtype: Any) -> Array:
        if (purpose, shape) not in self._buffers:
            self._buffers[purpose, shape] = zeros(*shape, dtype=dtype)
        return self._buffers[purpose, shape]


def _pad_to(values: Tensor, size: int) -> Array:
    return pad(values, (0, size - len(values))).numpy()
