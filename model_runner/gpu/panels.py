"""The layout of quantised matrices and of experts, and how a kernel widens it.

A panel is 64 neighbouring inputs of every output, so what a program reads in one turn of its loop lies together.
A tensor core gives each of four threads every fourth pair of inputs, so a panel's codes are stored thread by thread.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad
from triton.language import constexpr, tensor

from model_runner.weights import Weights

PANEL = constexpr(64)
PADDING = constexpr(128)  # inputs are padded to a multiple of this, which every tile's depth divides
INTERPRETED = constexpr(triton.knobs.runtime.interpret)
SCALE_BOOST = constexpr(256.0)  # keeps small scales out of float16's subnormal range


@dataclass(frozen=True)
class Panels:
    values: Tensor  # [panel, output, a panel's floats, or its codes in int32 words]
    scales: Tensor | None  # int32 [group, output]: a float32 scale for fp8, or else a float16 scale and zero
    bias: Tensor | None
    inputs: int
    bits: int
    group: int

    @property
    def outputs(self) -> int:
        return self.values.shape[1]


def pack_panels(weights: Weights, dtype: torch.dtype) -> Panels:
    outputs, inputs = weights.values.shape
    padded = inputs + -inputs % PADDING.value
    bias = None if weights.bias is None else weights.bias.float()

    def cut(values: Tensor) -> Tensor:
        return pad(values, (0, padded - inputs)).reshape(outputs, -1, PANEL.value).transpose(0, 1)

    if weights.scales is None:
        return Panels(cut(weights.values.to(dtype)).contiguous(), None, bias, inputs, 16, padded)
    codes = cut(weights.values.view(torch.uint8)).reshape(-1, outputs, 8, 4, 2).transpose(2, 3).contiguous().flatten(2)
    if weights.zeros is None:
        values, words = codes.view(weights.values.dtype), weights.scales.float().view(torch.int32)
    else:
        values = (codes[..., ::2] | codes[..., 1::2] << 4 if weights.bits == 4 else codes).view(torch.int32)
        words = torch.stack([weights.scales * SCALE_BOOST.value, weights.zeros], -1).half().view(torch.int32)[..., 0]
    group = padded if weights.group >= inputs else weights.group
    words = pad(words, (0, triton.cdiv(padded, group) - words.shape[1]))
    return Panels(values, words.T.contiguous(), bias, inputs, weights.bits, group)


@triton.jit
def read_tile(
    values: tensor,
    scales: tensor,
    outputs: tensor,
    rows: tensor,
    start: tensor,
    DEPTH: constexpr,
    BITS: constexpr,
    GROUP: constexpr,
) -> tensor:
    """[rows, DEPTH] of the weights, from the input `start`."""
    ROWS: constexpr = rows.shape[0]
    WIDTH: constexpr = PANEL * BITS // values.dtype.element_ty.primitive_bitwidth
    index = tl.arange(0, DEPTH // PANEL * WIDTH)[None, :]
    corner = values + (outputs * (start // PANEL)).to(tl.int64) * WIDTH
    tile = tl.load(corner + ((index // WIDTH * outputs + rows[:, None]) * WIDTH + index % WIDTH))
    if BITS < 16:
        # Given the order of the codes, none of this moves anything between threads.
        firsts = tl.arange(0, DEPTH // PANEL)[None, :, None, None] * PANEL
        if GROUP % PANEL.value != 0:
            firsts += tl.arange(0, 2)[None, None, None, :] * (PANEL // 2)
        words = tl.load(scales + (firsts + start) // GROUP * outputs + rows[:, None, None, None])
        tile = _widen(tile.reshape(ROWS, DEPTH // PANEL, 4, WIDTH // 4), words, BITS)
        tile = tile.reshape(ROWS, DEPTH // PANEL, 4, 8, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, DEPTH)
    return tile


@triton.jit
def look_up(
    values: tensor, scales: tensor, outputs: tensor, rows: tensor, inputs: tensor, BITS: constexpr, GROUP: constexpr
) -> tensor:
    """Any quantised weights."""
    WIDTH: constexpr = PANEL * BITS // values.dtype.element_ty.primitive_bitwidth
    place = inputs % 8 // 2 * 16 + inputs % PANEL // 8 * 2 + inputs % 2
    codes = tl.load(values + ((inputs // PANEL).to(tl.int64) * outputs + rows) * WIDTH + place * WIDTH // PANEL)
    words = tl.load(scales + inputs // GROUP * outputs + rows)
    if codes.dtype.is_fp8():
        weights = _widen(codes, words, BITS)
    else:
        scale, zero = split_word(words, tl.float16)
        weights = ((codes >> (place * BITS % 32) & ((1 << BITS) - 1)) - zero) * scale * (1 / SCALE_BOOST)
    return weights


@triton.jit
def _widen(codes: tensor, words: tensor, BITS: constexpr) -> tensor:
    """The codes of each int32 come out along new last dimensions."""
    if codes.dtype.is_fp8():
        weights = codes.to(tl.float16).to(tl.float32) * words.to(tl.float32, bitcast=True)
    else:
        scale, zero = split_word(words.expand_dims(-1), tl.float16)
        scale *= 1 / SCALE_BOOST
        halves, offset = tl.join(codes << 7, codes >> 9), -zero * scale
        weights = tl.join(_field(halves, scale, offset, 7, BITS), _field(halves, scale, offset, 15, BITS))
        if BITS == 4:
            odd = tl.join(_field(halves, scale, offset, 11, BITS), _field(halves, scale, offset, 19, BITS))
            weights = tl.join(weights, odd)
    return weights


@triton.constexpr_function
def _and_or(mask: int, bits: int) -> str:
    return f"lop3.b32 $0, $1, {mask}, {bits}, 0xea;"


@triton.jit
def _field(codes: tensor, scale: tensor, offset: tensor, BIT: constexpr, BITS: constexpr) -> tensor:
    """Cards convert integers slowly. But under the right exponent, a code in a mantissa reads as BASE + code."""
    BASE: constexpr = 2.0 ** (23 - BIT)
    MASK: constexpr = ((1 << BITS) - 1) << BIT
    EXPONENT: constexpr = (150 - BIT) << 23
    if INTERPRETED:
        raised = codes & MASK | EXPONENT
    else:  # the same, which the compiler would make two instructions
        raised = tl.inline_asm_elementwise(_and_or(MASK, EXPONENT), "=r,r", [codes], tl.int32, is_pure=True, pack=1)
    return tl.fma(raised.to(tl.float32, bitcast=True), scale, tl.fma(scale, -BASE, offset))


@triton.jit
def split_word(words: tensor, DTYPE: constexpr) -> tensor:
    low, high = words.to(tl.int16).to(DTYPE, bitcast=True), (words >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    return low.to(tl.float32), high.to(tl.float32)
