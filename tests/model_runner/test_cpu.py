"""What is particular to the cpu back end: its instruction sets, and the limits of its integers."""

import re

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch

from model_runner.checkpoint import RandomCheckpoint
from model_runner.cpu import backend, tile
from tests.model_runner import harness

MODEL = harness.architecture(hidden=320, head_size=80, attention_scale=0.2)
PROMPTS = [harness.random_tokens(length) for length in (300, 2, 3, 4, 5, 6)]


@pytest.mark.parametrize("instructions", tile.host_instruction_sets(), ids=lambda i: i.name)
@pytest.mark.parametrize(
    "flags", [{}, {"quantization": "int8", "kv_cache_dtype": "int4"}, {"quantization": "int4"}], ids=str
)
def test_every_instruction_set_gives_the_same_bits(instructions, flags, monkeypatch):
    expected = harness.score(harness.random_runner(MODEL, "cpu", **flags), *PROMPTS)
    monkeypatch.setattr(backend, "host_instruction_sets", lambda: [instructions])
    runner = harness.random_runner(MODEL, "cpu", **flags)
    assert instructions.name in runner.info.device
    assert np.concatenate([harness.score(runner, prompt) for prompt in PROMPTS]).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("name", "triple", "processor", "instruction"),
    [
        ("avx512-vnni", "x86_64-linux-gnu", "znver5", "vpdpwssd"),
        ("avx512-vnni", "x86_64-linux-gnu", "sapphirerapids", "vpdpwssd"),
        ("avx512", "x86_64-linux-gnu", "skylake-avx512", "vpmaddwd"),
        ("avx-vnni", "x86_64-linux-gnu", "alderlake", "vpdpwssd"),
        ("avx2", "x86_64-linux-gnu", "znver3", "vpmaddwd"),
    ],
)
@pytest.mark.parametrize("form", [tile.Format(16), tile.Format(4, group=32)], ids=str)
def test_tiles_for_other_processors_keep_their_sums_in_registers(form, name, triple, processor, instruction):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    try:
        machine = llvm.Target.from_triple(triple).create_target_machine(cpu=processor, opt=3)
    except RuntimeError:
        pytest.skip("this build of LLVM has no x86 target")
    [instructions] = [candidate for candidate in tile.INSTRUCTION_SETS if candidate.name == name]
    machine.set_asm_verbosity(True)
    assembly = machine.emit_assembly(tile.tile_module(instructions, form, machine))
    assert instruction in assembly
    assert not re.search(r"(32|64)-byte Spill", assembly)


def test_the_worst_inputs_overflow_no_sum(monkeypatch):
    """Equal values throughout make every dot product as large as the vectors' lengths allow."""
    monkeypatch.setattr(RandomCheckpoint, "read", lambda self, name, *shape: worst(name, shape))

    def worst(name, shape):
        return torch.linspace(0, 0.01, shape[0])[:, None].expand(shape) if "lm_head" in name else torch.ones(shape)

    ours, reference = (harness.score(harness.random_runner(MODEL, b), PROMPTS[0]) for b in ("cpu", "torch"))
    np.testing.assert_allclose(ours, reference, atol=1e-3)
