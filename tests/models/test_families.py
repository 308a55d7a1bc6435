"""Each tuned family gives transformers' logprobs, in a mixed batch."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from model_runner.families import FAMILIES, read_architecture
from scheduler.engine import Engine
from scheduler.messages import Sampling, Submit
from tests.model_runner import harness
from tests.model_runner.conftest import TOLERANCES
from tests.models import tiny

WINDOW = {"sliding_window": 40}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Gemma's and Phi's are written as their hub configs are, in the spelling of transformers 4.
GEMMA = WINDOW | {
    "num_hidden_layers": 4,
    "sliding_window_pattern": 3,
    "query_pre_attn_scalar": 50,
    "rope_theta": 1e5,
    "rope_local_base_freq": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
PHI_4_MINI = {
    "head_dim": None,
    "hidden_size": 96,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 64,
    "sliding_window": 2048,
    "tie_word_embeddings": True,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.1, 1.2] * 2, "long_factor": [1.0, 3.0, 9.0] * 2},
}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 44}
MODELS = {
    "llama 2": ("llama", {"num_key_value_heads": 6, "rope_scaling": {"type": "linear", "factor": 4.0}}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama, dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    "mistral": ("mistral", WINDOW),
    "ministral": ("ministral", WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
    "qwen 2": ("qwen2", QWEN_WINDOW | {"head_dim": None}),
    "qwen 2.5, yarn": ("qwen2", WINDOW | {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    "qwen 3": ("qwen3", QWEN_WINDOW | {"attention_bias": True}),
    "phi 3": ("phi3", WINDOW | {"head_dim": None}),
    "gemma 3": ("gemma3_text", GEMMA),
    "smollm 3": ("smollm3", WINDOW | {"use_sliding_window": True, "no_rope_layer_interval": 2, "mlp_bias": True}),
    "qwen 3 moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen 3 moe, dense layers": (
        "qwen3_moe",
        EXPERTS | QWEN_WINDOW | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "mixtral": ("mixtral", WINDOW | {"num_local_experts": 4}),
}
ON_GPU = torch.cuda.is_available()
BACKENDS = [backend for backend in TOLERANCES if backend != "triton" or ON_GPU]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    made = {}

    def get(name):
        if name not in made:
            folder = tmp_path_factory.mktemp("model")
            tiny.save(folder, MODELS[name][0], **MODELS[name][1])
            prompts = tiny.without_close_routes(folder)
            made[name] = folder, prompts, tiny.expected(folder, prompts)
        return made[name]

    return get


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MODELS)
def test_logprobs_match_transformers(saved, name, backend):
    folder, prompts, right = saved(name)
    runner = tiny.start(folder, backend)
    assert runner.info.backend == backend
    tiny.assert_matches(runner, right, TOLERANCES[backend], prompts)


@pytest.mark.skipif(ON_GPU or "triton" not in TOLERANCES, reason="needs Triton's interpreter")
@pytest.mark.parametrize("name", ["gemma 3", "qwen 3 moe"])
def test_in_triton_s_interpreter(tmp_path, name):
    """It is so slow that everything is smaller."""
    model_type, options = MODELS[name]
    layers = {"sliding_window": 5, "sliding_window_pattern": 2} if name == "gemma 3" else {"num_hidden_layers": 1}
    tiny.save(tmp_path, model_type, **options | {"num_hidden_layers": 2, "intermediate_size": 44} | layers)
    prompts = tiny.without_close_routes(tmp_path, [tiny.PROMPTS[0][:10], tiny.PROMPTS[1]])
    tiny.assert_matches(tiny.start(tmp_path, "triton"), tiny.expected(tmp_path, prompts), TOLERANCES["triton"], prompts)


def test_every_family_is_checked():
    assert {model_type for model_type, _ in MODELS.values()} | {"gemma3"} == FAMILIES.keys()


@pytest.mark.parametrize("backend", ["torch", "cpu"])
@pytest.mark.parametrize(("max_model_len", "lengths"), [(64, [63, 20]), (65, [65]), (None, [140, 70])])
def test_longrope_in_each_regime(tmp_path, backend, max_model_len, lengths):
    """transformers chooses the factors by each prompt's length, so the prompts are all on one side."""
    tiny.save(tmp_path, "phi3", **PHI_4_MINI)
    prompts = [harness.random_tokens(length, length) for length in lengths]
    runner = tiny.start(tmp_path, backend, max_model_len=max_model_len)
    assert runner.capacity.windows == (None,)
    tiny.assert_matches(runner, tiny.expected(tmp_path, prompts), TOLERANCES[backend], prompts)


