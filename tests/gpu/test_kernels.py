"""What the shared back-end suite cannot reach through a tiny model."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from model_runner.architecture import Layout
from model_runner.batch import Batch
from model_runner.draws import SlotSampling
from model_runner.gpu.card import find_card
from model_runner.gpu.sampler import Sampler
from model_runner.gpu.step import SPLIT_PAGES, AttentionShape, plan_attention
from model_runner.reference.sampler import sample
from model_runner.settings import RunnerSettings, StartupError
from model_runner.weight_budget import choose_copies
from scheduler.engine import Engine
from scheduler.messages import Sampling, Submit
from scheduler.plan import PAGE_TOKENS, Admission, Chunk
from tests.gpu.conftest import DEVICE
from tests.model_runner import harness


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 3000), st.integers(1, 40)), min_size=1, max_size=5),
    st.sampled_from([None, 1, 300]),
    st.builds(AttentionShape, st.sampled_from([1, 9, 16]), st.sampled_from([1, 33]), st.sampled_from([10, 1000])),
)
def test_pieces_give_each_row_its_pages_once_and_in_order(spans, window, shape):
    batch = Batch.of([Chunk(slot, start, count, 0) for slot, (start, count) in enumerate(spans)])
    pieces, merges = plan_attention(batch, window, shape, most_splits=40)
    assert len(pieces) <= len(batch.slots) + 40
    pages, partials = {}, {}
    for first_row, count, slot, position, first, end, start, stride in pieces.tolist():
        for i, row in enumerate(range(first_row, first_row + count)):
            assert (batch.slots[row], batch.positions[row]) == (slot, position + i)
            results, place = (pages, row) if start < 0 else (partials, start + i * stride)
            assert place not in results
            results[place] = list(range(first, end))
    assert all(place < shape.partials for place in partials)
    for row, first, count, _ in merges.tolist():
        splits = [partials.pop(place) for place in range(first, first + count)]
        assert row not in pages
        assert (
            len({split[0] // SPLIT_PAGES for split in splits} | {split[-1] // SPLIT_PAGES for split in splits}) == count
        )
        pages[row] = [page for split in splits for page in split]
    assert not partials
    for row, position in enumerate(batch.positions.tolist()):
        oldest = max(0, position + 1 - window) if window else 0
        assert pages[row] == list(range(pages[row][0], pages[row][-1] + 1))
        assert pages[row][0] <= oldest // PAGE_TOKENS <= position // PAGE_TOKENS <= pages[row][-1]


def test_split_attention_head_norms_and_stale_memory():
    """Decoding at this length is split and merged. Whatever no plan has written is poisoned."""
    layout = Layout(head_norms=True, sandwich_norms=True)
    model = harness.architecture(layers=[None, 270], heads=4, kv_heads=1, intermediate=64, layout=layout)
    answers = []
    for backend in ("triton", "torch"):
        runner = harness.random_runner(model, backend, device=DEVICE.type)
        runner._backend._pool.fill_(float("nan"))
        runner._tables.pages.fill_(2**30)
        sampling = Sampling(logit_bias=((9, 100.0),), logprobs=0)
        [answer] = harness.generate(Engine(runner), Submit(0, harness.random_tokens(340), 5, sampling))
        answers.append([entry.value for entry in answer.logprobs])
    np.testing.assert_allclose(*answers, atol=0.1 if DEVICE.type == "cuda" else 0.02)


def test_a_self_drafter_shares_the_pool_and_changes_no_token():
    model = harness.architecture(layers=[None], hidden=64, intermediate=64, vocabulary=200)
    runner = harness.random_runner(model, "triton", speculation="self")
    submit = Submit(0, [3, 1, 4], 4, Sampling(temperature=1, seed=1))
    drafting = Engine(runner, replace(runner.speculation, adaptive=False, length=2))
    assert harness.generate(drafting, submit) == harness.generate(Engine(runner), submit)
    assert drafting.stats().accepted > 0


def test_the_memory_needed_follows_the_format(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (10e9, 12e9))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "RTX 3060")
    model = harness.architecture(layers=[None] * 40, hidden=4096, intermediate=14336)
    flags = RunnerSettings("", "cuda", "triton")
    assert choose_copies(model, replace(flags, quantization="int8"), {}) == ["int8"]
    assert choose_copies(model, flags, {"int4": model.parameters}) == [None]
    for wide in (flags, replace(flags, quantization="int8", speculation="self")):
        with pytest.raises(StartupError, match=r"the weights need 1\d\.\d GB, and 10\.0 GB is free on the RTX 3060"):
            choose_copies(model, wide, {})


VOCABULARY = 128256 if DEVICE.type == "cuda" else 9001
LOGITS = {
    "spread": lambda x: 3 * x,
    "ties": lambda x: x.round(),
    "the best share a lane": lambda x: x + 9 * (torch.arange(VOCABULARY) % 4096 < 2),
    "far apart": lambda x: 1000 * x,
    "few allowed": lambda x: x.masked_fill(torch.arange(VOCABULARY) % 2000 > 0, -torch.inf),
}


def draw(logits, samplings):
    slots = SlotSampling(len(samplings), VOCABULARY)
    for slot, sampling in enumerate(samplings):
        slots.admit(Admission(slot, 1, 0, sampling))
    draws = slots.draws(Batch.of([Chunk(slot, 0, 1, 1) for slot in range(len(samplings))]), {})
    tokens = torch.zeros(len(samplings), 2, dtype=torch.int32, device=DEVICE)
    sampler = Sampler(find_card(DEVICE), VOCABULARY, len(samplings), tokens)
    sampler.logits.copy_(logits)
    return sampler.sample(draws)(), draws


@pytest.mark.parametrize("kind", LOGITS)
def test_awkward_logits_are_sampled_as_the_reference_does(kind):
    filters = [(0, 1), (1, 1), (5, 1), (40, 0.9), (5000, 0.5), (0, 0.02)]
    samplings = [Sampling(temperature=2, top_k=k, top_p=p, seed=k, logprobs=4) for k, p in filters]
    logits = LOGITS[kind](torch.randn(len(filters), VOCABULARY, generator=torch.manual_seed(0)))
    ours, draws = draw(logits, samplings)
    expected = sample(logits, draws, torch.zeros(len(filters), 2, dtype=torch.int32))
    assert ours.tokens.tolist() == expected.tokens.tolist()
    assert ours.top_tokens[:, :4].tolist() == expected.top_tokens[:, :4].tolist()
    np.testing.assert_allclose(ours.logprobs, expected.logprobs, atol=1e-5, rtol=1e-6)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_a_token(value):
    samplings = [Sampling(), Sampling(temperature=1, top_k=3, top_p=0.5, logprobs=2)]
    ours, _ = draw(torch.full((2, VOCABULARY), value), samplings)
    assert all(0 <= token < VOCABULARY for token in [*ours.tokens, *ours.top_tokens[1, :2]])
