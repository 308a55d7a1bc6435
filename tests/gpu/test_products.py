"""Each format's products and lookups against float32, and on a GPU every tile against the others."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import silu

from model_runner.architecture import Mixture
from model_runner.gpu import backend, tiles
from model_runner.gpu.card import Card, find_card
from model_runner.gpu.matmul import Matrix, multiply
from model_runner.gpu.panel_matmul import multiply_panels
from model_runner.gpu.panels import pack_panels
from model_runner.gpu.step import Rows
from model_runner.settings import StartupError
from model_runner.weights import Weights
from tests.gpu.conftest import DEVICE, needs_gpu
from tests.model_runner import harness

DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
# Bits, and inputs in a group.
FORMATS = {
    "16 bits": (16, 0),
    "int8": (8, 64),
    "int8, whole rows": (8, 1 << 20),
    "int4": (4, 32),
    "int4, groups of 96": (4, 96),
    "fp8, blocks": (8, 128),
}


def random_weights(name, outputs, inputs):
    (bits, group), size = FORMATS[name], inputs**-0.5
    torch.manual_seed(0)
    if "fp8" in name and not find_card(DEVICE).fp8:
        pytest.skip("this card has no fp8")
    with DEVICE:
        values, bias = torch.randn(outputs, inputs), torch.randn(outputs)
        if bits == 16:
            return Weights((values * size).to(DTYPE), bias)
        scales = (0.5 + torch.rand(outputs, -(-inputs // group))) * size
        if "fp8" in name:
            return Weights(values.to(torch.float8_e4m3fn), bias, scales, None, bits, group)
        codes = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8)
        zeros = (0.4 + 0.2 * torch.rand_like(scales)) * 2**bits
        return Weights(codes, bias, (scales * 2 ** (2 - bits)).half().float(), zeros.half().float(), bits, group)


def product(x, count, matrix, width, activation=None, tile=None):
    out = torch.full((len(x), width), torch.nan, dtype=DTYPE, device=DEVICE)
    card, count = find_card(DEVICE), torch.tensor([count], dtype=torch.int32, device=DEVICE)
    if isinstance(matrix, Matrix):
        multiply(card, Rows(x, count), matrix, out, activation, tile)()
    else:
        multiply_panels(card, x, count, matrix, out, activation, tile=tile)()
    return out.float()


@pytest.mark.parametrize("name", FORMATS)
def test_products_whole_gated_and_in_terms(name):
    weights = random_weights(name, 270, 328)
    matrix, x = pack_panels(weights, DTYPE), torch.randn(16, 328, device=DEVICE).to(DTYPE)
    x[11:] = torch.nan
    right = x[:11].float() @ weights.widened().float().T + weights.bias
    whole, gated, terms = (product(x, 11, matrix, *rest) for rest in ([270], [135, "silu"], [3 * 270]))
    close = {"atol": 8 * torch.finfo(DTYPE).eps, "rtol": 2 * torch.finfo(DTYPE).eps}
    torch.testing.assert_close(whole[:11], right, **close)
    torch.testing.assert_close(gated[:11], silu(right[:, ::2]) * right[:, 1::2], **close)
    torch.testing.assert_close(terms[:11].view(11, 3, 270).sum(1), right, **close)
    assert all(out[11:].isnan().all() for out in (whole, gated, terms))


@needs_gpu
@pytest.mark.parametrize("name", ["dense", "16 bits", "int8", "int4", "fp8, blocks"])
def test_every_tile_gives_the_same_bits(name):
    card, weights = find_card(DEVICE), random_weights(name.replace("dense", "16 bits"), 4096, 4096)
    x = torch.randn(512, 4096, device=DEVICE).to(DTYPE)
    if name == "dense":
        matrix, table = Matrix(weights.values, weights.bias), tiles.dense_tiles(card, 2)
    else:
        matrix, table = pack_panels(weights, DTYPE), tiles.panel_tiles(card, weights.bits)
    first, *others = (product(x, 500, matrix, 4096, tile=tile)[:500] for tile in table)
    torch.testing.assert_close(first, x[:500].float() @ weights.widened().float().T + weights.bias, atol=0.06, rtol=0)
    assert [tile for tile, other in zip(table[1:], others, strict=True) if not torch.equal(first, other)] == []


@pytest.mark.parametrize(("scheme", "renormalize"), [("int4", True), ("fp8", False)])
def test_quantised_experts_match_the_reference(scheme, renormalize):
    """More rows choose each expert than one tile holds."""
    if scheme == "fp8" and not find_card(DEVICE).fp8:
        pytest.skip("this card has no fp8")
    model = harness.architecture(layers=[None], tied_embeddings=True, embedding_scale=8.0)
    model = replace(model, mixture=Mixture(5, 3, 44, renormalize, (0,)))
    runners = (harness.random_runner(model, b, device=DEVICE.type, quantization=scheme) for b in ("triton", "torch"))
    ours, reference = (harness.score(runner, harness.random_tokens(110)) for runner in runners)
    errors = np.abs(ours - reference)
    assert np.quantile(errors, 0.95) < 16 * torch.finfo(DTYPE).eps  # rounding decides a near tie between experts


def test_fp8_is_refused_on_a_card_without_it(monkeypatch):
    monkeypatch.setattr(backend, "find_card", lambda _: Card("A100", 80, 108, 166912))
    with pytest.raises(StartupError, match="fp8 needs a GPU that has it, not the A100"):
        harness.random_runner(harness.architecture(), "triton", quantization="fp8")
