"""What cannot start says why in one line."""

import json

import pytest

from model_runner import host
from model_runner.load import load_runner
from model_runner.settings import StartupError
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
    ],
)
def test_flags_that_cannot_hold(flags, message):
    with pytest.raises(StartupError, match=message):
        harness.random_runner(harness.architecture(), "cpu", **flags)


def test_the_context_shrinks_to_the_pool():
    info = harness.random_runner(harness.architecture(), "cpu", kv_cache_tokens=256).info
    assert (info.context, info.model_context, info.kv_tokens) == (256, 1024, 256)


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
