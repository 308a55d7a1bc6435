"""Real weights, on the tuned path and the slow one."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from scheduler.engine import Engine
from scheduler.messages import Sampling, Submit
from server.download import find_model
from tests.model_runner import harness
from tests.models import tiny

TEXTS = [
    "The mill stands where the river narrows. In spring, when the snow melts, the wheel turns so fast that the miller "
    "has to open the sluice, and the whole village hears the stones grinding through the night. By August the water "
    "is low, and he spends his days mending sacks, oiling the gears and waiting for the first carts of wheat.",
    "def median(values):\n    ordered = sorted(values)\n    return ordered[len(ordered) // 2]\n",
]


def fetch(model):
    folder = find_model(model, None, with_weights=True)
    return folder, AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids


def test_smollm2_is_as_close_to_float32_as_transformers_in_bfloat16():
    folder, prompts = fetch("HuggingFaceTB/SmolLM2-135M-Instruct")
    right = tiny.expected(folder, prompts)
    rounded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    theirs = np.abs(harness.score_with_transformers(rounded, *prompts) - right)
    ours = np.abs(harness.score(tiny.start(folder), *prompts) - right)
    print(
        f"mean and worst: {ours.mean():.4f} and {ours.max():.4f}; bfloat16 {theirs.mean():.4f} and {theirs.max():.4f}"
    )
    assert ours.mean() <= theirs.mean() and ours.max() <= theirs.max()


def test_gpt2_scores_and_continues_as_transformers_does():
    folder, prompts = fetch("openai-community/gpt2")
    lines = []
    runner = tiny.start(folder, progress=lines.append)
    assert not any("Warning" in line for line in lines)
    assert "slow path" in lines[0]
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tiny.assert_matches(runner, harness.score_with_transformers(reference, *prompts), 1e-3, prompts)
    [answer] = harness.generate(Engine(runner), Submit(0, prompts[0], 12, Sampling()))
    greedy = reference.generate(torch.tensor(prompts[:1]), max_new_tokens=12, do_sample=False)
    assert prompts[0] + answer.tokens == greedy[0].tolist()
