"""What is particular to the cpu back end: its instruction sets, and the limits of its integers."""

import ctypes
import mmap
import os
import re
import subprocess
import sys
from dataclasses import replace

import llvmlite.binding as llvm
import numba
import numpy as np
import pytest
import torch
from msgspec import structs

from model_runner.architecture import Mixture
from model_runner.batch import Batch
from model_runner.checkpoint import RandomCheckpoint
from model_runner.cpu import backend, generated
from model_runner.cpu.claiming import Claimer
from model_runner.cpu.division import item_columns, row_blocks
from model_runner.cpu.instructions import INSTRUCTION_SETS, Heights, host_instruction_sets
from model_runner.cpu.layout import Format
from model_runner.cpu.memory import zeros
from model_runner.cpu.pool import Pool
from model_runner.cpu.sampler import CpuSampler
from model_runner.cpu.store import _round_value
from model_runner.cpu.workers import shared_workers
from model_runner.draws import SlotSampling
from scheduler.engine import Engine
from scheduler.messages import Sampling, Submit
from scheduler.plan import Admission, Chunk
from tests.model_runner import harness

MODEL = harness.architecture(hidden=320, head_size=80, attention_scale=0.2)
PROMPTS = [harness.random_tokens(length) for length in (300, 2, 3, 4, 5, 6)]
# Any processor can run AVX-512's strips and tiles, which also decide how heads are padded, in plain vector code.
WIDE = replace(INSTRUCTION_SETS[-1], name="wide", lanes=16, rows=Heights(6, 6, 6), columns=64, winograd_rows=5)
FORMATS = [
    Format(16),
    Format(16, crossed=True),
    Format(12),
    Format(8, 64),
    Format(8, 64, True),
    Format(4, 32, True),
    Format(4, 64, True),
]


@pytest.mark.parametrize("instructions", [*host_instruction_sets(), WIDE], ids=lambda i: i.name)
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
        ("avx512-zen", "x86_64-linux-gnu", "znver5", "vpdpwssd"),
        ("avx512-zen", "x86_64-linux-gnu", "znver4", "vpdpwssd"),
        ("avx512-vnni", "x86_64-linux-gnu", "sapphirerapids", "vpdpwssd"),
        ("avx512", "x86_64-linux-gnu", "skylake-avx512", "vpmaddwd"),
        ("avx-vnni", "x86_64-linux-gnu", "alderlake", "vpdpwssd"),
        ("avx2", "x86_64-linux-gnu", "znver3", "vpmaddwd"),
    ],
)
@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_tiles_for_other_processors_keep_their_sums_in_registers(form, name, triple, processor, instruction):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    try:
        machine = llvm.Target.from_triple(triple).create_target_machine(cpu=processor, opt=3)
    except RuntimeError:
        pytest.skip("this build of LLVM has no x86 target")
    [instructions] = [candidate for candidate in INSTRUCTION_SETS if candidate.name == name]
    if form.crossed and not instructions.winograd_rows:
        pytest.skip("these processors have no such tile")
    machine.set_asm_verbosity(True)
    assembly = machine.emit_assembly(generated.format_module(instructions, form, machine))
    assert set(re.findall("vpdpwssd|vpmaddwd", assembly)) == {instruction}
    assert not re.search(r"(32|64)-byte Spill", assembly)


@pytest.mark.parametrize("zeroed", ["nothing", "q_proj"])
def test_the_worst_inputs_overflow_no_sum(monkeypatch, zeroed):
    """Equal values make every dot product as large as the lengths allow. With no queries, attention is even too."""
    monkeypatch.setattr(RandomCheckpoint, "read", lambda self, name, *shape: worst(name, shape))

    def worst(name, shape):
        if "lm_head" in name:
            return torch.linspace(0, 0.01, shape[0])[:, None].expand(shape)
        return torch.ones(shape) * (zeroed not in name)

    ours, reference = (harness.score(harness.random_runner(MODEL, b), PROMPTS[0]) for b in ("cpu", "torch"))
    np.testing.assert_allclose(ours, reference, atol=1e-3)


@pytest.mark.parametrize("instructions", [host_instruction_sets()[0], WIDE], ids=lambda i: i.name)
def test_what_a_broken_value_leaves_in_a_page_changes_no_later_answer(instructions, monkeypatch):
    monkeypatch.setattr(backend, "host_instruction_sets", lambda: [instructions])
    clean, used = (harness.random_runner(MODEL, "cpu") for _ in range(2))
    head, codes = np.full(32, 0.1, np.float32), np.zeros(32, np.int16)
    head[[0, 1, 16, 17]] = 0.39, -0.39, np.nan, np.nan  # each hides the peak of its lane
    numba.njit(lambda head, codes: _round_value(head, codes))(head, codes)
    used._backend._pool._values.view(np.int16).reshape(-1, 32)[:] = codes
    prompt = harness.random_tokens(89)
    assert harness.score(used, prompt).tolist() == harness.score(clean, prompt).tolist()


def test_a_mixture_that_chooses_one_expert():
    model = harness.architecture(mixture=Mixture(experts=4, chosen=1, intermediate=44, renormalize=False, layers=(0,)))
    prompt = harness.random_tokens(40)
    ours, reference = (harness.score(harness.random_runner(model, b), prompt) for b in ("cpu", "torch"))
    np.testing.assert_allclose(ours, reference, atol=5e-3)


