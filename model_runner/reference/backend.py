"""Every operation in float32, one row at a time, which is what makes a row's bits its own."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from model_runner import host
from model_runner.architecture import Architecture, Attention
from model_runner.batch import Batch
from model_runner.draws import Draws, Samples
from model_runner.kv_rounding import hadamard, round_heads
from model_runner.reference.sampler import sample
from model_runner.settings import RunnerSettings
from model_runner.slots import SlotTables
from model_runner.weights import GatedMlp, Weights
from scheduler.plan import PAGE_TOKENS, Capacity

Rows = list[Tensor]
Experts = tuple[Weights, list[tuple[Weights, Weights]]]  # the router, and each expert's gate_up and down
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class TorchBackend:
    formats: tuple[str, ...] = ()

    def __init__(self, model: Architecture, settings: RunnerSettings) -> None:
        self._model, self._settings = model, settings
        self.device = torch.device(settings.device)
        on_gpu = self.device.type == "cuda"
        self.description = torch.cuda.get_device_name() if on_gpu else "cpu (1 thread)"
        self.arithmetic = self.description if on_gpu else torch.backends.cpu.get_cpu_capability()
        torch.set_num_threads(1)  # torch splits a sum among its threads
        self._hadamard = hadamard(model.head_size).to(self.device)
        self._page_shape = torch.Size([model.page_depth, PAGE_TOKENS, 2, model.kv_heads, model.head_size])

    def pack(self, weights: Weights) -> Weights:
        return Weights(weights.widened().float().contiguous(), None if weights.bias is None else weights.bias.float())

    def pack_gated(self, gate: Weights, up: Weights) -> Weights:
        return self.pack(Weights.stack([gate, up]))

    def pack_experts(self, router: Weights, experts: Iterable[GatedMlp]) -> Experts:
        return self.pack(router), [(self.pack_gated(gate, up), self.pack(down)) for gate, up, down in experts]

    def preferred_capacity(self) -> Capacity:
        return Capacity(pages=0, context=0, slots=32, step_tokens=64, step_outputs=64)

    def affordable_pages(self, forward: Callable[[], None], capacity: Capacity, asked: bool) -> int:
        if self.device.type == "cpu":
            return host.pool_bytes(asked) // (4 * self._page_shape.numel())
        free, total = torch.cuda.mem_get_info()
        return int(free - total * (1 - self._settings.gpu_memory_utilization)) // (4 * self._page_shape.numel())

    def allocate(self, capacity: Capacity, tables: SlotTables) -> None:
        self._tables = tables
        self._pool = torch.empty(capacity.pages, *self._page_shape, device=self.device)
        rotaries = {layer.rotary for layer in self._model.layers if layer.rotary}
        self._rotations = {rotary: rotary.table(capacity.context).to(self.device) for rotary in rotaries}

    def compile(self, forward: Callable[[], None]) -> Callable[[Batch], None]:
        def run(batch: Batch) -> None:
            self._places = list(zip(batch.slots.tolist(), batch.positions.tolist(), strict=True))
            self._output_rows = batch.output_rows.tolist()
            forward()

        return run

    def embed(self, table: Weights) -> Rows:
        return [table.values[self._tables.tokens[place]] * self._model.embedding_scale for place in self._places]

    def norm(self, residual: Rows, gain: Tensor) -> Rows:
        return [functional.rms_norm(row, gain.shape, gain, self._model.norm_epsilon) for row in residual]

    def linear(self, x: Rows, matrix: Weights) -> Rows:
        return [functional.linear(row, matrix.values, matrix.bias) for row in x]

    def gated_linear(self, x: Rows, matrix: Weights) -> Rows:
        activation = ACTIVATIONS[self._model.activation]
        return [activation(gate) * up for gate, up in (row.chunk(2) for row in self.linear(x, matrix))]

    def add_linear(self, residual: Rows, x: Rows, matrix: Weights, gain: Tensor | None) -> Rows:
        products = self.linear(x, matrix)
        return list(map(torch.add, residual, products if gain is None else self.norm(products, gain), strict=True))

    def add_experts(self, residual: Rows, x: Rows, experts: Experts) -> Rows:
        mixture, (router, mlps), sums = self._model.mixture, experts, []
        assert mixture
        for total, row, logits in zip(residual, x, self.linear(x, router), strict=True):
            chosen = logits.argsort(descending=True, stable=True)[: mixture.chosen]
            weights = logits[chosen].softmax(-1) if mixture.renormalize else logits.softmax(-1)[chosen]
            for weight, (gate_up, down) in zip(weights, [mlps[index] for index in chosen.tolist()], strict=True):
                total = total + weight * self.linear(self.gated_linear([row], gate_up), down)[0]
            sums.append(total)
        return sums

    def rotate_and_store(self, qkv: Rows, layer: Attention, gains: tuple[Tensor, Tensor] | None) -> Rows:
        model, queries = self._model, []
        for row, (slot, position) in zip(qkv, self._places, strict=True):
            query, key, value = row.view(-1, model.head_size).tensor_split([model.heads, -model.kv_heads])
            if gains:
                [query], [key] = self.norm([query], gains[0]), self.norm([key], gains[1])
            if layer.rotary:
                query, key = (_rotate(heads, *self._rotations[layer.rotary][position]) for heads in (query, key))
            if (bits := self._settings.kv_bits) < 16:
                query = query @ self._hadamard
                key, value = (round_heads(heads @ self._hadamard, bits) for heads in (key, value))
            self._pool[self._locate(layer, slot, torch.tensor([position]))] = torch.stack([key, value])
            queries.append(query)
        return queries

    def attend(self, queries: Rows, layer: Attention) -> Rows:
        model, attended = self._model, []
        for query, (slot, position) in zip(queries, self._places, strict=True):
            first = max(0, position + 1 - layer.window) if layer.window else 0
            keys, values = self._pool[self._locate(layer, slot, torch.arange(first, position + 1))].permute(1, 2, 0, 3)
            scores = query.view(model.kv_heads, -1, model.head_size) @ keys.mT * model.attention_scale
            heads = scores.softmax(-1) @ values
            attended.append((heads @ self._hadamard if self._settings.kv_bits < 16 else heads).flatten())
        return attended

    def keep_outputs(self, residual: Rows, attended: Rows) -> tuple[Rows, Rows]:
        return [residual[row] for row in self._output_rows], [attended[row] for row in self._output_rows]

    def logits(self, x: Rows, head: Weights) -> None:
        self._logits = self.linear(x, head)

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        sources, destinations = torch.tensor(copies).T
        self._pool[destinations] = self._pool[sources]

    def sample(self, draws: Draws) -> Callable[[], Samples]:
        samples = sample(self._logits, draws, self._tables.tokens)
        return lambda: samples

    def _locate(self, layer: Attention, slot: int, positions: Tensor) -> tuple[Tensor, int, Tensor]:
        return self._tables.pages[layer.group, slot, positions // PAGE_TOKENS], layer.depth, positions % PAGE_TOKENS


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second, rest = heads.tensor_split([len(cos), 2 * len(cos)], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
