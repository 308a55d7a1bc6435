import contextlib
import json
import shlex
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest

from benchmarks import client, servers
from benchmarks.client import ServerFailure, measure
from benchmarks.report import ratio, render
from benchmarks.serve import choose_servers, main, parse_arguments
from benchmarks.workloads import build_workloads
from tests.benchmarks import mock_server

WORKLOADS = build_workloads(0)


@pytest.fixture
def mock():
    with mock_server.MockServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_prompts_are_seeded_and_share_no_prefix_across_workloads_or_rounds():
    assert build_workloads(0) == WORKLOADS
    loads = [*WORKLOADS.values(), *(load for name, load in build_workloads(1).items() if name != "single")]
    openings = [chat.turns[0][:14] for load in loads for chat in load.chats]
    assert len(set(openings)) == len(openings)


@pytest.mark.parametrize(
    ("name", "requests", "counted"),
    [("single", 6, 6 * 6), ("batch", 64, 64 * 125), ("prefill", 4, 4 * 50), ("agent", 24, 24 * 48), ("schema", 32, 32)],
)
def test_rates_count_what_the_server_reports(mock, name, requests, counted):
    figures = measure(mock.url, "model", WORKLOADS[name])
    assert len(mock.requests) == figures["requests"] == requests
    assert figures["rate"] * figures["seconds"] == pytest.approx(counted)
    assert figures["tokens a chunk"] == figures["output tokens"] / (2 * requests)


def test_a_chat_carries_its_history_behind_the_shared_system_prompt(mock):
    measure(mock.url, "model", WORKLOADS["agent"])
    assert len({request["messages"][0]["content"] for request in mock.requests}) == 1
    last = max((request["messages"] for request in mock.requests), key=len)
    assert [message["role"] for message in last] == ["system", "user", "assistant", "user", "assistant", "user"]
    assert last[2]["content"] == "Hello there"


def test_a_stream_without_usage_is_counted_by_the_tokenizer(mock, monkeypatch):
    words = SimpleNamespace(apply_chat_template=lambda *_, **__: [0] * 7, encode=lambda text, **_: text.split())
    monkeypatch.setattr(client, "load_tokenizer", lambda _: words)
    mock.behaviour = "counts nothing"
    figures = measure(mock.url, "model", WORKLOADS["single"])
    assert (figures["input tokens"], figures["output tokens"]) == (6 * 7, 6 * 3)


@pytest.mark.parametrize(
    ("behaviour", "name", "reason"),
    [
        ("refuses", "schema", "HTTP 400"),
        ("ignores", "schema", "did not follow the schema"),
        ("ignores", "agent", "despite ignore_eos"),
        ("errs", "single", "engine died"),
        ("hangs up", "single", "ended before"),
    ],
)
def test_work_not_done_gives_no_figure(mock, behaviour, name, reason):
    mock.behaviour = behaviour
    with pytest.raises(ServerFailure, match=reason):
        measure(mock.url, "model", WORKLOADS[name])


def test_ratios_pair_rounds_against_the_best_peer_that_never_failed():
    def rates(*values):
        return [{"rate": value} if value else "broke" for value in values]

    results = {
        "ours": {"single": rates(20, 60, 90), "batch": rates(80, 80, 80)},
        "a": {"single": rates(10, 40, 30), "batch": rates(5, 5, 5)},
        "b": {"single": rates(99, None, 99), "batch": rates(10, 10, 10)},
    }
    assert ratio(results, "ours", ["a", "b"], "single") == (2, "a")
    units = {"single": "output tokens", "batch": "output tokens"}
    text = " ".join(render(results, units, ["a", "b"]).split())
    assert "| ours | 2.00 (a) | 8.00 (b) | 4.00 |" in text
    assert "b failed: broke" in text
    assert "| ours | - | 8.00 (b) | - |" in " ".join(render(results, units, ["b"]).split())


def test_each_variant_of_tokenmill_gets_its_flags():
    assert [server.name for server in choose_servers(parse_arguments([]))] == ["tokenmill"]
    variants = choose_servers(parse_arguments(["--model", "m", "--tokenmill", "--tokenmill=--threads 1"]))
    assert [each.command[1:] for each in variants] == [
        ("serve", "m", "--port"),
        ("serve", "m", "--threads", "1", "--port"),
    ]


def test_a_whole_run_starts_reports_and_stops_its_peers(mock, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(servers, "IDLE_SECONDS", 0.03)
    script, worker, saved = tmp_path / "peer", tmp_path / "worker", tmp_path / "results.json"
    script.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, mock_server.__file__])} "$@"\n')
    script.chmod(0o755)
    arguments = ["--url", f"{mock.url}/v1", "--model", worker, "--json", saved, "--peer-script", script]
    arguments += ["--peers", "refuses", "crashes:single", "--workloads", "single", "schema", "--rounds", 2]

    assert main([*map(str, arguments), "--limit", "2"]) == 1

    results = json.loads(saved.read_text())["results"]
    assert [entry["requests"] for entry in results["refuses"]["single"]] == [2, 2]
    assert results["refuses"]["start"][0]["resident"] > 0
    text = " ".join(capsys.readouterr().out.split())
    assert "refuses failed: refused with HTTP 400" in text
    assert "crashes failed: never became ready: out of memory" in text
    assert "| crashes | not run |" in text
    assert text.endswith("(refuses) | - | - |")
    with contextlib.suppress(psutil.NoSuchProcess):
        orphan = psutil.Process(int(worker.read_text()))
        with contextlib.suppress(psutil.TimeoutExpired):
            orphan.wait(5)  # a kill is not instant, and nobody may be there to reap it
        assert orphan.status() == psutil.STATUS_ZOMBIE
