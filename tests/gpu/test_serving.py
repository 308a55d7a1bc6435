"""A round trip over HTTP: on the GPU, which the server must pick by itself, or else in the interpreter."""

import os

from benchmarks.gpu import shapes
from tests.conftest import running_server
from tests.gpu.conftest import DEVICE


def test_a_seeded_request_gets_the_same_answer_twice(tmp_path):
    folder = shapes.write_model(tmp_path, shapes.TINY)
    flags = ["--load-format", "dummy", "--kv-cache-tokens", 4096]
    if DEVICE.type == "cpu":
        assert os.environ["TRITON_INTERPRET"] == "1"
        flags += ["--backend", "triton", "--device", "cpu"]
    with running_server(*flags, model=folder) as server:
        request = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6, "ignore_eos": True, "seed": 1}
        first, second = (server.post("/v1/chat/completions", model=server.model, **request) for _ in range(2))
        assert first["usage"]["completion_tokens"] == 6
        assert first["choices"] == second["choices"]
        assert "triton" in server.log