def test_yarn_lengthens_the_context(tmp_path):
    tiny.save(tmp_path, "qwen2", max_position_embeddings=64, rope_parameters=SCALED | {"rope_type": "yarn"})
    runner = tiny.start(tmp_path)
    assert runner.info.context == 256
    tiny.assert_matches(runner, tiny.expected(tmp_path), TOLERANCES["cpu"])


@pytest.mark.parametrize(
    ("text", "head", "rest"),
    [
        ("language_model.model.", "language_model.lm_head.", ""),
        ("model.language_model.", "lm_head.", "model."),
    ],
)
@pytest.mark.parametrize("tied", [True, False])
def test_gemma_inside_its_multimodal_checkpoint(tmp_path, text, head, rest, tied):
    vision = tiny.VISION | {"image_size": 16, "patch_size": 4}
    config = AutoConfig.for_model(
        "gemma3", text_config=tiny.TEXT | GEMMA, vision_config=vision, mm_tokens_per_image=4, tie_word_embeddings=tied
    )
    tiny.save_config(tmp_path, config, save_original_format=False)
    right = tiny.expected(tmp_path)
    names = {"model.language_model.": text, "lm_head.": head, "model.": rest}
    pattern = "^(" + "|".join(map(re.escape, names)) + ")"
    tiny.edit_tensors(tmp_path, lambda old: {re.sub(pattern, lambda m: names[m[0]], k): v for k, v in old.items()})
    tiny.assert_matches(tiny.start(tmp_path), right, TOLERANCES["cpu"])


@pytest.mark.parametrize("name", ["qwen 3 moe", "mixtral"])
def test_experts_stored_as_one_tensor(saved, tmp_path, name):
    folder, prompts, right = saved(name)
    tiny.save_config(tmp_path, AutoConfig.from_pretrained(folder, dtype=torch.float32), save_original_format=False)
    assert b"experts.gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()
    tiny.assert_matches(tiny.start(tmp_path), right, TOLERANCES["cpu"], prompts)


@pytest.mark.parametrize("name", ["gemma 3", "qwen 3 moe"])
def test_the_same_bits_alone_and_together(saved, name):
    folder, *_ = saved(name)
    submits = [Submit(i, p, 30, Sampling(temperature=1, seed=i, logprobs=2)) for i, p in enumerate(tiny.PROMPTS)]
    runner = tiny.start(folder, threads=1, max_num_batched_tokens=5)
    alone = [harness.generate(Engine(runner), submit)[0] for submit in submits]
    assert harness.generate(Engine(tiny.start(folder, threads=3)), *submits) == alone


@pytest.mark.parametrize("name", ["phi 3", "qwen 3 moe, dense layers", "smollm 3"])
def test_dummy_weights_and_the_count_of_parameters(saved, name):
    folder, *_ = saved(name)
    assert np.isfinite(harness.score(tiny.start(folder, load_format="dummy"), *tiny.PROMPTS)).all()
    matrices = sum(
        tensor.numel() for tensor in tiny.load_file(folder / "model.safetensors").values() if tensor.dim() > 1
    )
    assert read_architecture(folder).parameters == matrices


def test_a_config_that_leaves_most_to_defaults(tmp_path):
    """Gemma 3 4B's says no more than this about its text model."""
    sizes = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    text = sizes | {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    model = read_architecture(tmp_path)
    assert (round(model.parameters / 1e9, 2), model.context) == (3.88, 131072)
    assert [(layer.window, layer.rotary.frequencies[0]) for layer in model.layers[4:6]] == [(1024, 1), (None, 1 / 8)]


def test_no_modelling_code_is_imported(saved):
    program = (
        "import sys; from model_runner import families, load; [families.read_architecture(f) for f in sys.argv[1:]]; "
        "print([name for name in sys.modules if name.endswith('.modeling_utils')])"
    )
    folders = [saved(name)[0] for name in ("llama 3", "gemma 3", "mixtral")]
    assert subprocess.check_output([sys.executable, "-c", program, *folders], text=True).strip() == "[]"
