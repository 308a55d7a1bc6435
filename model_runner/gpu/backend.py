"""The decoder's operations as Triton launches, recorded once for each bucket of rows and replayed as a CUDA graph."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch
import triton
from msgspec import structs
from torch import Tensor

from model_runner import host
from model_runner.architecture import Activation, Architecture, Attention
from model_runner.batch import Batch
from model_runner.draws import Draws, Samples
from model_runner.gpu import pool, rotary, rowwise
from model_runner.gpu.attention import PagedAttention
from model_runner.gpu.card import find_card
from model_runner.gpu.experts import Experts, choose_experts, join_experts, list_members
from model_runner.gpu.launch import Launch, capture, compile_all, in_order
from model_runner.gpu.matmul import Matrix, multiply
from model_runner.gpu.panel_matmul import Routes, count_splits, multiply_panels
from model_runner.gpu.panels import Panels, pack_panels
from model_runner.gpu.sampler import Sampler
from model_runner.gpu.step import Rows, StepInputs
from model_runner.settings import RunnerSettings, StartupError
from model_runner.slots import SlotTables
from model_runner.weights import GatedMlp, Weights
from scheduler.plan import Capacity

BUCKETS = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
HEADROOM_BYTES = 512 << 20  # for what a step borrows: page copies, table writes, biases and masks


class TritonBackend:
    def __init__(self, model: Architecture, settings: RunnerSettings, progress: Callable[[str], None]) -> None:
        self._model, self._settings, self._progress = model, settings, progress
        self.device = torch.device(settings.device)
        self._card = find_card(self.device)
        self.description = self._card.name
        self.formats: tuple[str, ...] = ("int4", "int8", "fp8") if self._card.fp8 else ("int4", "int8")
        if settings.quantization == "fp8" and not self._card.fp8:
            raise StartupError(f"--quantization fp8 needs a GPU that has it, not the {self.description}; use int8")
        self.arithmetic = f"sm_{self._card.capability}, triton {triton.__version__}"
        # The interpreter's bfloat16 products are wrong. On a GPU the first matrix decides.
        self._dtype, self._dtype_settled = torch.float16, self._card.interpreted
        if self.device.type == "cuda":
            self._free_at_start, self._memory = torch.cuda.mem_get_info()

    def pack(self, weights: Weights) -> Matrix | Panels:
        if not self._dtype_settled:
            self._dtype = torch.float16 if weights.values.dtype == torch.float16 else torch.bfloat16
            self._dtype_settled = True
        if weights.scales is not None:
            return pack_panels(weights, self._dtype)
        return Matrix(
            weights.values.to(self._dtype).contiguous(), None if weights.bias is None else weights.bias.float()
        )

    def pack_gated(self, gate: Weights, up: Weights) -> Matrix | Panels:
        return self.pack(_alternate(gate, up))

    def pack_experts(self, router: Weights, experts: Iterable[GatedMlp]) -> Experts:
        packed = self.pack(Weights(router.widened()))
        assert isinstance(packed, Matrix)
        pack = partial(pack_panels, dtype=self._dtype)
        return join_experts(packed, ((pack(_alternate(gate, up)), pack(down)) for gate, up, down in experts))

    def preferred_capacity(self) -> Capacity:
        slots, rows = (128, 128) if self.device.type == "cpu" else (1024, 4096) if self._memory > 60e9 else (256, 2048)
        return Capacity(
            pages=0,
            context=0,
            slots=slots,
            step_tokens=rows,
            step_outputs=slots,
            plans_in_flight=2,
            efficient_rows=rows // 16,
        )

    def affordable_pages(self, forward: Callable[[], None], capacity: Capacity, asked: bool) -> int:
        page_bytes = pool.make_pool(self._model, 1, self._settings.kv_bits, self._dtype, torch.device("meta")).nbytes
        if self.device.type == "cpu":
            return host.pool_bytes(asked) // page_bytes
        # Every buffer has the largest step's size, so with kernels loaded and graphs built this is the peak.
        self._progress("Preparing kernels (the first start with a model compiles them)")
        try:
            self.allocate(structs.replace(capacity, pages=1), SlotTables(capacity, self.device))
            _graphs = self.compile(forward)
        except torch.OutOfMemoryError:
            return 0
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info()
        allowed = int(self._memory * self._settings.gpu_memory_utilization) - (self._free_at_start - free)
        del _graphs, self._launches, self._buffers, self._rotations, self._attention, self._tables
        del self._sampler, self._logits
        torch.cuda.empty_cache()
        headroom = HEADROOM_BYTES * (2 if self._settings.speculation == "self" else 1)  # its graphs come later
        return ((free if asked else min(free, allowed)) - headroom) // page_bytes

    def allocate(self, capacity: Capacity, tables: SlotTables) -> None:
        model, self._tables, self._outputs = self._model, tables, capacity.step_outputs
        self._pool = pool.make_pool(model, capacity.pages, self._settings.kv_bits, self._dtype, self.device)
        self._attention = PagedAttention(model, self._card, capacity.step_tokens, self._settings.kv_bits, self.device)
        self._sampler = Sampler(self._card, model.vocabulary, capacity.step_outputs, tables.tokens)
        self._logits = self._sampler.logits
        rotaries = {layer.rotary for layer in model.layers if layer.rotary}
        self._rotations = {kind: kind.table(capacity.context).to(self.device) for kind in rotaries}
        self._buckets = [*(rows for rows in BUCKETS if rows < capacity.step_tokens), capacity.step_tokens]
        self._buffers: dict[tuple[str, int], Tensor] = {}

    def record(self, forward: Callable[[], None]) -> list[tuple[StepInputs, list[Launch]]]:
        """For each bucket, where a step's inputs go and the launches that compute it."""
        steps = []
        for bucket in self._buckets:
            self._step = StepInputs(bucket, self._model.windows, self._attention.shape, self.device)
            self._launches: list[Launch] = []
            forward()
            steps.append((self._step, self._launches))
        return steps

    def compile(self, forward: Callable[[], None]) -> Callable[[Batch], None]:
        steps = self.record(forward)
        if not self._card.interpreted:
            idle = self._sampler.idle_launch()
            compile_all([idle, *(launch for _, launches in steps for launch in launches)], self._settings.threads)
            idle()
        replays = [(inputs, (in_order if self._card.interpreted else capture)(launches)) for inputs, launches in steps]

        def run(batch: Batch) -> None:
            inputs, replay = replays[bisect_left(self._buckets, len(batch.slots))]
            inputs.load(batch)
            replay()

        return run

    def embed(self, table: Matrix | Panels) -> Rows:
        step, tokens, size = self._step, self._tables.tokens, self._model.hidden
        out = Rows(self._buffer("residual", step.bucket, size, torch.float32), step.row_count)
        scales, bits, group = (table.scales, table.bits, table.group) if isinstance(table, Panels) else (None, 16, 1)
        arguments = table.values, scales, table.outputs, tokens, tokens.stride(0), step.slots, step.positions
        # The one launch that does not overlap the last, so that all the others may read the step's inputs early.
        self._by_row(rowwise.embed, out, *arguments, float(self._model.embedding_scale), BITS=bits, GROUP=group)
        return out

    def norm(self, residual: Rows, gain: Tensor) -> Rows:
        out = self._rows("normed", residual, self._model.hidden)
        arguments = residual.values, gain, residual.addend, residual.addend_gain, self._model.norm_epsilon
        terms = 0 if residual.addend is None else residual.addend.shape[1] // self._model.hidden
        self._by_row(rowwise.add_and_norm, out, *arguments, TERMS=terms, OVERLAP=self._card.overlaps)
        residual.addend = residual.addend_gain = None
        return out

    def linear(self, x: Rows, matrix: Matrix | Panels) -> Rows:
        return self._multiply(x, matrix, self._rows("product", x, matrix.outputs * count_splits(matrix)))

    def gated_linear(self, x: Rows, matrix: Matrix | Panels) -> Rows:
        return self._multiply(x, matrix, self._rows("activated", x, matrix.outputs // 2), self._model.activation)

    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix | Panels, gain: Tensor | None) -> Rows:
        assert residual.addend is None, "a norm must come between two additions"
        terms = self._rows("addend", x, matrix.outputs * count_splits(matrix))
        return replace(residual, addend=self._multiply(x, matrix, terms).values, addend_gain=gain)

    def add_experts(self, residual: Rows, x: Rows, experts: Experts) -> Rows:
        model, card, mixture, rows = self._model, self._card, self._model.mixture, len(x.values)
        assert mixture
        assert residual.addend is None, "a norm must come between two additions"
        count, chosen = mixture.experts, mixture.chosen
        logits = self._multiply(x, experts.router, self._rows("routing", x, count, torch.float32)).values
        shares, choices = self._rows("shares", x, chosen, torch.float32), self._rows("choices", x, chosen, torch.int32)
        members, sizes = self._buffer("members", rows, count, torch.int32), self._buffer("sizes", 1, count, torch.int32)
        constants = {"EXPERTS": count, "RENORMALIZE": mixture.renormalize, "OVERLAP": card.overlaps}
        self._by_row(choose_experts, shares, choices.values, logits, **constants)
        activated = self._rows("activated", x, chosen * mixture.intermediate).values.view(rows * chosen, -1)
        terms = self._rows("addend", x, chosen * model.hidden).values
        plain, weighted = Routes(members, None), Routes(members, shares.values)
        self._launches += [
            Launch(list_members, count, members, sizes, choices.values, x.count, CHOSEN=chosen, OVERLAP=card.overlaps),
            multiply_panels(card, x.values, sizes, experts.gate_up, activated, model.activation, plain),
            multiply_panels(card, activated, sizes, experts.down, terms.view(rows * chosen, -1), None, weighted),
        ]
        return replace(residual, addend=terms)

    def rotate_and_store(self, qkv: Rows, layer: Attention, gains: tuple[Tensor, Tensor] | None) -> Rows:
        model, step, pages = self._model, self._step, self._tables.pages[layer.group]
        out = self._rows("queries", qkv, model.heads * model.head_size)
        self._by_row(
            rotary.rotate_and_store,
            out,
            *(qkv.values, self._pool[layer.depth], pages, pages.stride(0), step.slots, step.positions),
            self._rotations[layer.rotary] if layer.rotary else None,
            *(gains or (None, None)),
            model.norm_epsilon,
            TERMS=qkv.values.shape[1] // ((model.heads + 2 * model.kv_heads) * model.head_size),
            KV_HEADS=model.kv_heads,
            HEAD=model.head_size,
            PAIRS=len(layer.rotary.frequencies) if layer.rotary else 0,
            BITS=self._settings.kv_bits,
            OVERLAP=self._card.overlaps,
        )
        return out

    def attend(self, queries: Rows, layer: Attention) -> Rows:
        out = self._rows("attended", queries, queries.values.shape[1])
        kv, pages, work = self._pool[layer.depth], self._tables.pages[layer.group], self._step.pieces[layer.window]
        self._launches += self._attention.launches(queries.values, out.values, kv, pages, layer.window, work)
        if self._settings.kv_bits == 16:
            return out
        spread = self._rows("spread", out, out.values.shape[1])
        self._by_row(rotary.spread_heads, spread, out.values, HEAD=self._model.head_size, OVERLAP=self._card.overlaps)
        return spread

    def keep_outputs(self, residual: Rows, attended: Rows) -> tuple[Rows, Rows]:
        assert residual.addend is None, "a norm must come after an addition"
        step = self._step

        def keep(name: str, values: Tensor) -> Rows:
            kept = self._buffer(name, min(step.bucket, self._outputs), values.shape[1], values.dtype)
            out = Rows(kept, step.output_count)
            self._by_row(rowwise.gather, out, values, step.output_rows, OVERLAP=self._card.overlaps)
            return out

        return keep("kept residual", residual.values), keep("kept attended", attended.values)

    def logits(self, x: Rows, head: Matrix | Panels) -> None:
        self._multiply(x, head, Rows(self._logits[: len(x.values)], x.count))

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        pairs = torch.tensor(copies, pin_memory=self._pool.is_cuda).to(self.device, non_blocking=True)
        pool.copy_pages(self._pool, pairs[:, 0], pairs[:, 1])

    def sample(self, draws: Draws) -> Callable[[], Samples]:
        return self._sampler.sample(draws)

    def _multiply(self, x: Rows, matrix: Matrix | Panels, out: Rows, activation: Activation | None = None) -> Rows:
        if isinstance(matrix, Panels):
            self._launches.append(multiply_panels(self._card, x.values, x.count, matrix, out.values, activation))
        else:
            self._launches.append(multiply(self._card, x, matrix, out.values, activation))
        return out

    def _by_row(self, kernel: object, out: Rows, *arguments: object, **constants: object) -> None:
        self._launches.append(rowwise.by_row(self._card, kernel, out, *arguments, **constants))

    def _rows(self, name: str, like: Rows, width: int, dtype: torch.dtype | None = None) -> Rows:
        return Rows(self._buffer(name, len(like.values), width, dtype or self._dtype), like.count)

    def _buffer(self, name: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """All layers, buckets and graphs share one buffer for each use."""
        if (name, width) not in self._buffers:
            if self._buckets[-1] * width >= 2**31:  # kernels count places in 32 bits
                raise StartupError(f"--max-num-batched-tokens must be under {2**31 // width} for this model on a GPU")
            self._buffers[name, width] = torch.zeros(self._buckets[-1], width, dtype=dtype, device=self.device)
        return self._buffers[name, width][:rows]


def _alternate(gate: Weights, up: Weights) -> Weights:
    """So that a gate and its partner meet in one thread."""
    return Weights.stack([gate, up], lambda pair: torch.stack(pair, dim=1).flatten(0, 1))
