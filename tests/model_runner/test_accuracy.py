"""Every back end computes the model that transformers does."""

import numpy as np
import pytest
import torch

from model_runner.load import load_runner
from tests.model_runner import harness

PROMPTS = [harness.random_tokens(length, seed) for seed, length in enumerate([300, 2, 65, 17])]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CHECKPOINTS = {
    "bfloat16": {},
    "float16, sharded, tied": {"dtype": torch.float16, "shard_size": "100KB", "tie_word_embeddings": True},
    "float32, biases": {"dtype": torch.float32, "attention_bias": True, "mlp_bias": True},
    "llama3 rotary, gelu": {
        "rope_parameters": LLAMA3 | {"rope_theta": 1e4, "original_max_position_embeddings": 128},
        "hidden_act": "gelu_pytorch_tanh",
    },
}
SHAPES = {
    "windows": harness.architecture(layers=[40, None, 40, 130], embedding_scale=3.0),
    "partial rotary, one query a head": harness.architecture(rotary_pairs=16, heads=2, head_size=80),
    "no rotary, wide heads": harness.architecture(
        rotary_pairs=0, kv_heads=1, heads=4, head_size=256, attention_scale=0.1
    ),
}


@pytest.fixture
def prompts(backend):
    interpreted = backend == "triton" and not torch.cuda.is_available()
    return [PROMPTS[0][:135], PROMPTS[1]] if interpreted else PROMPTS  # the interpreter is slow


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logprobs_match_transformers(backend, tolerance, prompts, tmp_path, name):
    reference = harness.save_tiny(tmp_path, **CHECKPOINTS[name])
    if prompts is not PROMPTS and name != "bfloat16":  # one long prompt in the interpreter is enough
        prompts = [prompts[0][:30]]
    ours = harness.score(load_runner(harness.settings(backend, tmp_path)), *prompts)
    np.testing.assert_allclose(ours, harness.score_with_transformers(reference, *prompts), atol=tolerance)


@pytest.mark.parametrize("name", SHAPES)
def test_unusual_shapes_match_the_reference(backend, tolerance, prompts, name):
    if backend == "torch":
        pytest.skip("it is the reference")
    device = harness.settings(backend).device  # random weights differ from device to device
    runners = (harness.random_runner(SHAPES[name], b, device=device) for b in (backend, "torch"))
    ours, reference = (harness.score(runner, *prompts) for runner in runners)
    np.testing.assert_allclose(ours, reference, atol=tolerance)
