"""The benchmark's comparison with transformers, on the CPU with a tiny model."""

import re

import pytest

from benchmarks.gpu import peer, shapes
from benchmarks.gpu.loads import Load


@pytest.fixture
def lines(tmp_path, capsys):
    def compare(*loads):
        peer.compare(shapes.write_model(tmp_path, shapes.TINY), "cpu", loads)
        pattern = r"^(\w+) +(\d+) x \(.*\) +[\d,]+ tokens/s *(cut short)?"
        return re.findall(pattern, capsys.readouterr().out, re.MULTILINE)

    return compare


def test_each_way_finishes_each_load_with_as_many_streams_as_fit(lines, monkeypatch):
    monkeypatch.setattr(peer, "GENERATE_TOKENS", 40)
    monkeypatch.setattr(peer, "MASKED_TOKENS", 24)
    monkeypatch.setattr(peer, "LOAD_SECONDS", 600)
    assert lines(Load(1, 8, 4), Load(9, 8, 4)) == [
        ("generate", "1", ""),
        ("generate", "5", ""),
        ("generate_batch", "1", ""),
        ("generate_batch", "3", ""),
    ]


def test_a_load_that_runs_out_of_time_still_gets_a_line(lines, monkeypatch):
    monkeypatch.setattr(peer, "LOAD_SECONDS", 0)
    assert lines(Load(1, 8, 3000)) == [("generate", "1", "cut short"), ("generate_batch", "1", "cut short")]
