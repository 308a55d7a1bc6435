"""The slow path gives transformers' answers, repeatably, in bounded memory."""

import gc
import weakref

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, GPT2LMHeadModel

from model_runner import host
from model_runner.settings import StartupError
from scheduler.engine import Engine
from scheduler.messages import Failed, Sampling, Submit
from tests.model_runner import harness
from tests.model_runner.conftest import TOLERANCES
from tests.models import tiny
from tests.models.test_families import GEMMA, PHI_4_MINI

TOLERANCE = 2e-4
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
MODELS = {  # a type, its options, and the reason that start-up gives
    "gpt-2": ("gpt2", {"head_dim": None}, "'gpt2'"),
    "gpt-neox": ("gpt_neox", {"head_dim": None}, "'gpt_neox'"),
    "qwen 3.5": ("qwen3_5_text", HYBRID, "'qwen3_5_text'"),
    "mamba": ("mamba", {}, "'mamba'"),
    "llama, relu": ("llama", {"hidden_act": "relu"}, "activation 'relu'"),
    "gemma 3, capped": ("gemma3_text", GEMMA | {"final_logit_softcapping": 2.0}, "final_logit_softcapping"),
    "phi, longrope": ("phi3", PHI_4_MINI | {"hidden_act": "relu"}, "activation 'relu'"),
}
SUBMITS = [
    Submit(0, tiny.PROMPTS[0], 8, Sampling(logprobs=3)),
    Submit(1, tiny.PROMPTS[0], 8, Sampling(temperature=1, top_p=0.9, seed=1, frequency_penalty=0.5, logprobs=1)),
    Submit(2, [5], 20, Sampling(temperature=0.7, top_k=20, seed=2, logprobs=0)),
    Submit(3, harness.random_tokens(70, seed=3), 4, Sampling(logprobs=2), score_prompt=True),
]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Wide enough that its linear layers are shared among threads."""
    folder = tmp_path_factory.mktemp("hybrid")
    tiny.save(folder, "qwen3_5_text", **HYBRID, hidden_size=384, intermediate_size=3000)
    return folder


def start(folder, backend="cpu", **flags):
    return tiny.start(folder, backend, **{"max_num_batched_tokens": None} | flags)


def assert_generates_as_transformers(runner, folder, tolerance=TOLERANCE, **loader):
    """Prompts' logprobs and then those of new tokens, against one pass over each whole text."""
    prompts = [tiny.PROMPTS[0], tiny.PROMPTS[0][:65]]
    submits = [Submit(i, p, 5, Sampling(temperature=1, logprobs=0), score_prompt=True) for i, p in enumerate(prompts)]
    answers = harness.generate(Engine(runner), *submits)
    ours = [entry.value for answer in answers for entry in answer.prompt_logprobs + answer.logprobs]
    texts = [prompt + answer.tokens for prompt, answer in zip(prompts, answers, strict=True)]
    np.testing.assert_allclose(ours, tiny.expected(folder, texts, **loader), atol=tolerance)


@pytest.mark.parametrize("name", MODELS)
def test_logprobs_match_transformers(tmp_path, name):
    model_type, options, reason = MODELS[name]
    tiny.save(tmp_path, model_type, **options)
    lines = []
    runner = start(tmp_path, progress=lines.append)
    assert not any("Warning" in line for line in lines)
    assert "slow path" in lines[0] and reason in lines[0] and "slow path" in runner.info.backend
    assert_generates_as_transformers(runner, tmp_path)


@pytest.mark.parametrize("backend", sorted(TOLERANCES.keys() - {"cpu"}))
def test_with_each_other_sampler(tmp_path, backend):
    tiny.save(tmp_path, "gpt2", head_dim=None)
    runner = start(tmp_path, backend)
    assert_generates_as_transformers(
        runner, tmp_path, TOLERANCE if "cpu" in runner.info.device else TOLERANCES[backend]
    )


@pytest.mark.parametrize(
    ("model_type", "text", "vision"),
    [
        ("qwen3_5", HYBRID, {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}),
        ("mistral3", {"model_type": "mistral"}, tiny.VISION | {"model_type": "pixtral"}),
    ],
)
def test_the_text_of_a_multimodal_checkpoint(tmp_path, model_type, text, vision):
    config = AutoConfig.for_model(model_type, text_config=tiny.TEXT | text, vision_config=vision)
    tiny.save_config(tmp_path, config, AutoModelForImageTextToText)
    assert_generates_as_transformers(start(tmp_path), tmp_path, loader=AutoModelForImageTextToText)


def test_the_same_bits_at_any_load_and_thread_count(hybrid):
    runner = start(hybrid, threads=1)
    alone = [harness.generate(Engine(runner), submit)[0] for submit in SUBMITS]
    for flags in ({"threads": 2}, {"threads": 5, "max_num_batched_tokens": 72, "kv_cache_tokens": 256}):
        answers = harness.generate(Engine(start(hybrid, **flags)), *SUBMITS)
        assert answers == alone and not any(answer.cached_tokens for answer in answers)


