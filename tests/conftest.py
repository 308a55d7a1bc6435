"""Real servers for tests. Use the `server` fixture, or `running_server` for other flags."""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import httpx2
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE_SECONDS = 600  # a first start downloads the model and compiles kernels


def wait_for(condition):
    """The condition's first true value."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


class Server:
    """A `tokenmill serve` process. `url`, `http` and `client` exist once it is ready."""

    def __init__(self, process, log_file):
        self.process = process
        self._log_file = log_file

    @property
    def log(self):
        return self._log_file.read_text()

    def wait_until_ready(self):
        def announcement():
            assert self.process.poll() is None, self.log
            return re.search(r"Ready .* at (http://\S+)/v1\n  model +(.+)\n", self.log)

        self.url, self.model = wait_for(announcement).groups()
        self.http = httpx2.Client(base_url=self.url, timeout=PATIENCE_SECONDS, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="unused",
            max_retries=0,
            http_client=self.http,
            _strict_response_validation=True,
        )

    def post(self, path, **body):
        """The JSON of a reply that must succeed."""
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def open_request(self, path, headers=None, **body):
        """Sends a request and reads nothing. Leaving the `with` block hangs up."""
        connection = HTTPConnection(self.url.removeprefix("http://"))
        connection.request("POST", path, json.dumps(body), headers or {})
        return closing(connection)

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families if family.name.startswith("tokenmill_") for sample in family.samples]
        return {sample.name: sample.value for sample in samples if not sample.labels}


@contextmanager
def running_server(*flags, model=MODEL, module="server", wait=True, cwd=ROOT, env=None):
    """Starts a server on a free loopback port, and stops it on the way out."""
    with tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, "-m", module, "serve", str(model), "--port", "0", *map(str, flags)]
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=cwd, env=env)
        server = Server(process, Path(log.name))
        try:
            if wait:
                server.wait_until_ready()
            yield server
        finally:
            process.kill()
            process.wait()


@pytest.fixture(scope="session")
def server():
    """The small model with default flags, shared by the whole run."""
    with running_server() as server:
        yield server
        assert "Traceback" not in server.log
