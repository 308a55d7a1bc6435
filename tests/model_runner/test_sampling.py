"""Sampling, through a whole runner. Its logits are read back as logprobs, and transformers filters them."""

import random
from functools import cache

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from scheduler.engine import Engine
from scheduler.messages import MAX_TOP_LOGPROBS, Sampling, Submit
from scheduler.plan import Admission, Chunk, PageWrite, StepPlan, TokenWrite
from tests.model_runner import harness


@cache
def runner(backend, vocabulary):
    model = harness.architecture(layers=[None], vocabulary=vocabulary, intermediate=64)
    return harness.random_runner(model, backend, max_num_seqs=64)


def generate(backend, *samplings, vocabulary=331, prompt=(3, 4), count=1):
    submits = [Submit(i, list(prompt), count, sampling) for i, sampling in enumerate(samplings)]
    return harness.generate(Engine(runner(backend, vocabulary)), *submits)


@pytest.mark.parametrize(
    "filters",
    [{"temperature": 1.0}, {"temperature": 1.5, "top_k": 12, "top_p": 0.8}, {"temperature": 0.7, "min_p": 0.1}],
    ids=str,
)
def test_samples_follow_the_filtered_distribution(backend, filters):
    if backend == "triton" and not torch.cuda.is_available():
        pytest.skip("too slow in the interpreter; the next test ties it to the reference")
    [answer] = generate(backend, Sampling(logprobs=MAX_TOP_LOGPROBS), vocabulary=MAX_TOP_LOGPROBS)
    scores = torch.tensor([[value for _, value in sorted(answer.logprobs[0].top)]], dtype=torch.float64)
    warpers = {
        "temperature": TemperatureLogitsWarper,
        "top_k": TopKLogitsWarper,
        "top_p": TopPLogitsWarper,
        "min_p": MinPLogitsWarper,
    }
    for name, value in filters.items():
        scores = warpers[name](value)(None, scores)
    expected = scores.softmax(-1)[0].numpy() * 1500

    answers = generate(
        backend, *(Sampling(seed=seed, **filters) for seed in range(1500)), vocabulary=MAX_TOP_LOGPROBS, prompt=(3, 4)
    )
    counts = np.bincount([answer.tokens[0] for answer in answers], minlength=MAX_TOP_LOGPROBS)
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.001


def random_sampling(seed):
    pick = random.Random(seed).choice
    return Sampling(
        seed=pick([seed, 2**64 - 1 - seed]),
        temperature=pick([0, 1e-4, 0.5, 1, 2]),
        top_k=pick([0, 0, 1, 40, 4000, 10**6]),
        top_p=pick([1, 1, 0.95, 0.3, 1e-4]),
        min_p=pick([0, 0, 0.05, 1]),
        presence_penalty=pick([0, 2, -2]),
        frequency_penalty=pick([0, 1, -2]),
        repetition_penalty=pick([1, 2, 0.5]),
        logit_bias=pick([(), ((3, 4.0), (5002, 5.0)), ((9, 100.0),)]),
        stop_tokens=frozenset({9}),
        min_tokens=pick([0, 2]),
        logprobs=pick([None, 0, 5]),
    )


def test_any_settings_choose_what_the_reference_does(backend, monkeypatch):
    """The reference sampler is given the back end's own logits, so that only sampling is compared."""
    if backend == "torch":
        pytest.skip("it is the reference")
    from model_runner.reference.sampler import sample

    ours, checked = runner(backend, 5003), []
    fast_sample = ours._backend.sample

    def both(draws):
        logits = torch.as_tensor(ours._backend._logits)[: len(draws.rows), :5003].cpu().clone()
        expected, got = sample(logits, draws, ours._tables.tokens.cpu().clone()), fast_sample(draws)()
        assert got.tokens.tolist() == expected.tokens.tolist()
        for row, count in enumerate(draws.rows["alternatives"]):
            if count >= 0:
                assert got.top_tokens[row, :count].tolist() == expected.top_tokens[row, :count].tolist()
                assert got.top_logprobs[row, :count] == pytest.approx(expected.top_logprobs[row, :count], abs=1e-5)
                assert got.logprobs[row] == pytest.approx(expected.logprobs[row], abs=1e-5)
        checked.extend(got.tokens)
        return lambda: got

    monkeypatch.setattr(ours._backend, "sample", both)
    generate(backend, *map(random_sampling, range(40)), vocabulary=5003, count=4)
    assert len(checked) > 100


def test_penalties_biases_and_min_tokens(backend):
    favour = ((3, 50.0), (7, 49.0 - 8))
    plain, presence, repetition, banned = generate(
        backend,
        Sampling(logit_bias=favour),
        Sampling(logit_bias=favour, presence_penalty=20),
        Sampling(logit_bias=favour, repetition_penalty=2),
        Sampling(logit_bias=favour, stop_tokens=frozenset({3}), min_tokens=2),
        count=3,
    )
    assert plain.tokens == [3, 3, 3]
    assert presence.tokens == [3, 7, 3]  # the prompt's 3 is not held against it
    assert repetition.tokens == [7, 3, 3]  # here it is
    assert banned.tokens == [7, 7, 3]


def test_a_mask_limits_only_its_own_row(backend):
    ours, slots = runner(backend, 331), range(3)
    admissions = [Admission(slot, 1, 0, Sampling(temperature=slot % 2)) for slot in slots]
    writes = [TokenWrite(slot, 0, [3]) for slot in slots], [PageWrite(slot, 0, 0, [slot]) for slot in slots]
    ours.forward(StepPlan(admissions, *writes, [], [Chunk(slot, 0, 1, 1) for slot in slots]))
    ours.sample({2: (1 << 31).to_bytes(44, "little"), 1: (1 << 330).to_bytes(44, "little")})
    assert ours.result().tokens == [generate(backend, Sampling(), prompt=[3])[0].tokens[0], 330, 31]


@pytest.mark.parametrize("spoilt", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("tokens", [slice(5, 6), slice(None)], ids=["one", "all"])
def test_logits_that_are_not_finite_still_give_a_token(backend, spoilt, tokens):
    ours, slots = runner(backend, 331), range(3)
    samplings = Sampling(), Sampling(temperature=1, logprobs=20), Sampling(temperature=1, top_k=9, top_p=0.5, min_p=0.1)
    admissions = [Admission(slot, 1, 0, sampling) for slot, sampling in enumerate(samplings)]
    writes = [TokenWrite(slot, 0, [3]) for slot in slots], [PageWrite(slot, 0, 0, [slot]) for slot in slots]
    ours.forward(StepPlan(admissions, *writes, [], [Chunk(slot, 0, 1, 1) for slot in slots]))
    for slot in slots:
        ours._backend._logits[slot][tokens] = spoilt
    with np.errstate(all="ignore"):
        ours.sample()
    result = ours.result()
    assert all(0 <= token < 331 for token in result.tokens + [token for token, _ in result.logprobs[1].top])
