"""Full queues, oversized input, and clients that are slow to send or to read."""

import json
import os
import re
import socket
from contextlib import ExitStack, suppress

import psutil
import pytest

from server import limits
from tests.conftest import PATIENCE_SECONDS, running_server, wait_for
from tests.server.calls import COMPLETIONS, HI, chunks, refusal
from tests.server.conftest import PARROT
from tests.server.test_access import ALICE, BOB, log_line
from tests.server.test_process import ENDLESS

HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nx-api-key: sk-bob\r\n"


def connect(server):
    return socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), PATIENCE_SECONDS)


def load(server):
    metrics = server.metrics()
    return metrics["tokenmill_requests_running"], metrics["tokenmill_requests_waiting"]


def test_a_flood_is_refused_and_does_not_keep_another_key_out(guarded):
    def refusals():
        return float(re.search(r'tokenmill_responses_total{status="429"} (.+)', guarded.http.get("/metrics").text)[1])

    earlier_refusals = refusals()
    with ExitStack() as flood:
        flood.enter_context(guarded.open_request(COMPLETIONS, ALICE, **ENDLESS, n=4))
        wait_for(lambda: load(guarded) == (2, 2))  # until two have started, all four count as queued
        queued = flood.enter_context(guarded.open_request(COMPLETIONS, ALICE, prompt=[5], max_tokens=1, stream=True))
        wait_for(lambda: load(guarded) == (2, 3))
        stream = queued.getresponse()
        assert stream.read(16) == b": ping\n\n" * 2

        refused = guarded.http.post(COMPLETIONS, json={"prompt": "a", "stream": True}, headers=ALICE)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert refused.json()["error"]["code"] == "queue_full"
        refused = guarded.http.post("/v1/messages", json={"messages": HI, "max_tokens": 1}, headers=ALICE)
        assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error")
        assert guarded.http.post(COMPLETIONS, json={"prompt": "a"}, headers=BOB).status_code == 200

        exported = guarded.http.get("/metrics").text
        assert refusals() == earlier_refusals + 2
        assert 'vllm:cache_config_info{block_size="64",num_gpu_blocks="32768"} 1' in exported
        wait_for(lambda: "vllm:num_requests_waiting 3" in guarded.http.get("/metrics").text)
    wait_for(lambda: load(guarded) == (0, 0))
    assert guarded.http.post(COMPLETIONS, json={"prompt": "a"}, headers=ALICE).status_code == 200


def test_a_client_that_stops_reading_is_dropped(guarded):
    headers = BOB | {"x-request-id": "deaf"}
    with guarded.open_request(COMPLETIONS, headers, **ENDLESS, logprobs=20, stream=True):
        assert log_line(guarded, "deaf")["status"] == 499
        wait_for(lambda: load(guarded) == (0, 0))
        assert guarded.metrics()["tokenmill_kv_cache_used_pages"] == 0


def test_a_reply_that_grows_too_large_to_hold_is_stopped_unless_it_is_read(sentencepiece_folder):
    env = os.environ | {"PARROT_LIMITS": json.dumps({"UNSENT_VALUES": 60_000})}
    body = {"prompt": [5], "max_tokens": 3000, "logprobs": 20}
    with running_server(model=sentencepiece_folder, module=PARROT, env=env) as server:
        assert server.http.post(COMPLETIONS, json=body).json()["error"]["code"] == "reply_too_large"
        assert chunks(server, COMPLETIONS, **body)[-1]["choices"][0]["finish_reason"] == "length"

        # An echo is not counted against the reply, and lends it no room.
        assert refusal(server, COMPLETIONS, **body, echo=True)["code"] == "reply_too_large"
        [choice] = server.post(COMPLETIONS, prompt=[5] * 3000, max_tokens=1000, logprobs=20, echo=True)["choices"]
        assert len(choice["logprobs"]["tokens"]) == 4000