def test_a_cache_is_freed_when_its_sequence_ends_or_is_aborted(hybrid):
    runner = start(hybrid)
    engine = Engine(runner)
    engine.submit(Submit(0, [1], 2))
    engine.submit(Submit(1, [1], 100))
    engine.step()
    states = [weakref.ref(cache.state) for cache in runner.steps.caches.values()]
    gc.disable()  # the engine's process rarely collects cycles
    try:
        engine.step()
        assert [state() is None for state in states] == [True, False]
        engine.abort(1)
        assert states[1]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("position", [0, 64, 132], ids=["a chunk with no logits", "a later chunk", "decoding"])
def test_an_error_in_transformers_ends_only_its_own_sequence(tmp_path, monkeypatch, caplog, position):
    tiny.save(tmp_path, "gpt2", head_dim=None)
    runner, forward, poison = start(tmp_path), GPT2LMHeadModel.forward, 7
    others = [Submit(0, [1, 2], 9, Sampling(logprobs=1)), Submit(2, [3] * 70, 9, Sampling(temperature=1, logprobs=1))]
    alone = harness.generate(Engine(runner), *others)

    def failing(self, input_ids, position_ids, **options):
        result = forward(self, input_ids, position_ids=position_ids, **options)
        if input_ids[0, 0] == poison and position_ids[0, 0] == position:
            raise IndexError("out of range")
        return result

    monkeypatch.setattr(GPT2LMHeadModel, "forward", failing)
    engine, failed, step = Engine(runner), [], Engine.step

    def watched():
        report = step(engine)
        failed.extend(report.failed)
        return report

    engine.step = watched
    victim = Submit(1, [poison] * 130, 9, Sampling(logit_bias=((poison, 100.0),)))
    first, cut_short, last = harness.generate(engine, others[0], victim, others[1])
    assert [first, last] == alone and cut_short.tokens == [poison] * max(position - 129, 0)
    assert failed == [Failed(1, "IndexError", "model")] and "out of range" in caplog.text
    assert not runner.steps.caches and not engine.stats().pages_used
    assert harness.generate(engine, *others) == alone


def test_the_pool_is_what_the_caches_can_have(hybrid, monkeypatch):
    token = 2 * 2 * 24 * 4  # keys and values of the one attention layer
    state = 4 * (4 * 8 * 8 + (2 * 2 + 4) * 8 * 4)  # the other layer's recurrent and convolution states
    monkeypatch.setattr(host, "pool_bytes", lambda asked: 8 * state + 641 * token)
    info = start(hybrid, kv_cache_tokens=None).info
    assert (info.kv_tokens, info.context) == (640, 640)
    monkeypatch.setattr(host, "pool_bytes", lambda asked: 8 * state + 640 * token - 1)
    with pytest.raises(StartupError, match="room for only 576 tokens"):
        start(hybrid, kv_cache_tokens=640)


def test_a_model_whose_sequences_would_mix_is_refused(tmp_path, monkeypatch):
    tiny.save(tmp_path, "gpt2", head_dim=None)
    forward, latest = GPT2LMHeadModel.forward, {}

    def remembering(self, input_ids, position_ids, cache, **options):
        latest["cache"] = latest["cache"] if position_ids[0, 0] else cache
        return forward(self, input_ids, position_ids=position_ids, cache=latest["cache"], **options)

    monkeypatch.setattr(GPT2LMHeadModel, "forward", remembering)
    with pytest.raises(StartupError, match="keeps state outside its cache"):
        start(tmp_path)


def test_unused_tensors_are_named(tmp_path):
    tiny.save(tmp_path, "gpt2", head_dim=None)
    tiny.edit_tensors(tmp_path, lambda old: old | {"value_head.weight": torch.ones(3)})
    lines = []
    start(tmp_path, progress=lines.append)
    assert "no use for the checkpoint's tensor value_head.weight" in lines[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"quantization": "int8"}, "--quantization does not work on the slow path"),
        ({"speculation": "ngram"}, "--speculation does not work on the slow path"),
        ({"max_num_batched_tokens": 32}, "at least 72"),
        ({"max_model_len": 1025}, "the model's limit is 1024"),
    ],
)
def test_flags_that_cannot_hold(hybrid, flags, message):
    with pytest.raises(StartupError, match=message):
        start(hybrid, **flags)


def test_the_fingerprint_follows_the_shapes_and_not_the_folder(tmp_path):
    def fingerprint(name, **sizes):
        tiny.save(tmp_path / name, "gpt_neox", head_dim=None, **sizes)
        return tiny.start(tmp_path / name, "cpu").info.fingerprint

    assert fingerprint("one") == fingerprint("same") != fingerprint("wider", intermediate_size=200)
