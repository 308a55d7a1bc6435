"""What cannot start says why in one line."""

import json
import os
import platform
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from model_runner import host
from model_runner.disk_cache import kept
from model_runner.families import read_architecture
from model_runner.load import load_runner
from model_runner.settings import RunnerSettings, StartupError
from scheduler.engine import Engine
from scheduler.messages import Sampling, Submit
from tests.model_runner import harness


def edit_config(**changes):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def first_shard(folder):
    return min(folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: first_shard(folder).unlink(), "model-00001.* is missing"),
        (lambda folder: first_shard(folder).write_bytes(first_shard(folder).read_bytes()[:-9]), "cut short"),
        (lambda folder: (folder / "model.safetensors.index.json").unlink(), "no model.safetensors"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json"),
        (edit_config(intermediate_size=64), "config.json implies"),
        (edit_config(num_hidden_layers=3), "no tensor model.layers.2"),
    ],
)
def test_a_model_that_cannot_load(tmp_path, damage, message):
    harness.save_tiny(tmp_path, shard_size="100KB")
    damage(tmp_path)
    with pytest.raises(StartupError, match=message) as refusal:
        load_runner(harness.settings("cpu", tmp_path))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_model_len": 1025}, "the model's limit is 1024"),
        ({"max_model_len": 512, "kv_cache_tokens": 256}, "holds only 256"),
        ({"kv_cache_tokens": 10**12}, "too little memory"),
        ({"max_num_batched_tokens": 10**10}, "too little memory: the buffers for --max-num-batched-tokens"),
    ],
)
def test_flags_that_cannot_hold(flags, message):
    with pytest.raises(StartupError, match=message):
        harness.random_runner(harness.architecture(), "cpu", **flags)


def test_the_context_shrinks_to_the_pool():
    info = harness.random_runner(harness.architecture(), "cpu", kv_cache_tokens=256).info
    assert (info.context, info.model_context, info.kv_tokens) == (256, 1024, 256)


def test_layers_with_a_window_leave_room_for_a_longer_context():
    """Of 20 pages, each of three windows holds at most 4, which leaves 8 for the layer that reads everything."""
    model, flags = harness.architecture(layers=[60, 60, 60, None]), {"max_num_batched_tokens": 128}
    cramped = harness.random_runner(model, "cpu", kv_cache_tokens=320, **flags)
    assert (cramped.capacity.pages, cramped.info.context, cramped.info.kv_tokens) == (20, 512, 512)
    engine, roomy = Engine(cramped), Engine(harness.random_runner(model, "cpu"))
    for length in (300, 500):  # the second takes a hit
        submits = [Submit(i, harness.random_tokens(length), 512 - length, Sampling(logprobs=1), i) for i in range(2)]
        assert harness.generate(engine, *submits) == harness.generate(roomy, *submits)


def test_a_draft_model_s_pool_shrinks_to_leave_room_for_the_model_s(tmp_path, monkeypatch):
    harness.save_tiny(tmp_path)
    monkeypatch.setattr(host, "pool_bytes", lambda asked: 1 << 20)
    flags = {"kv_cache_tokens": None, "speculation": "auto", "draft_folder": str(tmp_path)}
    runner = load_runner(harness.settings("cpu", tmp_path, **flags))
    draft = runner.speculation.draft_runner.capacity
    assert draft.pages == runner.capacity.pages // 5
    assert draft.context == draft.pages * 64 < runner.info.context


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1.5), (torch.float16, 2)])
def test_bfloat16_weights_need_a_quarter_less_memory(tmp_path, monkeypatch, dtype, size):
    harness.save_tiny(tmp_path, dtype=dtype)
    model, asked = read_architecture(str(tmp_path), None), []
    monkeypatch.setattr(host, "require_memory", lambda needed, what: asked.append(needed))
    load_runner(RunnerSettings(str(tmp_path), "cpu", speculation="off"))
    assert asked[0] - 2 * model.vocabulary * model.hidden == model.parameters * size


