"""Layers of real sizes on a real card, where every tile and both ways of merging attention come into play."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from model_runner.architecture import Mixture
from model_runner.checkpoint import RandomCheckpoint
from model_runner.gpu import backend, launch
from scheduler.engine import Engine
from scheduler.messages import Sampling, Submit
from scheduler.speculation import Speculation
from tests.gpu.conftest import needs_gpu
from tests.model_runner import harness

pytestmark = needs_gpu

SIZES = {"vocabulary": 128256, "hidden": 4096, "intermediate": 14336, "heads": 32, "kv_heads": 8, "head_size": 128}
MODEL = harness.architecture(layers=[None, 700], context=8192, attention_scale=0.2, **SIZES)
FLAGS = {"max_num_seqs": 1024, "max_num_batched_tokens": 4096, "kv_cache_tokens": 200_000}
SUBMITS = [
    Submit(0, harness.random_tokens(5000, 0, 128256), 30, Sampling(logprobs=20)),
    Submit(1, harness.random_tokens(240, 1, 128256), 40, Sampling(temperature=1, top_p=0.9, seed=1, logprobs=1)),
    Submit(2, [5, 6, 7] * 300, 40, Sampling(temperature=0.7, top_k=20, seed=2, presence_penalty=1, logprobs=0)),
    Submit(3, harness.random_tokens(1100, 3, 128256), 5, Sampling(logprobs=2), score_prompt=True),
]


def poisoned_runner(model=MODEL, **flags):
    runner = harness.random_runner(model, "triton", **FLAGS | flags)
    runner._backend._pool.fill_(float("nan"))
    runner._tables.pages.fill_(2**30)
    runner._tables.tokens.fill_(2**30)
    return runner


@cache
def alone():
    runner = poisoned_runner()
    return [harness.generate(Engine(runner), submit)[0] for submit in SUBMITS]


def crowd(count):
    return [Submit(10 + i, harness.random_tokens(1 + i % 90, i), 20 + i % 50) for i in range(count)]


def test_logprobs_match_the_reference():
    prompt = harness.random_tokens(900, 0, 128256)
    reference = harness.random_runner(MODEL, "torch", device="cuda")
    errors = harness.score(poisoned_runner(), prompt) - harness.score(reference, prompt)
    assert np.abs(errors).max() < 0.15
    assert np.abs(errors).mean() < 0.03


@pytest.mark.parametrize(("others", "step_tokens"), [(0, 16), (20, 32), (50, 100), (180, 384), (1000, 4096)])
def test_same_bits_in_any_batch(others, step_tokens):
    engine = Engine(poisoned_runner(max_num_batched_tokens=step_tokens))
    assert harness.generate(engine, *crowd(others), *SUBMITS)[others:] == alone()


@pytest.mark.parametrize(
    ("mixture", "flags"),
    [
        (None, {"quantization": "int8", "kv_cache_dtype": "int8"}),
        (Mixture(60, 4, 768, True, (1,)), {"quantization": "int4", "kv_cache_dtype": "int4"}),
        (Mixture(8, 2, 768, False, (0, 1)), {}),
    ],
    ids=["int8", "int4 and experts", "experts"],
)
def test_same_bits_when_quantised_or_with_experts(mixture, flags):
    runner = poisoned_runner(replace(MODEL, mixture=mixture), **flags)
    expected = [harness.generate(Engine(runner), submit)[0] for submit in SUBMITS]
    assert np.isfinite([entry.value for answer in expected for entry in answer.logprobs]).all()
    for others in (20, 180, 1000):
        assert harness.generate(Engine(runner), *crowd(others), *SUBMITS)[others:] == expected


def test_same_bits_in_float16(monkeypatch):
    read = RandomCheckpoint.read
    monkeypatch.setattr(RandomCheckpoint, "read", lambda *arguments: read(*arguments).half())
    small, large = (Engine(poisoned_runner(max_num_batched_tokens=rows)) for rows in (16, 1024))
    assert harness.generate(small, *SUBMITS) == harness.generate(large, *SUBMITS)


def test_same_bits_when_checking_drafts():
    repeating = Submit(0, [5] * 600, 60, Sampling(logit_bias=((5, 5.0),), logprobs=2))
    runner = poisoned_runner()
    drafting = Engine(runner, Speculation(ngram=True, adaptive=False, length=3))
    assert harness.generate(drafting, repeating) == harness.generate(Engine(runner), repeating)
    assert drafting.stats().accepted > 0


def test_graphs_give_what_plain_launches_do(monkeypatch):
    expected = alone()
    monkeypatch.setattr(backend, "capture", launch.in_order)
    assert harness.generate(Engine(poisoned_runner()), *SUBMITS) == expected


def test_the_largest_steps_fit_beside_a_full_size_pool():
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    runner = harness.random_runner(MODEL, "triton", **FLAGS | {"kv_cache_tokens": None, "gpu_memory_utilization": 0.5})
    costly = Sampling(temperature=1, top_k=50, top_p=0.9, repetition_penalty=1.2, logprobs=20)
    harness.generate(Engine(runner), *(Submit(i, [7] * 100, 3, costly, choice=i) for i in range(1024)))
    assert min(0.47, 0.48 - backend.HEADROOM_BYTES / total) < (free - torch.cuda.mem_get_info()[0]) / total <= 0.5
