"""The shipped nginx configuration, with real nginx in front of two real replicas of a tiny random model."""

import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx2
import pytest

from benchmarks.tiny import write_tiny
from tests.conftest import PATIENCE_SECONDS, ROOT, running_server, wait_for
from tests.server.calls import COMPLETIONS
from tests.server.test_process import engine_of

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
FLAGS = "--load-format=dummy", "--threads=1", "--kv-cache-tokens=32768", "--api-key=secret"
LONG = {"prompt": [5], "max_tokens": 8000, "ignore_eos": True, "stream": True, "logprobs": 0}

pytestmark = pytest.mark.skipif(not NGINX, reason="nginx is not installed (Debian and Ubuntu: apt-get install nginx)")


class Fleet:
    def __init__(self, stack, folder):
        self._stack, self._folder = stack, write_tiny(folder)
        self.replicas = [self._start(0), self._start(0)]
        for replica in self.replicas:
            replica.wait_until_ready()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"

        upstreams = (replica.url.removeprefix("http://") for replica in self.replicas)
        config = re.sub(r"[\d.]+:8000", lambda _: next(upstreams), (ROOT / "deploy/nginx.conf").read_text())
        config = config.replace("listen 8080", f"listen {address}").replace("/tmp/", f"{folder}/")
        (folder / "nginx.conf").write_text(config.replace("/dev/stdout", f"{folder}/access.log"))
        settings = "daemon off;" + ("user root;" if os.geteuid() == 0 else "")  # only root can enter its folder
        self._nginx = stack.enter_context(subprocess.Popen([NGINX, "-c", folder / "nginx.conf", "-g", settings]))
        stack.callback(self._nginx.terminate)
        self.url = f"http://{address}"
        self.http = httpx2.Client(
            base_url=self.url, headers={"x-api-key": "secret"}, timeout=PATIENCE_SECONDS, trust_env=False
        )
        wait_for(self._answers)

    def _start(self, port):
        return self._stack.enter_context(running_server(*FLAGS, "--port", port, model=self._folder, wait=False))

    def _answers(self):
        assert self._nginx.poll() is None
        with suppress(httpx2.ConnectError):
            return self.http.get("/ready").status_code == 200

    def replace(self, index):
        self.replicas[index] = self._start(self.replicas[index].url.rpartition(":")[2])
        self.replicas[index].wait_until_ready()

    def complete(self, session=None, **body):
        headers = {"x-session-id": session} if session else {}
        return self.http.post(COMPLETIONS, json={"prompt": [5], "max_tokens": 1} | body, headers=headers)

    def served_by(self, response):
        id = response.headers["x-request-id"]
        [index] = wait_for(lambda: [index for index, replica in enumerate(self.replicas) if id in replica.log])
        return index

    def stream_from(self, index, **body):
        session = next(name for name in map(str, range(100)) if self.served_by(self.complete(name)) == index)
        return lambda: self.http.stream("POST", COMPLETIONS, json=LONG | body, headers={"x-session-id": session})


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with ExitStack() as stack:
        yield Fleet(stack, tmp_path_factory.mktemp("fleet"))


def test_tokens_arrive_unbuffered(fleet):
    replica, opening = fleet.replicas[0], fleet.stream_from(0)
    engine, before = engine_of(replica), replica.metrics()["tokenmill_generated_tokens_total"]

    def generated():
        """Lets the engine run for a moment only, so that it cannot finish or fill the sockets while we look."""
        engine.resume()
        time.sleep(0.005)
        engine.suspend()
        return replica.metrics()["tokenmill_generated_tokens_total"] - before

    engine.suspend()
    with opening() as response:
        assert (response.headers["cache-control"], response.headers["x-accel-buffering"]) == ("no-cache", "no")
        # No more tokens will come to push these out of a buffer.
        due, lines = wait_for(generated), filter(None, response.iter_lines())
        assert due < LONG["max_tokens"]
        while due > 0:
            due -= len(json.loads(next(lines).removeprefix("data: "))["choices"][0]["logprobs"]["tokens"])
        engine.resume()
    wait_for(lambda: replica.metrics()["tokenmill_requests_running"] == 0)


def test_a_session_stays_with_its_prefix_and_the_rest_take_turns(fleet):
    homes = set()
    for number in range(24):
        replies = [fleet.complete(f"session-{number}", prompt=[100 + number] * 129) for _ in range(3)]
        assert [reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 128, 128]
        [home] = set(map(fleet.served_by, replies))
        homes.add(home)
    assert homes == {0, 1}
    assert sorted(fleet.served_by(fleet.complete()) for _ in range(20)) == [0] * 10 + [1] * 10


def test_the_page_s_own_origin_passes_and_metrics_stay_inside(fleet):
    def status(origin):
        return fleet.http.post("/tokenize", json={"prompt": "a"}, headers={"origin": origin}).status_code

    assert (status(fleet.url), status("http://other.example")) == (200, 403)
    assert fleet.http.get("/metrics").status_code == 404


def test_a_rolling_restart_under_load_loses_no_request(fleet):
    done = threading.Event()

    def user(session, stream):
        answers = []
        while not done.wait(0.1):
            reply = fleet.complete(session, max_tokens=10, ignore_eos=True, stream=stream)
            answers.append((reply.status_code, '"finish_reason":"length"' in reply.text))
        return set(answers)

    with ThreadPoolExecutor(4) as pool, ExitStack() as stack:
        stack.callback(done.set)
        users = [pool.submit(user, session, stream) for session in (None, "regular") for stream in (False, True)]
        for index, replica in enumerate(fleet.replicas):
            opening = fleet.stream_from(index, max_tokens=50)
            engine_of(replica).suspend()  # so that the stream is sure to be open at the signal
            with opening() as response:
                replica.process.terminate()
                wait_for(lambda replica=replica: replica.http.get("/ready").status_code == 503)
                assert [fleet.complete().status_code for _ in range(4)] == [200] * 4
                engine_of(replica).resume()
                assert response.read().endswith(b"data: [DONE]\n\n")
            assert replica.process.wait(PATIENCE_SECONDS) == 0
            fleet.replace(index)
    assert [each.result() for each in users] == [{(200, True)}] * 4


def test_killing_a_replica_ends_only_its_own_streams(fleet):
    victim, survivor = fleet.replicas
    openings = [fleet.stream_from(index, max_tokens=50) for index in (0, 1)]
    for replica in fleet.replicas:
        engine_of(replica).suspend()
    with openings[0]() as lost, openings[1]() as kept:
        victim.process.kill()
        with pytest.raises(httpx2.RemoteProtocolError):
            lost.read()
        engine_of(survivor).resume()
        assert kept.read().endswith(b"data: [DONE]\n\n")
    assert [fleet.served_by(fleet.complete()) for _ in range(4)] == [1] * 4