@pytest.mark.parametrize("wide_expert", [0, 1])
def test_experts_of_different_types_keep_their_values(tmp_path, wide_expert):
    harness.save_tiny(tmp_path, "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=44)
    tensors, scores = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}, []
    tensors |= {name: t.float() * 1.003 for name, t in tensors.items() if f"experts.{wide_expert}." in name}
    for stored in (tensors, {name: t.float() if "experts." in name else t for name, t in tensors.items()}):
        save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
        scores.append(harness.score(load_runner(harness.settings("cpu", tmp_path)), harness.random_tokens(40)).tolist())
    assert scores[0] == scores[1]


def test_a_container_s_limits_are_followed(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    for name, text in {
        "cpu.max": "150000 100000",
        "memory.max": "1000000",
        "memory.stat": "anon 900000\nfile 7",
    }.items():
        (tmp_path / name).write_text(text)
    assert (host.allowed_cores(), host.memory()) == (1, (1_000_000, 100_000))
    with pytest.raises(StartupError, match="too little memory: the weights"):
        harness.random_runner(harness.architecture(), "cpu")


@pytest.mark.parametrize("quota", [100_000, -1])
def test_limits_under_the_first_version_of_cgroups(tmp_path, monkeypatch, quota):
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    unlimited = host.allowed_cores()
    for name, text in {
        "cpu/cpu.cfs_quota_us": f"{quota}\n",
        "cpu/cpu.cfs_period_us": "100000\n",
        "memory/memory.limit_in_bytes": "1000000\n",
        "memory/memory.stat": "cache 7\nrss 5\ntotal_rss 900000\n",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (host.allowed_cores(), host.memory()) == (1 if quota > 0 else unlimited, (1_000_000, 100_000))


def test_the_tightest_limit_of_a_service_s_own_cgroup_and_those_above_it(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIPS", tmp_path / "memberships")
    (tmp_path / "system.slice/tokenmill.service").mkdir(parents=True)
    for name, text in {
        "memberships": "1:name=systemd:/\n0::/system.slice/tokenmill.service\n",
        "system.slice/cpu.max": "100000 100000",
        "system.slice/memory.max": "3000000",
        "system.slice/memory.stat": "anon 2500000",
        "system.slice/tokenmill.service/cpu.max": "max 100000",
        "system.slice/tokenmill.service/memory.max": "1000000",
        "system.slice/tokenmill.service/memory.stat": "anon 100000",
    }.items():
        (tmp_path / name).write_text(text)
    assert (host.allowed_cores(), host.memory()) == (1, (1_000_000, 500_000))


def test_a_second_start_skips_transformers_unless_the_config_has_changed(tmp_path):
    harness.save_tiny(tmp_path / "model")
    script = (
        "import sys; from model_runner.load import RunnerSettings, load_runner;"
        "info = load_runner(RunnerSettings(sys.argv[1], 'cpu', 'torch')).info;"
        "print('transformers' in sys.modules, info.context, info.fingerprint)"
    )

    def start():
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
        return subprocess.check_output([sys.executable, "-c", script, tmp_path / "model"], env=environment).split()

    first, second = start(), start()
    assert (first[:2], second) == ([b"True", b"1024"], [b"False", *first[1:]])
    config = tmp_path / "model" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 512}))
    assert start()[:2] == [b"True", b"512"]


@pytest.mark.parametrize("kept_bytes", [0, 10, 30])
def test_a_damaged_cache_entry_is_made_again(tmp_path, kept_bytes):
    assert kept(tmp_path, "causes", lambda: b"the first\nvalue") == b"the first\nvalue"
    [entry] = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:kept_bytes])
    assert [kept(tmp_path, "causes", make) for make in (lambda: b"second", lambda: b"third")] == [b"second"] * 2


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc")
def test_loading_reuses_its_memory_and_then_gives_it_back():
    script = """
import psutil
from model_runner import host

def kept_after_freeing():
    block = b"x" * 200_000_000
    del block
    return psutil.Process().memory_info().rss > 200_000_000

with host.reusing_memory():
    print(kept_after_freeing())
print(psutil.Process().memory_info().rss > 200_000_000, kept_after_freeing())
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"True", b"False", b"False"]
