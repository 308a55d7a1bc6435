"""A request's tokens and logprobs have the same bits, whatever else is going on."""

from functools import cache

import pytest
import torch

from scheduler.engine import Engine
from scheduler.messages import Sampling, Submit
from tests.model_runner import harness

MODEL = harness.architecture(layers=[None, 100])
SHARED = harness.random_tokens(250)
SUBMITS = [
    Submit(0, SHARED, 20, Sampling(logprobs=3)),
    Submit(1, [*SHARED[:150], 7], 50, Sampling(temperature=1, top_p=0.9, seed=1, frequency_penalty=0.5, logprobs=1)),
    Submit(2, [5], 70, Sampling(temperature=0.7, top_k=20, seed=2, repetition_penalty=1.3, logprobs=0)),
    Submit(3, harness.random_tokens(60, seed=3), 10, Sampling(logprobs=2), score_prompt=True),
]


@pytest.fixture(autouse=True)
def real_kernels_only(backend):
    if backend == "triton" and not torch.cuda.is_available():
        pytest.skip("the interpreter proves indexing, never bits")


@cache
def alone(backend):
    runner = harness.random_runner(MODEL, backend)
    return [harness.generate(Engine(runner), submit)[0] for submit in SUBMITS]


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"max_num_batched_tokens": 1},
        {"max_num_batched_tokens": 7},
        {"max_num_batched_tokens": 512},
        {"threads": 1},
        {"threads": 5},
    ],
    ids=str,
)
def test_together_in_any_chunks_on_any_threads(backend, flags):
    assert harness.generate(Engine(harness.random_runner(MODEL, backend, **flags)), *SUBMITS) == alone(backend)


def test_after_a_prefix_hit(backend):
    engine = Engine(harness.random_runner(MODEL, backend))
    harness.generate(engine, SUBMITS[0])
    answers = harness.generate(engine, *SUBMITS[:2])
    assert [answer.cached_tokens for answer in answers] == [249, 150]
    assert answers == alone(backend)[:2]


def test_after_preemption(backend):
    submits = [
        Submit(i, [i + 1], 400, Sampling(temperature=1, seed=i, presence_penalty=1, logprobs=1)) for i in range(3)
    ]
    cramped = Engine(harness.random_runner(MODEL, backend, kv_cache_tokens=448))
    assert harness.generate(cramped, *submits) == harness.generate(
        Engine(harness.random_runner(MODEL, backend)), *submits
    )
    assert cramped.stats().preemptions > 0
