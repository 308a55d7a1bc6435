"""The command line, and how the two processes start and end."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import openai
import psutil
import pytest

from model_runner.settings import RunnerSettings
from server.cli import parse_arguments
from server.settings import Settings
from tests.conftest import PATIENCE_SECONDS, ROOT, running_server, wait_for
from tests.server.calls import COMPLETIONS, HI
from tests.server.conftest import PARROT

ENDLESS = {"prompt": [5], "max_tokens": 999_000}


def engine_of(server):
    children = psutil.Process(server.process.pid).children()  # grammar checkers too
    [engine] = [child for child in children if any(".engine" in word for word in child.cmdline())]
    return engine


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def failure(*flags, **options):
    with running_server(*flags, wait=False, **options) as server:
        assert server.process.wait(PATIENCE_SECONDS) == 1
        assert server.log.count("\n") == 1, server.log
        return server.log


@pytest.fixture
def own_parrot(sentencepiece_folder):
    flags = "--max-model-len", 1_000_000, "--drain-seconds", 0.2
    with running_server(*flags, model=sentencepiece_folder, module=PARROT) as server:
        yield server


def test_flags_and_variables(monkeypatch):
    monkeypatch.setenv("TOKENMILL_MAX_MODEL_LEN", "100")
    monkeypatch.setenv("TOKENMILL_THREADS", "3")
    settings = parse_arguments(["serve", "a/b", "--threads", "5", "--load-format=dummy"])
    assert (settings.model, settings.host, settings.port) == ("a/b", "127.0.0.1", 8000)
    assert settings.for_runner("f", None) == RunnerSettings("f", max_model_len=100, threads=5, load_format="dummy")
    assert set(RunnerSettings.__struct_fields__) - set(Settings.model_fields) == {"folder", "draft_folder"}


def test_the_address_that_kubernetes_puts_in_the_port_variable_is_ignored(monkeypatch):
    monkeypatch.setenv("TOKENMILL_PORT", "tcp://10.0.0.1:80")
    assert parse_arguments(["serve", "a/b"]).port == 8000


def test_every_flag_is_in_the_manual():
    manual = (ROOT / "docs/configuration.md").read_text()
    assert [name for name in Settings.model_fields if f"`--{name.replace('_', '-')}" not in manual] == ["model"]


def test_a_bad_flag_a_taken_port_or_a_wrong_folder_gives_one_line(tmp_path):
    assert "--threads 0" in failure("--threads", 0)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in failure("--port", taken.getsockname()[1])
    assert "has no config.json" in failure(model=tmp_path)
    assert f"{tmp_path} has no config.json" in failure("--draft-model", tmp_path)


def test_a_draft_model_with_another_tokenizer_is_refused(sentencepiece_folder):
    assert "tokenizer of --draft-model differs" in failure("--draft-model", sentencepiece_folder, module=PARROT)


def test_alive_but_not_ready_while_loading(sentencepiece_folder, tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    env = os.environ | {"PARROT_WAITS_FOR_REMOVAL_OF": str(gate)}
    with running_server(model=sentencepiece_folder, module=PARROT, env=env, wait=False) as server:
        port = wait_for(psutil.Process(server.process.pid).net_connections)[0].laddr.port
        with httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE_SECONDS, trust_env=False) as http:
            assert [http.get(path).status_code for path in ("/health", "/ready", "/metrics")] == [200, 503, 200]
            assert http.post(COMPLETIONS, json={"prompt": "a"}).json()["error"]["code"] == "model_loading"
            gate.unlink()
            server.wait_until_ready()
            assert http.get("/ready").status_code == 200

        engine = engine_of(server)
        if sys.platform == "linux":
            engine.suspend()
        server.process.kill()
        wait_for(lambda: has_ended(engine))


def test_open_requests_get_an_error_when_the_engine_dies(own_parrot):
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(own_parrot.http.post, COMPLETIONS, json=ENDLESS)
        stream = own_parrot.client.chat.completions.create(
            model=own_parrot.model, messages=HI, stream=True, logit_bias={5: 1}
        )
        wait_for(lambda: own_parrot.metrics()["tokenmill_requests_running"] == 2)
        engine_of(own_parrot).kill()
        with pytest.raises(openai.APIError, match="engine process was killed"):
            list(stream)
        assert (whole.result().status_code, whole.result().json()["error"]["code"]) == (503, "engine_failed")
    assert own_parrot.process.wait(PATIENCE_SECONDS) == 1
    assert "engine process was killed" in own_parrot.log.splitlines()[-1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_or_the_end_of_the_drain_time_ends_both_processes_cleanly(own_parrot, number):
    wait_for(lambda: re.search(r"KV cache .*\n", own_parrot.log))  # the announcement's last line
    engine, log = engine_of(own_parrot), own_parrot.log
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(own_parrot.http.post, COMPLETIONS, json=ENDLESS)
        wait_for(lambda: own_parrot.metrics()["tokenmill_requests_running"])
        engine.send_signal(number)  # as a terminal or systemd does
        own_parrot.process.send_signal(number)
        assert whole.result().json()["error"]["code"] == "shutting_down"
    assert own_parrot.process.wait(PATIENCE_SECONDS) == 0
    assert has_ended(engine)
    [line] = own_parrot.log.removeprefix(log).splitlines()
    assert "status=503 error=shutting_down" in line


def test_sigterm_refuses_new_requests_and_finishes_accepted_ones(sentencepiece_folder):
    body = {"prompt": [5], "max_tokens": 50}
    with running_server(model=sentencepiece_folder, module=PARROT) as server:
        engine = engine_of(server)
        engine.suspend()
        with (
            server.open_request(COMPLETIONS, **body, stream=True) as streamed,
            server.open_request("/tokenize") as slow,
        ):
            stream = streamed.getresponse()
            slow.getresponse().read()
            slow.request(
                "POST", COMPLETIONS, headers={"content-length": len(json.dumps(body)), "expect": "100-continue"}
            )
            assert slow.sock.recv(100).startswith(b"HTTP/1.1 100")  # accepted, with its body still to come
            server.process.terminate()
            wait_for(lambda: server.http.get("/ready").status_code == 503)
            server.process.terminate()  # a second one does not cut the drain short
            late = server.http.post(COMPLETIONS, json=body)
            assert (late.status_code, late.headers["retry-after"]) == (503, "1")
            assert server.http.get("/health").status_code == 200
            engine.resume()
            assert stream.read().endswith(b"data: [DONE]\n\n")
            slow.send(json.dumps(body).encode())
            assert json.load(slow.getresponse())["usage"]["completion_tokens"] == 50
        assert server.process.wait(PATIENCE_SECONDS) == 0
        assert has_ended(engine)


def test_a_frozen_engine_ends_the_server_but_an_idle_or_busy_one_does_not(sentencepiece_folder):
    flags = "--max-model-len", 1_000_000, "--stall-seconds", 2
    with running_server(*flags, model=sentencepiece_folder, module=PARROT) as server:
        time.sleep(2.5)
        with server.open_request(COMPLETIONS, **ENDLESS) as whole:
            time.sleep(2.5)
            assert server.http.get("/health").status_code == 200
            (engine := engine_of(server)).suspend()
            assert json.load(whole.getresponse())["error"]["code"] == "engine_failed"
        with suppress(httpx2.TransportError):  # the port closes a moment later
            assert server.http.get("/health").status_code == 503
        assert server.process.wait(PATIENCE_SECONDS) == 1
        assert "no progress for 2 s" in server.log.splitlines()[-1]
        assert has_ended(engine)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_each_process_loads_only_its_own_libraries(server):
    http, engine = (
        " ".join(region.path for region in process.memory_maps())
        for process in (psutil.Process(server.process.pid), engine_of(server))
    )
    assert ("libtorch" in http, "pydantic_core" in http) == (False, True)
    assert "libtorch" in engine
    imports = "import sys, server.engine_process; print({'fastapi', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", imports], cwd=ROOT, text=True) == "set()\n"


def test_a_wheel_runs_outside_the_checkout(own_folder, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    packages = ("server", "scheduler", "model_runner")
    for package in packages:
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    needed = {str(path.relative_to(source)) for name in packages for path in (source / name).rglob("*.*")}
    build = "from setuptools.build_meta import build_wheel; build_wheel('.')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("*.whl"))) as wheel:
        assert needed <= set(wheel.namelist())
        wheel.extractall(site)
    assert "tokenmill = server.cli:main" in next(site.glob("*.dist-info/entry_points.txt")).read_text()

    # Both processes start from the wheel, and the runner's own refusal comes back as one line.
    line = failure("--max-model-len", 10**9, model=own_folder, cwd=site)
    assert line.startswith("tokenmill: error: --max-model-len is 1000000000")