def test_rejected_drafts_leave_no_penalty_behind():
    """A draft's rows run on several threads, and each replaces a token that the later ones are counting."""
    length, drafts, slots = 100_000, range(2, 10), range(8)
    tokens, logits = np.zeros((8, length + 16), np.int32), np.zeros((8, 16), np.float32)
    logits[:, 1], logits[:, drafts] = 3, 2
    sampler, settings = CpuSampler(logits, 16, tokens, threads=8), SlotSampling(8, 16)

    def sample(prompt_length, penalty, chunks):
        for chunk in chunks:
            tokens[chunk.slot, length : length + 8] = drafts
            settings.admit(Admission(chunk.slot, prompt_length, 0, Sampling(presence_penalty=penalty)))
        return sampler.sample(settings.draws(Batch.of(chunks), {})).tokens.tolist()

    for _ in range(50):
        sample(length, 0.5, [Chunk(0, length - 1, 8, 8)])
        # The same tokens in a prompt earn no reward, unless a count of them was left over.
        assert sample(length + 8, -2, [Chunk(slot, length + 7, 1, 1) for slot in slots]) == [1] * 8


@pytest.mark.parametrize("writable", [True, False])
def test_kernels_are_kept_in_the_cache_folder_or_nowhere(tmp_path, writable):
    home = tmp_path / "home"
    home.mkdir() if writable else home.write_text("not even root can make a folder in a file")
    script = (
        "from model_runner.cpu import workers;"
        "workers.Workers(1).run(workers.Program()); print(workers._lead.stats.cache_path)"
    )
    environment = os.environ | {"XDG_CACHE_HOME": str(home)}
    folder = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip()
    assert folder.startswith(str(home)) if writable else folder == "None"


@pytest.mark.parametrize("threads", [2, 16, 64])
@pytest.mark.parametrize("rows", [32, 100, 512])
@pytest.mark.parametrize("strip", [16, 64])
def test_products_keep_many_threads_busy(threads, rows, strip):
    """The widths of SmolLM2-360M's and Llama-3.1-8B's matrices."""
    for width in (960, 1600, 5120, 4096, 6144, 28672):
        across = width // item_columns(width, strip, threads)
        items = across * row_blocks(rows, across, threads, {16: 96, 64: 256}[strip])
        assert items / (-(-items // threads) * threads) > 0.7


@pytest.mark.parametrize("flags", [{}, {"kv_cache_dtype": "int4"}, {"threads": 5}, {"speculation": "self"}], ids=str)
@pytest.mark.parametrize("kv_heads", [2, 3, 6])
def test_streams_that_read_a_prefix_together_get_the_bits_that_they_get_alone(flags, kv_heads):
    model, prefix = harness.architecture(kv_heads=kv_heads), harness.random_tokens(800)
    prompts = [[*prefix[:length], i] for i, length in enumerate([800, 800, 760, 250, 800, 510, *[600] * 18])]
    prompts.insert(2, harness.random_tokens(300, seed=1))
    submits = [Submit(i, prompt, 12, Sampling(logprobs=1)) for i, prompt in enumerate(prompts)]
    runner = harness.random_runner(model, "cpu", max_num_seqs=32, kv_cache_tokens=8192, **flags)
    alone = [harness.generate(Engine(runner), submit)[0] for submit in submits]

    work, widest = runner._backend._work, []
    divide = work.divide

    def counting(*arguments):
        divide(*arguments)
        widest.extend(len(set(work.step.slots[task[0] : task[1]])) for task in work.step.tasks[: work.tasks.units[0]])

    work.divide = counting
    assert harness.generate(Engine(runner, structs.replace(runner.speculation, adaptive=False)), *submits) == alone
    assert max(widest) >= 4


def test_a_page_that_one_copy_replaces_reaches_another_as_it_was():
    pool = Pool(MODEL, host_instruction_sets()[0], 16, pages=4)
    for array in pool.by_page:
        array[:] = np.arange(4)[:, None]
    pool.copy([(0, 1), (1, 2), (2, 0), (3, 3)])
    assert all((array == np.array([2, 0, 1, 3])[:, None]).all() for array in pool.by_page)


def test_claiming_memory_changes_nothing_and_stays_near_what_is_used():
    rows, row_bytes = 400, 300_000
    arrays = [zeros(rows, row_bytes, dtype=np.uint8) for _ in range(3)]
    arrays[0][2], claimer = 7, Claimer(arrays, shared_workers(2))
    for row in (0, 3, 100, 5):
        claimer.claim_through(row)
    for array in arrays:
        resident = np.zeros(-(-array.size // mmap.PAGESIZE), np.uint8)
        assert ctypes.CDLL(None).mincore(array.ctypes, ctypes.c_size_t(array.size), resident.ctypes) == 0
        assert 100 < (resident & 1).mean() * rows < 120
    claimer.claim_through(rows - 1)
    assert [array.sum() for array in arrays] == [7 * row_bytes, 0, 0]


def test_the_same_bits_however_products_are_cut():
    one, many = (harness.score(harness.random_runner(MODEL, "cpu", threads=n), *PROMPTS) for n in (1, 16))
    assert one.tolist() == many.tolist()
