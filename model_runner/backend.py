"""What a back end gives: the decoder's operations, a KV pool and a sampler.

No row's bits may depend on the rows beside it, on how its sequence was cut into chunks, or on the thread count.
"""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from model_runner.architecture import Attention
from model_runner.batch import Batch
from model_runner.draws import Draws, Samples
from model_runner.slots import SlotTables
from model_runner.weights import GatedMlp, Weights
from scheduler.plan import Capacity


class Backend[Rows, Matrix](Protocol):
    """Made from (Architecture, RunnerSettings), then used in the order of the sections below.

    `Rows` is a value for each row of the step, in whatever form suits the back end. `Matrix` is packed weights.
    """

    device: torch.device
    description: str  # the device, for people
    arithmetic: str  # whatever about this device the bits depend on
    formats: tuple[str, ...]  # those of int4, int8 and fp8 that its kernels read without a wider copy

    # Loading

    def pack(self, weights: Weights) -> Matrix: ...

    def pack_gated(self, gate: Weights, up: Weights) -> Matrix: ...

    def pack_experts(self, router: Weights, experts: Iterable[GatedMlp]) -> Any:
        """One layer's mixture, for `add_experts`. Each expert is read as it is reached. None of these has a bias."""

    def preferred_capacity(self) -> Capacity:
        """The defaults for slots, step sizes and plans in flight. Pages, context and windows are filled in later."""

    def affordable_pages(self, forward: Callable[[], None], capacity: Capacity, asked: bool) -> int:
        """How many pages fit beside the weights and the largest step. If `asked` for by a flag, the most that can."""

    def allocate(self, capacity: Capacity, tables: SlotTables) -> None:
        """Make the KV pool and the buffers for a step."""

    def compile(self, forward: Callable[[], None]) -> Callable[[Batch], None]:
        """Turn a sequence of the operations below into something that runs them on a batch."""

    # The decoder's operations. A result lasts until the same operation is next called; a residual, all the step.
    # Gains are float32 tensors on the device.

    def embed(self, table: Matrix) -> Rows:
        """A new float32 residual: the table's row for each token, times the architecture's embedding scale."""

    def norm(self, residual: Rows, gain: Tensor) -> Rows: ...

    def linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    def gated_linear(self, x: Rows, matrix: Matrix) -> Rows:
        """activation(gate(x)) * up(x)"""

    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix, gain: Tensor | None) -> Rows:
        """residual + matrix(x), perhaps in place. With a gain, the product is normed before it is added."""

    def add_experts(self, residual: Rows, x: Rows, experts: Any) -> Rows:
        """residual + the sum of weight * down(activation(gate(x)) * up(x)) over a row's chosen experts.

        Those with the highest router logits are chosen, the lower index winning a tie. Their weights are the softmax
        over all experts' logits or, if the mixture renormalizes, over the chosen ones'. The terms are summed in an
        order that only the row itself decides, such as by rank. Perhaps in place.
        """

    def rotate_and_store(self, qkv: Rows, layer: Attention, gains: tuple[Tensor, Tensor] | None) -> Rows:
        """Norm each query and key head if there are gains, rotate them, store keys and values, and return queries."""

    def attend(self, queries: Rows, layer: Attention) -> Rows:
        """In the last layer, only the rows that `keep_outputs` keeps need to be right."""

    def keep_outputs(self, residual: Rows, attended: Rows) -> tuple[Rows, Rows]:
        """Drop the rows that need no logits."""

    def logits(self, x: Rows, head: Matrix) -> None:
        """Leave float32 logits for `sample`."""

    # Each step

    def copy_pages(self, copies: list[tuple[int, int]]) -> None: ...

    def sample(self, draws: Draws) -> Callable[[], Samples]:
        """Start choosing a token for each output row, if there are any, and return what waits for the step's end."""
