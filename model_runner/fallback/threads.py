"""Lets a transformers model use several cores without letting their number change its bits."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from model_runner.parallel import thread_pool

BLOCK_WEIGHTS = 1 << 19  # enough that a block's work outweighs handing it over

Block = tuple[Tensor, Tensor | None]  # the weights and biases of some neighbouring outputs


def share_linear_layers(model: nn.Module, threads: int) -> None:
    """torch cuts a sum by its thread count. Here it gets one thread, and outputs are cut by a layer's shape alone."""
    torch.set_num_threads(1)
    pool = thread_pool(threads)

    def multiply(x: Tensor, blocks: list[Block]) -> list[Tensor]:
        return [nn.functional.linear(x, *block) for block in blocks]

    def forward(shares: list[list[Block]], x: Tensor) -> Tensor:
        others = [pool.submit(multiply, x, share) for share in shares[1:]]
        return torch.cat(multiply(x, shares[0]) + [part for other in others for part in other.result()], dim=-1)

    for layer in model.modules():
        if type(layer) is Conv1D:  # GPT-2's linear layer, stored transposed; a block should be one stretch of memory
            layer.weight.data = layer.weight.T.contiguous().T
        if type(layer) is nn.Linear or type(layer) is Conv1D:  # a subclass may compute something else
            blocks = _blocks(layer.weight.T if type(layer) is Conv1D else layer.weight, layer.bias)
            if len(blocks) > 1:
                each = -(-len(blocks) // threads)
                shares = [blocks[first : first + each] for first in range(0, len(blocks), each)]
                layer.forward = partial(forward, shares)  # type: ignore[method-assign]


def _blocks(weight: Tensor, bias: Tensor | None) -> list[Block]:
    size = max(1, BLOCK_WEIGHTS // weight.shape[1] // 64) * 64
    cuts = [slice(first, first + size) for first in range(0, len(weight), size)]
    return [(weight[cut], None if bias is None else bias[cut]) for cut in cuts]
