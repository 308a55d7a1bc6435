"""Finding and downloading models, against a small hub of our own."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from model_runner.settings import StartupError
from server.download import find_model

COMMIT = "c" * 40
SMALL = {"config.json": "{}", "tokenizer.json": "{ }", "chat_template.jinja": "Hi"}
SHARDS = {"model-1.safetensors": "one", "model-2.safetensors": "two"}
INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": {name: name for name in SHARDS}})}
UNNEEDED = {"consolidated.safetensors": "a", "pytorch_model.bin": "b", "onnx/config.json": "c", "model.py": "d"}
REPOSITORIES = {"sharded": SMALL | INDEX | SHARDS | UNNEEDED, "odd": SMALL | UNNEEDED}
REPOSITORIES |= {"pickled": SMALL | {"pytorch_model.bin": "b"}, "gguf": {"model-q4.gguf": "g"}}


def digest(content):
    return hashlib.sha1(content.encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        _, name, *rest = self.path.split("?")[0].removeprefix("/api/models").strip("/").split("/")
        if name not in REPOSITORIES:
            return self.answer(403 if name == "gated" else 404, "", "GatedRepo" if name == "gated" else "RepoNotFound")
        files = REPOSITORIES[name]
        if rest[1:2] not in ([], ["main"], [COMMIT]):
            return self.answer(404, "", "RevisionNotFound")
        if rest[:1] == ["resolve"]:
            return self.answer(200, files["/".join(rest[2:])])
        tree = [{"type": "file", "path": path, "size": len(text), "oid": digest(text)} for path, text in files.items()]
        return self.answer(200, json.dumps(tree if rest[:1] == ["tree"] else {"id": f"org/{name}", "sha": COMMIT}))

    do_HEAD = do_GET

    def answer(self, status, content, error=""):
        self.send_response(status)
        headers = {"Content-Length": len(content), "ETag": digest(content), "X-Repo-Commit": COMMIT}
        for name, value in (headers | {"X-Error-Code": error}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content.encode())


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.requests = 0
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield hub
        hub.shutdown()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_only_needed_files_are_downloaded_and_only_once(hub):
    assert contents(find_model("org/sharded", None, with_weights=False)) == SMALL | INDEX
    folder = find_model("org/sharded", None, with_weights=True)
    assert contents(folder) == SMALL | INDEX | SHARDS

    requests = hub.requests
    assert find_model("org/sharded", None, with_weights=True) == folder
    assert hub.requests == requests

    (folder / "model-2.safetensors").unlink()  # as after an interrupted download
    assert contents(find_model("org/sharded", None, with_weights=True)) == SMALL | INDEX | SHARDS


@pytest.mark.parametrize("setting", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_a_timeout_of_decades_still_downloads(hub, monkeypatch, setting):
    monkeypatch.setattr(constants, setting, 1_500_000_000)
    assert contents(find_model("org/sharded", None, with_weights=True)) == SMALL | INDEX | SHARDS


@pytest.mark.parametrize(
    "model, revision, cause",
    [
        ("org/gated", None, "is gated"),
        ("org/absent", None, "neither a folder nor a model"),
        ("./no/such/folder", None, "neither a folder nor a model"),
        ("org/sharded", "v9", "has no revision v9"),
        ("org/odd", None, "has no model.safetensors"),
        ("org/pickled", None, "only pickled"),
        ("org/gguf", None, "GGUF"),
        (__file__, None, "is a file"),
    ],
)
def test_a_model_that_cannot_be_had_says_why(hub, model, revision, cause):
    with pytest.raises(StartupError, match=cause):
        find_model(model, revision, with_weights=True)


@pytest.mark.parametrize("name, cause", [("model-q4.gguf", "GGUF"), ("consolidated.00.pth", "only pickled")])
def test_local_weights_in_another_format_are_named(tmp_path, name, cause):
    (tmp_path / name).touch()
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(StartupError, match=cause):
            find_model(str(path), None, with_weights=True)
