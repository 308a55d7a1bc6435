"""Real drafters change speed and nothing else."""

import pytest
import torch
from msgspec.structs import replace

from model_runner.load import load_runner
from model_runner.settings import StartupError
from scheduler.engine import Engine
from scheduler.messages import Sampling, Submit
from tests.model_runner import harness

LOOPING = Sampling(logit_bias=((4, 5.0), (9, 5.0), (330, 4.0)), frequency_penalty=0.05, logprobs=2)
SUBMITS = [
    Submit(0, harness.random_tokens(58), 24, LOOPING),
    Submit(1, [330, 1], 24, replace(LOOPING, temperature=0.8, top_k=30, seed=5, repetition_penalty=1.1)),
    Submit(2, harness.random_tokens(58), 24, replace(LOOPING, stop_tokens=frozenset({9}), min_tokens=7)),
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A model, and two to draft for it whose vocabularies are padded otherwise."""
    folders = {size: tmp_path_factory.mktemp("model") for size in (331, 320, 384)}
    for size, folder in folders.items():
        harness.save_tiny(folder, vocab_size=size)
    return folders


@pytest.mark.parametrize("drafter", ["ngram", "self", 320, 384])
def test_answers_are_those_of_speculation_off(backend, folders, drafter):
    if backend == "triton" and not torch.cuda.is_available():
        pytest.skip("the interpreter proves indexing, never bits")
    flags = {"draft_folder": str(folders[drafter])} if drafter in folders else {"speculation": drafter}
    runner = load_runner(harness.settings(backend, folders[331], **{"speculation": "auto"} | flags))
    engine = Engine(runner, replace(runner.speculation, ngram=drafter == "ngram", adaptive=False))
    answers = harness.generate(engine, *SUBMITS)
    assert answers == harness.generate(Engine(load_runner(harness.settings(backend, folders[331]))), *SUBMITS)
    assert 0 < engine.stats().accepted < engine.stats().drafted


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"speculation": "self", "quantization": "int4"}, "4-bit copy"), ({"draft_folder": "."}, "--speculation off")],
)
def test_flags_that_contradict_each_other(flags, message):
    with pytest.raises(StartupError, match=message):
        harness.random_runner(harness.architecture(), "cpu", **flags)
