"""An odd checkpoint gives the right result, or one line that names the cause."""

import pytest
import torch

from model_runner.settings import StartupError
from tests.model_runner.conftest import TOLERANCES
from tests.models import tiny

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def without(pattern):
    return lambda folder: tiny.edit_tensors(folder, lambda old: {k: v for k, v in old.items() if pattern not in k})


def config(**changes):
    return lambda folder: tiny.edit_config(folder, **changes)


def weights_named(name):
    return lambda folder: (folder / "model.safetensors").rename(folder / name)


def cut_short(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])


def lose_a_shard(folder):
    weights_named("one.safetensors")(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "one.safetensors", "b": "two.st"}}')


def assert_refused(folder, message, **flags):
    with pytest.raises(StartupError, match=message) as refusal:
        tiny.start(folder, **flags)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    "edit",
    [
        lambda old: old | {HEAD: old[EMBEDDINGS]},
        lambda old: old | {HEAD: old[EMBEDDINGS].flip(0)},
        lambda old: {HEAD if name == EMBEDDINGS else name: tensor for name, tensor in old.items()},
        lambda old: old | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(12)},
    ],
    ids=["a copy as the head", "another head", "only the head", "stored frequencies"],
)
def test_a_tied_checkpoint_with_other_tensors(tmp_path, edit):
    tiny.save(tmp_path, "llama", tie_word_embeddings=True)
    tiny.edit_tensors(tmp_path, edit)
    tiny.assert_matches(tiny.start(tmp_path), tiny.expected(tmp_path), TOLERANCES["cpu"])


def test_code_for_a_class_that_transformers_has_is_not_needed(tmp_path):
    tiny.save(tmp_path, "phi3", head_dim=None)
    right = tiny.expected(tmp_path)
    tiny.edit_config(tmp_path, auto_map={"AutoConfig": "c.Phi3Config", "AutoModelForCausalLM": "m.Phi3ForCausalLM"})
    tiny.assert_matches(tiny.start(tmp_path), right, TOLERANCES["cpu"])


@pytest.mark.parametrize("model_type", ["llama", "granite"], ids=["tuned", "slow path"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (weights_named("model-q4.gguf"), "GGUF"),
        (weights_named("pytorch_model.bin"), "only pickled"),
        (cut_short, "model.safetensors is cut short"),
        (lose_a_shard, "two.st is missing"),
        (without("lm_head"), "no tensor lm_head.weight"),
        (without("layers.1.mlp.up"), "no tensor model.layers.1.mlp.up_proj.weight"),
        (config(attention_bias=True), "no tensor model.layers.0.self_attn.._proj.bias"),
        (config(intermediate_size=64), "config.json implies"),
        (config(quantization_config={"quant_method": "bitsandbytes"}), "quantis"),
        (config(model_type="new", auto_map={"AutoConfig": "own.Config"}), "remote code"),
        (config(auto_map={"AutoModelForCausalLM": "own.OwnForCausalLM"}), "remote code"),
        (config(model_type="new"), "does not know models of type 'new'"),
    ],
)
def test_refusals(tmp_path, model_type, damage, message):
    tiny.save(tmp_path, model_type)
    damage(tmp_path)
    assert_refused(tmp_path, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_bias": False}, "no use for the checkpoint's tensor model.layers.0.self_attn.k_proj.bias and 7"),
        ({"num_hidden_layers": 1}, "no use for the checkpoint's tensor model.layers.1"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "not causal"),
    ],
)
def test_what_a_tuned_family_would_ignore_is_refused(tmp_path, changes, message):
    tiny.save(tmp_path, "llama", attention_bias=True)
    tiny.edit_config(tmp_path, **changes)
    assert_refused(tmp_path, message)


@pytest.mark.parametrize(("model_type", "message"), [("bert", "not causal"), ("t5", "not causal language models")])
def test_other_kinds_of_model_are_refused(tmp_path, model_type, message):
    tiny.AutoConfig.for_model(model_type, **tiny.TEXT, initializer_range=0.2).save_pretrained(tmp_path)
    assert_refused(tmp_path, message, load_format="dummy")
