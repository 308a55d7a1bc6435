"""Measures all that is not kernels: HTTP, text and scheduling. Run it on a quiet machine.

python -m benchmarks.front_end [--only rate|share]
"""

import argparse
import json
import socket
import sys
import time
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import NamedTuple

import psutil

from benchmarks.servers import Server, launch, tokenmill_command
from benchmarks.tiny import TOKENIZER
from server.cli import allow_many_connections

LEAST_RATE, MOST_SHARE = 40_000, 0.05
SWEEP_SECONDS = 0.1
STORY = [{"role": "user", "content": "Tell me a long story."}]
CHAT = "/v1/chat/completions", {"messages": STORY}
DIALECTS = {
    "chat": CHAT,
    "chat with tools": (CHAT[0], {"messages": STORY, "tools": [{"type": "function", "function": {"name": "f"}}]}),
    "completions": ("/v1/completions", {"prompt": "Once upon a time", "max_tokens": 8000}),
    "responses": ("/v1/responses", {"input": STORY}),
    "messages": ("/v1/messages", {"messages": STORY}),
}

Running = tuple[str, psutil.Process]


class Load(NamedTuple):
    """Tokens and writes that reached the client, and seconds of processor time, in each second."""

    tokens: float
    writes: float
    http: float
    engine: float
    client: float


def fake_server(step_seconds: float) -> AbstractContextManager[Running]:
    command = "env", f"STEP_SECONDS={step_seconds}", sys.executable, "-m", "benchmarks.fake_model", "serve", TOKENIZER
    return launch(Server("fake", command=(*command, "--load-format=dummy", "--port")))


def sweep(streams: list[socket.socket]) -> list[tuple[int, int]]:
    """Each stream's new events and HTTP chunks. Reading seldom, and parsing nothing, keeps the client light."""
    time.sleep(SWEEP_SECONDS)
    counts, buffer = [(0, 0)] * len(streams), bytearray(1 << 20)
    for index, stream in enumerate(streams):
        with suppress(BlockingIOError):
            size = stream.recv_into(buffer, 0, socket.MSG_DONTWAIT)
            if not size or buffer.endswith(b"\r\n0\r\n\r\n", 0, size) or buffer.startswith(b"HTTP/1.1 4"):
                raise RuntimeError(f"a stream ended before the measurement did: {buffer[:size][-300:]}")
            counts[index] = buffer.count(b"\n\n", 0, size), buffer.count(b"\n\r\n", 0, size)
    return counts


def measure(server: Running, dialect: tuple[str, dict], count: int, seconds: float) -> Load:
    (url, process), (path, fields) = server, dialect
    body = json.dumps(fields | {"stream": True, "ignore_eos": True, "temperature": 1})
    with ExitStack() as stack:
        address = "127.0.0.1", int(url.rpartition(":")[2])
        streams = [stack.enter_context(socket.create_connection(address)) for _ in range(count)]
        for stream in streams:
            stream.sendall(
                f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
            )
        silent = set(range(count))
        while silent:
            silent -= {index for index, (events, _) in enumerate(sweep(streams)) if events}
        for _ in range(10):
            sweep(streams)
        processes = process, process.children()[0], psutil.Process()
        start, before, counts = time.monotonic(), [sum(each.cpu_times()[:2]) for each in processes], []
        while (elapsed := time.monotonic() - start) < seconds:
            counts += sweep(streams)
        spent = [sum(each.cpu_times()[:2]) - earlier for each, earlier in zip(processes, before, strict=True)]
    return Load(*(total / elapsed for total in (*map(sum, zip(*counts, strict=True)), *spent)))


def show(name: str, load: Load) -> None:
    costs = ", ".join(f"{part} {1e6 * getattr(load, part) / load.tokens:.1f}" for part in ("http", "engine", "client"))
    print(
        f"{name:33}{load.tokens:8,.0f} tokens/s, {load.tokens / load.writes:4.1f} a write; µs a token: {costs}",
        flush=True,
    )


def rate(streams: int, step_seconds: float) -> bool:
    print(f"{streams} streams over a fake runner whose steps offer {streams / step_seconds:,.0f} tokens/s")
    rates = []
    with fake_server(step_seconds) as server:
        for name, dialect in DIALECTS.items():
            show(name, load := measure(server, dialect, streams, 5))
            rates.append(load.tokens)
    with fake_server(step_seconds / 5) as server:
        show("chat, offered five times as much", measure(server, CHAT, streams, 5))
    return min(rates) >= LEAST_RATE


def share(model: str) -> bool:
    """The engine's scheduling cannot be told from its kernels, so it is timed over the fake runner at the same pace."""
    print(f"32 streams of {model}")
    with launch(Server("tokenmill", command=tokenmill_command(model))) as server:
        show("the model", real := measure(server, CHAT, 32, 15))
    with fake_server(32 / real.tokens) as server:
        show("a fake runner at its pace", fake := measure(server, CHAT, 32, 15))
    http, scheduler = (spent / (real.http + real.engine) for spent in (real.http, fake.engine))
    print(f"Of the processor time, HTTP and text take {http:.1%} and the scheduler {scheduler:.1%}")
    return http + scheduler < MOST_SHARE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["rate", "share"])
    parser.add_argument("--streams", type=int, default=1000, help="for rate; at most 1024")
    parser.add_argument("--step-seconds", type=float, default=0.02, help="for rate")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="for share")
    options = parser.parse_args()
    allow_many_connections()
    passed = options.only == "share" or rate(options.streams, options.step_seconds)
    passed &= options.only == "rate" or share(options.model)
    print("Passed" if passed else "Too slow")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
