"""Products on the cpu back end, with values that a random model would not have."""

from itertools import product

import numpy as np
import pytest
import torch
from torch.nn.functional import pad

from model_runner.cpu import linear, rowwise
from model_runner.cpu.instructions import host_instruction_sets
from model_runner.cpu.layout import PIECE, SPAN
from model_runner.cpu.memory import padded, zeros
from model_runner.cpu.packing import Packer
from model_runner.cpu.winograd import APART
from model_runner.cpu.workers import Items, Program, shared_workers
from model_runner.rounding import quantize
from model_runner.weights import Weights
from tests.model_runner.test_cpu import WIDE

INPUTS = 2330  # several copies, and part of a piece and of a group


def awkward_rows(seed):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randn(40, INPUTS, generator=generator)
    rows[0], rows[1], rows[2], rows[3] = 0, 1, -1, rows[3].sign()
    rows[4:8] += 30  # far from zero
    rows[8:16] *= torch.randn(8, INPUTS, generator=generator).mul(2).exp()  # heavy tails
    rows[16:20, ::64] = 500  # the longest steps for their length
    rows[20:24, 70] = -3000
    rows[24:28, :300] = 0
    rows[28:32, 3] = rows[28:32, 3 + APART] = torch.tensor([900.0, -900, 4000, -4000])  # Winograd's tile adds these
    rows[32, 3], rows[33, 3 + APART] = 9000, 9000
    return rows * torch.logspace(-4, -1, 40)[torch.randperm(40, generator=generator), None]


def from_a_checkpoint(values, bits, group):
    """Whole zeros, scales of both signs, and GPTQ's large scale for a group of zeros."""
    groups, top = pad(values, (0, -INPUTS % group)).view(len(values), -1, group), 2**bits - 1
    groups = groups * torch.tensor([1, -1]).repeat(20)[:, None, None]
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    dead = low == high
    scales = ((high - low) / top).masked_fill(dead, 2 / top).half().float().clamp(min=2**-24)
    zeros = (-low / scales).round().clamp(0, top).masked_fill(dead, 2 ** (bits - 1))
    codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, top).flatten(1)[:, :INPUTS].byte()
    scales = scales * torch.tensor([1, -1]).repeat(20)[:, None]
    return Weights(codes, None, scales, zeros, bits, group, scales[:, 0] if group == INPUTS else None)


def multiply(matrix, x, blocks):
    floats, out = zeros(len(x), matrix.inputs), zeros(len(x), len(matrix.scales))
    floats[:, :INPUTS] = x
    pieces, program = zeros(len(x), padded(INPUTS, SPAN) // SPAN, dtype=PIECE), Program()
    cut = linear.Cut(np.array([len(x)]), np.array([blocks]), linear.PANEL)
    program.add(rowwise.round_rows, Items(cut.rows), floats, pieces)
    program.add(
        linear.linear, Items(cut.blocks), pieces, cut, matrix, linear.WRITE, linear.ProductScratch.allocate(1), out
    )
    shared_workers(1).run(program)
    return out[:, :40]


@pytest.mark.parametrize("instructions", [*host_instruction_sets(), WIDE], ids=lambda i: i.name)
@pytest.mark.parametrize("scheme", [(16, None), (12, None), *product((8, 4), (None, 128, INPUTS))], ids=str)
@pytest.mark.parametrize("seed", range(2))
def test_any_number_of_rows_gives_the_same_right_product(instructions, scheme, seed):
    x = awkward_rows(seed)  # the weights too: each row then meets itself, in the largest sum that its length allows
    bits, group = scheme
    weights = from_a_checkpoint(x, bits, group) if group else Weights(x.bfloat16() if bits == 12 else x)
    if bits < 12 and not group:
        weights = quantize(weights, f"int{bits}", None, 1)
    packer = Packer(instructions, 1)
    matrix = packer.pack(weights)
    assert matrix.strips.bits == bits
    together, *others = (multiply(matrix, x, blocks) for blocks in (1, 3, 4, 7, 14, 40))
    assert all(other.tolist() == together.tolist() for other in others)
    exact = x.double() @ weights.widened().double().T
    lengths = x.norm(dim=1)[:, None] * weights.widened().float().norm(dim=1)
    # Of 2,780 units in a row of equal values, an input can be off by a half, and a 4-bit weight by 4.25.
    error = (0.5 + 4.25 * (bits == 4)) / 2780
    assert ((torch.tensor(together) - exact).abs() <= error * lengths).all()


def test_8_bit_scales_are_whole_steps_that_float16_holds():
    values = awkward_rows(0)
    weights = quantize(Weights(values), "int8", None, 1)
    for whole in (weights.scales / weights.units[:, None], weights.zeros):
        assert torch.equal(whole, whole.round())
    assert torch.equal(weights.scales, weights.scales.half().float())
    assert ((weights.widened() - values).abs() <= 1.1 * weights.scales.repeat_interleave(64, 1)[:, :INPUTS]).all()


@pytest.mark.parametrize("instructions", [*host_instruction_sets(), WIDE], ids=lambda i: i.name)
@pytest.mark.parametrize("blocks", [1, 40])
def test_every_bfloat16_within_six_doublings_of_the_largest_is_kept_exactly(instructions, blocks):
    sizes = torch.arange(0x3C00, 0x3F80, dtype=torch.int16).view(torch.bfloat16)  # from 1/128 to just under 1
    values = torch.cat([sizes, -sizes])[torch.randperm(2 * len(sizes), generator=torch.Generator().manual_seed(0))]
    places, weights = torch.arange(40) * 57 + torch.arange(40) % 3, torch.zeros(40, INPUTS, dtype=torch.bfloat16)
    for part in values.split(40 * 40):
        weights[:, places] = pad(part, (0, 40 * 40 - len(part))).view(40, 40)
        matrix = Packer(instructions, 1).pack(Weights(weights))
        found = multiply(matrix, torch.eye(INPUTS)[places].numpy(), blocks)
        np.testing.assert_allclose(found, weights[:, places].float().T, rtol=2e-7, atol=0)


def test_wider_weights_beside_bfloat16_are_not_cut_to_its_size():
    wide = Weights(awkward_rows(0))
    assert Packer(host_instruction_sets()[0], 1).pack(Weights(wide.values.bfloat16()), wide).strips.bits == 16


@pytest.mark.parametrize("broken", [np.inf, np.nan, 1e30])
def test_a_broken_weight_spoils_only_its_own_output(broken):
    x, packer = awkward_rows(0), Packer(host_instruction_sets()[0], 1)
    weights = x.bfloat16()
    before = multiply(packer.pack(Weights(weights)), x, 1)
    weights[39, 5] = broken
    assert multiply(packer.pack(Weights(weights)), x, 1)[:, :39].tolist() == before[:, :39].tolist()
