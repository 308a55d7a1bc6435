"""Keys, origins and the request log."""

import json

import anthropic
import openai
import pytest

from model_runner.settings import StartupError
from server.access import Access
from server.cli import parse_arguments
from tests.conftest import wait_for
from tests.server.calls import CHAT, COMPLETIONS, HI
from tests.server.test_process import failure

ALICE, BOB = {"authorization": "Bearer sk-alice"}, {"x-api-key": "sk-bob"}


def access(*flags, address="127.0.0.1"):
    return Access(parse_arguments(["serve", "a/b", *map(str, flags)]), address)


def log_line(server, id):
    return json.loads(wait_for(lambda: [line for line in server.log.splitlines() if f'"{id}"' in line])[0])


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (ALICE, 200),
        (BOB, 200),
        ({"authorization": "bearer  sk-carol"}, 200),
        ({"authorization": "Bearer unused"} | BOB, 200),
        ({}, 401),
        ({"x-api-key": ""}, 401),
        ({"x-api-key": "sk-ali"}, 401),
        ({"x-api-key": "# staff"}, 401),
        ({"x-api-key": b"\xff\xfe"}, 401),
        ({"authorization": "Basic sk-alice"}, 401),
    ],
)
def test_keys(guarded, headers, status):
    assert guarded.http.get("/v1/models", headers=headers).status_code == status


def test_only_probes_and_the_page_need_no_key(guarded):
    paths = guarded.http.get("/openapi.json", headers=ALICE).json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [("get", path) for path in ("/", "/openapi.json", "/nothing", "//health", "/health/x")]
    open_to_all = {
        path for method, path in routes if guarded.http.request(method, guarded.url + path).status_code != 401
    }
    assert open_to_all == {"/", "/health", "/ready", "/metrics"}


def test_each_sdk_understands_a_wrong_key(guarded):
    with pytest.raises(openai.AuthenticationError) as refused:
        guarded.client.models.list()
    assert (refused.value.code, refused.value.response.headers["www-authenticate"]) == ("invalid_api_key", "Bearer")
    client = anthropic.Anthropic(base_url=guarded.url, api_key="wrong", http_client=guarded.http)
    with pytest.raises(anthropic.AuthenticationError) as refused:
        client.messages.create(model=guarded.model, messages=HI, max_tokens=1)
    assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", "authentication_error")


def test_keys_share_no_cached_prefix(guarded):
    def cached(key):
        reply = guarded.http.post(COMPLETIONS, json={"prompt": list(range(3, 196)), "max_tokens": 1}, headers=key)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(ALICE), cached(BOB), cached(ALICE), cached(BOB)] == [0, 0, 192, 192]


def test_keys_as_people_write_them(monkeypatch):
    def keys(*flags):
        return parse_arguments(["serve", "a/b", *flags]).keys()

    assert keys("--api-key", "123", "--api-key=a+/=", "--api-key", "true") == ["123", "a+/=", "true"]
    for variable in ("a,b", "a, b\n", '["a", "b"]'):
        monkeypatch.setenv("TOKENMILL_API_KEY", variable)
        assert keys() == ["a", "b"]
    for key in ("abc]", "[abc", 'abc"'):
        monkeypatch.setenv("TOKENMILL_API_KEY", key)
        assert keys() == [key]
    assert keys("--api-key", "abc]") == ["abc]"]


def test_an_open_door_is_never_the_result_of_a_slip(tmp_path):
    (tmp_path / "empty").write_text("# none yet\n")
    for flags, problem in [
        (["--api-key", ""], "not empty"),
        (["--api-key", "two words"], "no spaces"),
        (["--api-key-file", tmp_path / "empty"], "holds no key"),
        (["--api-key", "a", "--no-auth"], "together"),
        (["--allowed-origins", "app.example"], "a scheme and a host"),
    ]:
        with pytest.raises(StartupError, match=problem):
            access(*flags)
    for address in ("0.0.0.0", "::", "10.1.2.3"):
        with pytest.raises(StartupError, match="--no-auth"):
            access(address=address)
        assert access("--no-auth", address=address).caller_count == 1
    assert "--api-key" in failure("--host", "0.0.0.0")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:8000", "origin": "http://localhost:8000"}, 200),
        ({"host": "[::1]:8000", "origin": "http://[::1]:8000"}, 200),
        ({"host": "host.docker.internal:8000"}, 200),
        ({"origin": "https://behind-a-proxy.example", "sec-fetch-site": "same-origin"}, 200),
        ({"host": "localhost:8000", "origin": "http://localhost:3000"}, 403),
        ({"origin": "https://other.example", "sec-fetch-site": "cross-site"}, 403),
        ({"origin": "null"}, 403),
        # A site that has pointed its name at this machine.
        ({"host": "other.example:8000", "origin": "http://other.example:8000"}, 403),
        ({"host": "localhost.other.example"}, 403),
        ({"host": "127.0.0.1.other.example"}, 403),
    ],
)
def test_other_sites_cannot_use_a_server_with_no_key(parrot, headers, status):
    assert parrot.http.post("/tokenize", json={"prompt": "a"}, headers=headers).status_code == status


def test_a_listed_origin_gets_through_and_can_read_refusals(guarded):
    listed = {"origin": "https://app.example"}
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    replies = [
        guarded.http.options(CHAT, headers=listed | asking),
        guarded.http.get("/v1/models", headers=listed | ALICE | {"host": "llm.example"}),
        guarded.http.get("/v1/models", headers=listed),
        guarded.http.get("/v1/models", headers={"origin": "https://other.example"} | ALICE),
    ]
    seen = [(reply.status_code, reply.headers.get("access-control-allow-origin")) for reply in replies]
    assert seen == [(200, listed["origin"]), (200, listed["origin"]), (401, listed["origin"]), (403, None)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_gets_one_line_with_its_id_counts_and_timings(guarded, stream):
    id = f"trace-{stream}"
    body = {"prompt": [5, 6, 7], "max_tokens": 4, "stream": stream}
    assert guarded.http.post(COMPLETIONS, json=body, headers=BOB | {"x-request-id": id}).headers["x-request-id"] == id
    line = log_line(guarded, id)
    assert line.pop("queue_ms") <= line.pop("first_token_ms") <= line.pop("total_ms")
    counts = {"prompt_tokens": 3, "cached_tokens": 0, "completion_tokens": 4}
    assert (
        line
        == {"time": line["time"], "id": id, "method": "POST", "path": COMPLETIONS, "status": 200, "key": 1} | counts
    )
    assert guarded.log.count(id) == 1


def test_the_log_holds_nothing_that_a_client_wrote(guarded):
    replies = [
        guarded.http.post(COMPLETIONS, json={"prompt": "private"}, headers=ALICE),
        guarded.http.post(COMPLETIONS, json={"prompt": "a", "model": "private"}, headers=ALICE),
        guarded.http.get("/v1/models/private?key=private", headers=ALICE),
        guarded.http.get("/private", headers={"x-api-key": "private", "x-request-id": 'private" status=200'}),
    ]
    statuses = [log_line(guarded, reply.headers["x-request-id"])["status"] for reply in replies]
    assert statuses == [200, 404, 404, 401]
    assert "private" not in guarded.log
