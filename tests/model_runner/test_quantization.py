"""Fewer bits for weights, keys and values."""

import numpy as np
import pytest
import torch

from model_runner.rounding import quantize
from model_runner.settings import StartupError
from model_runner.weights import Weights
from scheduler.engine import Engine
from scheduler.messages import Sampling, Submit
from tests.model_runner import harness

MODEL = harness.architecture(layers=[None, 100], head_size=32, attention_scale=0.2)
PROMPTS = [harness.random_tokens(length, seed) for seed, length in enumerate([280, 2, 17])]
SETTINGS = [{"quantization": "int8"}, {"quantization": "int4"}, {"kv_cache_dtype": "int8"}, {"kv_cache_dtype": "int4"}]


@pytest.mark.parametrize(("scheme", "error"), [("int8", 0.007), ("int4", 0.08), ("fp8", 0.03)])
def test_weights_stay_close_whatever_the_threads(scheme, error):
    values = torch.randn(900, 1000, generator=torch.Generator().manual_seed(0)).bfloat16()
    values[0], values[1], values[2] = 0, 0.5, values[2] * 1e-9
    one, several = (quantize(Weights(values), scheme, None, threads).widened() for threads in (1, 3))
    assert torch.equal(one, several)
    assert (one - values).norm() / values.float().norm() < error
    torch.testing.assert_close(one[:3], values[:3].float(), atol=2e-3, rtol=0)


def test_large_inputs_get_the_closest_weights():
    values = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    importance = torch.ones(256).index_fill(0, torch.arange(0, 256, 32), 1e4)
    errors = (quantize(Weights(values), "int4", importance, 1).widened() - values).abs().mean(0)
    assert errors[::32].max() < errors.median() / 10


@pytest.mark.parametrize("flags", SETTINGS, ids=str)
def test_kernels_match_the_reference(backend, tolerance, flags):
    device = harness.settings(backend).device  # random weights differ from device to device
    prompts = [PROMPTS[0][:110], PROMPTS[1]] if (backend, device) == ("triton", "cpu") else PROMPTS  # it is slow
    ours, plain = (harness.score(harness.random_runner(MODEL, backend, **f), *prompts) for f in (flags, {}))
    cost = np.abs(ours - plain).mean()
    assert 0 < cost < (0.25 if "int4" in flags.values() else 0.02 if device == "cpu" else 0.04)  # bfloat16 rounds too
    if backend != "torch":
        difference = np.abs(
            ours - harness.score(harness.random_runner(MODEL, "torch", device=device, **flags), *prompts)
        )
        if "quantization" in flags:
            assert difference.max() < tolerance
        else:  # the smallest difference can round a key to the next code
            assert difference.mean() < tolerance / 4 + cost / 4


@pytest.mark.parametrize("kv", ["int8", "int4"])
def test_the_same_bits_in_any_chunks(backend, kv):
    if backend == "triton" and not torch.cuda.is_available():
        pytest.skip("the interpreter proves indexing, never bits")
    submits = [Submit(i, prompt, 12, Sampling(temperature=1, logprobs=2)) for i, prompt in enumerate(PROMPTS)]
    answers = [
        harness.generate(
            Engine(harness.random_runner(MODEL, backend, quantization=kv, kv_cache_dtype=kv, **f)), *submits
        )
        for f in ({}, {"max_num_batched_tokens": 1, "threads": 1}, {"max_num_batched_tokens": 11, "threads": 3})
    ]
    assert answers[0] == answers[1] == answers[2]


def test_a_narrow_cache_holds_more_tokens(monkeypatch):
    monkeypatch.setattr("model_runner.host.pool_bytes", lambda asked: 1 << 26)
    model = harness.architecture(head_size=64)
    plain, int8, int4 = (
        harness.random_runner(model, "cpu", kv_cache_tokens=None, kv_cache_dtype=kv).info.kv_tokens
        for kv in ("auto", "int8", "int4")
    )
    assert int8 / plain > 1.8
    assert int4 / plain > 3.2


def test_fp8_is_refused_on_a_cpu():
    with pytest.raises(StartupError, match="fp8 needs a GPU"):
        harness.random_runner(MODEL, "cpu", quantization="fp8")
