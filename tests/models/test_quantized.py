"""A checkpoint packed by a format's library has that library's weights, and serves as the dequantised model does."""

import shutil
from functools import cache
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from model_runner import host
from model_runner.checkpoint import SafetensorsCheckpoint
from model_runner.families import read_architecture
from model_runner.quantized.checkpoint import QuantizedCheckpoint
from model_runner.quantized.scheme import read_scheme
from tests.model_runner.conftest import TOLERANCES
from tests.models import packers, tiny
from tests.models.test_checkpoints import assert_refused

SIZES = {"vocab_size": 384, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
MODELS = {
    "qwen2": {},
    "phi3": {"head_dim": None},
    "llama": {"hidden_size": 72, "intermediate_size": 200, "head_dim": 24, "tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
}
PROMPTS = [prompt[:20] for prompt in tiny.PROMPTS]
PROJECTIONS = ("_proj", ".w1", ".w2", ".w3")


class Case(NamedTuple):
    config: dict
    packer: object
    model: str = "qwen2"
    widened: str = ""  # the reason that the cpu back end gives
    others: tuple = ()  # (a name's ending, the packer for it or None)


def gptq(bits, group, v2=False, act_order=False, **options):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": act_order, "sym": False}
    config |= {"checkpoint_format": "gptq_v2"} if v2 else {}
    return config | options, packers.gptq(bits, group, v2, act_order)


def compressed(layout, bits, strategy, **options):
    weights = {"num_bits": bits, "type": "float" if "float" in layout else "int", "strategy": strategy} | options
    group = {"targets": ["Linear"], "weights": weights, "input_activations": {"num_bits": 8, "dynamic": True}}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}
    return config | {"sparsity_config": {}, "transform_config": {}}, packers.compressed(layout, **weights)


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM", "zero_point": True}, packers.awq(128)
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}, packers.fp8((128, 128))
W4A16 = compressed("pack-quantized", 4, "group", group_size=128)
MIXED = "joined layers of different formats"
CASES = {
    "awq": Case(*AWQ),
    "awq, fused": Case(*AWQ, "phi3"),
    "awq, experts": Case(*AWQ, "mixtral"),
    "awq, one expert left alone": Case(*AWQ, "qwen3_moe", MIXED, (("1.up_proj", None),)),
    "awq, k left alone": Case(*AWQ, widened=MIXED, others=(("k_proj", None), ("down_proj", None))),
    "gptq": Case(*gptq(4, 128)),
    "gptq, 8 bits": Case(*gptq(8, 64)),
    "gptq, whole rows": Case(*gptq(4, -1), "llama"),
    "gptq, a short last group": Case(*gptq(4, 32), "llama"),
    "gptq v2, head": Case(*gptq(4, 32, v2=True), others=(("lm_head", packers.gptq(4, 32, v2=True)),)),
    "gptq v2, 8 bits": Case(*gptq(8, 128, v2=True), "phi3"),
    "gptq, act-order": Case(*gptq(4, 32, act_order=True), widened="act-order groups"),
    "gptq, small groups": Case(*gptq(4, 16), widened="int4 in groups of 16"),
    "gptq, dynamic": Case(
        *gptq(4, 128, dynamic={r"+:.*\.(up|o)_proj": {"bits": 8, "group_size": 64}, r"-:.*down_proj": {}}),
        widened=MIXED,
        others=((("up_proj", "o_proj"), packers.gptq(8, 64)), ("down_proj", None)),
    ),
    "w4a16": Case(*W4A16),
    "w4a16, router and table": Case(*W4A16, "qwen3_moe", "routers", ((("mlp.gate", "embed_tokens"), W4A16[1]),)),
    "w4a16, asymmetric": Case(*compressed("pack-quantized", 4, "group", group_size=32, symmetric=False)),
    "w8a16, asymmetric": Case(*compressed("pack-quantized", 8, "channel", symmetric=False), "llama"),
    "w4a8": Case(*compressed("int-quantized", 4, "group", group_size=128)),
    "w8a8": Case(*compressed("int-quantized", 8, "channel")),
    "w8a8, tensor, asymmetric": Case(*compressed("int-quantized", 8, "tensor", symmetric=False)),
    "w8a8, blocks": Case(*compressed("int-quantized", 8, "block", block_structure=[64, 64]), "llama"),
    "float, channel": Case(*compressed("float-quantized", 8, "channel"), widened="fp8"),
    "float, blocks": Case(*compressed("float-quantized", 8, "block", block_structure=[128, 128]), "llama", "fp8"),
    "fp8, blocks": Case(*BLOCKS, "qwen3_moe", "fp8"),
    "fp8, tensor": Case({"quant_method": "fp8"}, packers.fp8(None), "phi3", "fp8"),
    "fp8, static": Case(
        {"quant_method": "fp8", "activation_scheme": "static"},
        packers.fp8_like("tensor", input_scale=0.1, output_scale=0.2),
        widened="fp8",
    ),
    "fbgemm_fp8": Case(
        {"quant_method": "fbgemm_fp8"}, packers.fp8_like("channel", input_scale_ub=1200.0), widened="fp8"
    ),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """For a case, the quantised folder and the dequantised one."""

    @cache
    def original(model):
        folder = tmp_path_factory.mktemp(model)
        tiny.save(folder, model, **SIZES | MODELS[model])
        return folder

    @cache
    def make(name):
        case = CASES[name]
        folders = [shutil.copytree(original(case.model), tmp_path_factory.mktemp("case") / "model") for _ in range(2)]
        stored, plain = {}, {}
        torch.manual_seed(0)
        for key, tensor in load_file(folders[0] / "model.safetensors").items():
            layer = key.removesuffix(".weight")
            choices = (*case.others, (PROJECTIONS, case.packer))
            packer = next((packer for ending, packer in choices if layer.endswith(ending)), None)
            parts, plain[key] = packer(tensor.float()) if packer else ({}, tensor)
            stored |= {f"{layer}.{part}": value for part, value in parts.items()} or {key: tensor}
        for folder, tensors in zip(folders, (stored, plain), strict=True):
            dense = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
            save_file(dense, folder / "model.safetensors", {"format": "pt"})
        tiny.edit_config(folders[0], quantization_config=case.config)
        return folders

    return make


@pytest.fixture
def copy(made, tmp_path):
    return lambda name: shutil.copytree(made(name)[0], tmp_path / "copy")


def assert_same_weights(folder, plain):
    model, device = read_architecture(str(folder)), torch.device("cpu")
    checkpoint = QuantizedCheckpoint(str(folder), device, model, read_scheme(str(folder)), ("int4", "int8", "fp8"))
    right = SafetensorsCheckpoint(str(plain), device, model.layout)
    for name in right.unread():
        shape = right.describe(name)[0]
        if len(shape) == 2:
            ours = checkpoint.matrix(name.removesuffix(".weight"), *shape).widened()
            assert torch.equal(ours, right.read(name, *shape)), name


def assert_serves(folder, plain, widened=""):
    lines, prompts = [], tiny.without_close_routes(plain, PROMPTS)
    runner = tiny.start(folder, progress=lines.append, speculation="off")
    tiny.assert_matches(runner, tiny.expected(plain, prompts), TOLERANCES["cpu"], prompts)
    assert [widened in line for line in lines if "Widening" in line] == [True] * bool(widened)


@pytest.mark.parametrize("name", CASES)
def test_weights_and_logprobs(made, name):
    assert_same_weights(*made(name))
    assert_serves(*made(name), CASES[name].widened)


@pytest.mark.skipif("triton" not in TOLERANCES, reason="needs Triton")
@pytest.mark.parametrize("name", ["awq", "float, blocks"])
def test_triton_keeps_them_narrow(made, name):
    (folder, plain), lines, prompts = made(name), [], [PROMPTS[0][:12]]
    runner = tiny.start(folder, "triton", lines.append)
    tiny.assert_matches(runner, tiny.expected(plain, prompts), TOLERANCES["triton"], prompts)
    lacking = name == "float, blocks" and "fp8" not in runner._backend.formats
    assert any("Widening" in line for line in lines) == lacking


def test_act_order_as_older_compressed_tensors_stored_it(made, copy):
    """The library no longer writes weight_g_idx, so GPTQModel's words are put under its names."""

    def rename(old):
        for layer in [key.removesuffix(".qweight") for key in old if key.endswith(".qweight")]:
            values, zeros, scales, order = (old.pop(f"{layer}.{p}") for p in ("qweight", "qzeros", "scales", "g_idx"))
            new = {"packed": values.T, "zero_point": (zeros + 0x11111111).T, "scale": scales.T, "g_idx": order}
            old |= {f"{layer}.weight_{part}": tensor.contiguous() for part, tensor in new.items()}
        return old

    folder = copy("gptq, act-order")
    tiny.edit_tensors(folder, rename)
    tiny.edit_config(folder, quantization_config=compressed("pack-quantized", 4, "group", group_size=32)[0])
    assert_same_weights(folder, made("gptq, act-order")[1])


def test_tensors_with_no_effect_are_passed_over(made, copy):
    folder, at = copy("gptq"), "model.layers.0.self_attn"
    extra = {f"{at}.{name}": torch.ones(1) for name in ("k_scale", "v_scale", "kv_scale", "q_proj.input_zero_point")}
    tiny.edit_tensors(folder, lambda old: old | extra | {f"{at}.o_proj.bias": torch.zeros(128)})
    assert_serves(folder, made("gptq")[1])
    tiny.edit_tensors(folder, lambda old: old | {f"{at}.o_proj.bias": torch.ones(128)})
    assert_refused(folder, "no use for the checkpoint's tensor model.layers.0.self_attn.o_proj.bias$")


@pytest.mark.parametrize(
    ("name", "size"), [("awq", 5 / 8), ("w4a8", 5 / 8), ("w8a8", 8.5 / 8), ("gptq, act-order", 2), ("fbgemm_fp8", 2)]
)
def test_memory_and_drafts_follow_what_is_kept(made, monkeypatch, name, size):
    asked = []
    monkeypatch.setattr(host, "require_memory", lambda count, _: asked.append(count))
    runner = tiny.start(made(name)[0], speculation="auto")
    tables, layers = 2 * 384 * 128, 128 * (2 * 256 + 2 * 128 + 3 * 256)
    drafts = size == 2
    assert (runner.speculation.self_runner is not None) == drafts
    head = tables  # one of the two, at two bytes a weight, is also held unpacked while loading
    assert asked[0] == 2 * tables + head + size * layers + drafts * (tables + layers) * 4.5 / 8


def test_a_quantised_draft_model(made):
    folder, plain = made("awq")
    assert tiny.start(plain, speculation="auto", draft_folder=str(folder)).speculation.draft_runner


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ({"quant_method": "mxfp4"}, "quant_method 'mxfp4'"),
        ({"load_in_8bit": True}, "quant_method 'unnamed'"),
        (AWQ[0] | {"version": "gemv"}, "version 'gemv'"),
        (AWQ[0] | {"backend": "llm-awq"}, "backend 'llm-awq'"),
        (AWQ[0] | {"zero_point": False}, "zero_point False"),
        (AWQ[0] | {"group_size": 32}, "fit none of the group or block sizes"),
        (AWQ[0] | {"group_size": "large"}, "cannot read the quantization_config"),
        (gptq(3, 128)[0], "bits 3"),
        (gptq(4, 128)[0], "config.json implies"),
        (gptq(4, 128, dynamic={".*": {"bits": 2}})[0], "bits 2"),
        (gptq(4, 128, checkpoint_format="marlin")[0], "checkpoint_format 'marlin'"),
        (gptq(4, 128, is_marlin_format=True)[0], "is_marlin_format"),
        (gptq(4, 128, rotation="hadamard")[0], "rotation 'hadamard'"),
        (gptq(4, 128, pack_dtype="int16")[0], "pack_dtype 'int16'"),
        (BLOCKS[0] | {"fmt": "e5m2"}, "fmt 'e5m2'"),
        (compressed("nvfp4-pack-quantized", 4, "tensor_group")[0], "format 'nvfp4-pack-quantized'"),
        (compressed("marlin-24", 4, "channel")[0], "format 'marlin-24'"),
        (compressed("float-quantized", 4, "channel")[0], "float weights of num_bits 4"),
        (compressed("pack-quantized", 2, "channel")[0], "int weights of num_bits 2"),
        (W4A16[0] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format 'sparse-24-bitmask'"),
        (W4A16[0] | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_what_we_lack_is_refused_by_name(copy, config, message):
    folder = copy("awq")
    tiny.edit_config(folder, quantization_config=config)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("flag", "value"), [("quantization", "int8"), ("speculation", "self"), ("load_format", "dummy")]
)
def test_flags_for_16_bit_checkpoints_are_refused(made, flag, value):
    assert_refused(made("awq")[0], f"--{flag.replace('_', '-')}.* already quantised", **{flag: value})


def test_the_slow_path_is_refused(copy):
    folder = copy("awq")
    tiny.edit_config(folder, model_type="granite")
    assert_refused(folder, "slow path cannot serve a quantised checkpoint, and models of type 'granite'")