def test_a_request_counts_as_queued_while_its_grammar_is_checked(guarded):
    def ask():
        return guarded.http.post(COMPLETIONS, json={"prompt": "a", "max_tokens": 1}, headers=ALICE).status_code

    def checkers():
        return [child for child in psutil.Process(guarded.process.pid).children() if "checker" in str(child.cmdline())]

    body = {"prompt": "a", "max_tokens": 1, "n": 3}
    guarded.http.post(COMPLETIONS, json=body | {"structured_outputs": {"regex": "a"}}, headers=ALICE)
    [checker] = checkers()
    assert os.getpgid(checker.pid) != os.getpgid(guarded.process.pid)  # a terminal's Ctrl-C is for the server
    checker.suspend()
    with guarded.open_request(COMPLETIONS, ALICE, **body, structured_outputs={"regex": "b"}) as waiting:
        try:
            wait_for(lambda: ask() == 429)
        finally:
            checker.resume()
        assert waiting.getresponse().status == 200
    assert ask() == 200


def test_clients_that_send_too_slowly_are_dropped(guarded):
    beginnings = [b"", HEAD + b"x-slow: ", HEAD + b"content-length: 1000000\r\n\r\n"]
    beginnings.append(b"POST /no-key HTTP/1.1\r\nhost: localhost\r\ncontent-length: 1000000\r\n\r\n")
    with ExitStack() as stack:
        silent, *dripping = clients = [stack.enter_context(connect(guarded)) for _ in beginnings]
        for client, beginning in zip(clients, beginnings, strict=True):
            client.sendall(beginning)

        def is_dropped(client):
            with suppress(ConnectionError):
                return not client.send(b"a")
            return True

        wait_for(lambda: sum(map(is_dropped, dripping)) == len(dripping))
        assert silent.recv(1) == b""


def test_oversized_headers_and_bodies_are_refused_before_they_end(parrot):
    for start, status in [
        (HEAD + b"x-long: " + b"a" * limits.HEADER_BYTES, b"400"),
        (HEAD + b"transfer-encoding: chunked\r\n\r\n0\r\nx-trailer: " + b"a" * 2 * limits.HEADER_BYTES, b"400"),
        (HEAD + b"content-length: %d\r\n\r\n" % (limits.BODY_BYTES + 1), b"413"),
    ]:
        with connect(parrot) as client:
            with suppress(ConnectionError):
                client.sendall(start)
            assert client.recv(100).split()[1] == status
    assert parrot.http.get("/health", headers={"cookie": "a" * 60_000}).status_code == 200


def test_an_offer_of_http_2_does_not_cost_a_request_its_body(parrot):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAEAAEAA"}
    for _ in range(2):
        assert parrot.http.post("/tokenize", json={"prompt": "a"}, headers=offer).json()["count"] == 1


def test_one_key_s_uploads_are_bounded_together(guarded):
    body = {"prompt": "a", "padding": "a" * 600_000}

    def is_refused_beside_another():
        """Not always: of two that arrive together, either may be the one that passes the limit."""
        with connect(guarded) as unfinished:
            unfinished.sendall(HEAD + b"content-length: 700000\r\n\r\n" + b" " * 600_000)
            assert guarded.http.post("/tokenize", json=body, headers=ALICE).status_code == 200
            return guarded.http.post("/tokenize", json=body, headers=BOB).status_code == 429

    wait_for(is_refused_beside_another)
    wait_for(lambda: guarded.http.post("/tokenize", json=body, headers=BOB).status_code == 200)


@pytest.mark.parametrize(
    ("unit", "status"), [(b"[],", 413), (b"1,", 413), (b'{"a":', 413), (b"x", 400), (b"\\\\", 400), (b"\\ud83d", 400)]
)
def test_a_body_built_to_swell_is_refused_in_little_memory(parrot, unit, status):
    def peak():
        with open(f"/proc/{parrot.process.pid}/status") as status_file:
            return next(int(line.split()[1]) << 10 for line in status_file if line.startswith("VmHWM"))

    filling = unit * ((limits.BODY_BYTES - 100) // len(unit))
    before = peak() if psutil.LINUX else 0
    response = parrot.http.post(
        COMPLETIONS, content=b'{"prompt":%b}' % (b'"%b"' if status == 400 else b"[%b1]") % filling
    )
    assert response.status_code == status
    assert not psutil.LINUX or peak() - before < 8 * limits.BODY_BYTES


def test_deep_nesting_is_refused(parrot):
    response = parrot.http.post(COMPLETIONS, content=b'{"prompt":"a","x":%b}' % (b"[" * 300 + b"]" * 300))
    assert (response.status_code, "recursion limit" in response.text) == (400, True)
