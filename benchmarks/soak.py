"""Runs mixed and hostile traffic against a server with a small KV pool, and checks that nothing wears out.

python -m benchmarks.soak [--minutes 20] [--model MODEL]
"""

import argparse
import asyncio
import json
import random
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks.servers import Server, launch, tree
from benchmarks.tiny import read_metrics, serve_command

KEYS = ("first", "second")
FLAGS = ("--kv-cache-tokens=2048", "--max-num-seqs=8", "--max-queued-requests=12", "--threads=1")
USERS = 6
HANG_SECONDS = 300
MOST_GROWTH = 0.05
WORDS = ["mill", "grain", "river", "wheel", "stone", "flour", "água", "水車", "🙂", "<|im_end|>", "\n", "42"]
PROBE = {"prompt": "The mill by the river " * 30, "seed": 7, "temperature": 1, "max_tokens": 24, "logprobs": 2}
BAD_FIELDS = [{"temperature": -1}, {"n": 10**6}, {"logit_bias": {"999999": 5}}, {"max_tokens": 10**7}, {"stop": [1]}]
BAD_BODIES = [b"", b"{", b"\xff\xfe", b"[" * 5000, b'{"messages": 7}', b'{"prompt": "%b"}' % (b"a " * 5000)]
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def random_request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    shared = random.Random(rng.randrange(4)).choices(WORDS, k=rng.choice([0, 60, 150]))
    text = " ".join(shared + rng.choices(WORDS, k=rng.randrange(1, 80)))
    messages, length = [{"role": "user", "content": text}], rng.choice([1, 8, 30, 120])
    common = {"stream": rng.random() < 0.6, "temperature": rng.choice([0, 1]), "max_tokens": length}
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    tools = [{"type": "function", "function": {"name": "check", "parameters": SCHEMA}}]
    path, fields = rng.choice(
        [
            ("/v1/chat/completions", {"messages": messages, "n": rng.choice([1, 4]), "stop": ["e "]}),
            ("/v1/chat/completions", {"messages": messages, "logprobs": True, "top_logprobs": 5}),
            ("/v1/chat/completions", {"messages": messages, "response_format": schema}),
            ("/v1/chat/completions", {"messages": messages, "tools": tools, "tool_choice": "required"}),
            ("/v1/completions", {"prompt": [text, text[::-1], text[5:] + "."], "repetition_penalty": 1.3}),
            ("/v1/completions", {"prompt": text[:100], "echo": True, "logprobs": 1}),
            ("/v1/responses", {"input": text, "max_output_tokens": max(length, 16)}),
            ("/v1/messages", {"messages": messages}),
        ]
    )
    return path, common | fields


class Soak:
    def __init__(self, url: str, session: aiohttp.ClientSession, pause: float) -> None:
        self.url, self.session, self.pause = url, session, pause
        self.outcomes: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.probe_answers: set[str] = set()

    async def user(self, seed: int, until: float) -> None:
        rng = random.Random(seed)
        acts = [self.plain, self.burst, self.hang_up, self.read_slowly, self.bad_input, self.break_off, self.probe]
        while time.monotonic() < until:
            [act] = rng.choices(acts, [10, 0.5, 3, 1, 3, 1, 1])
            try:
                async with asyncio.timeout(HANG_SECONDS):
                    await act(rng)
                self.outcomes[act.__name__] += 1
            except (aiohttp.ClientError, OSError) as error:  # a hang is a TimeoutError
                self.faults[f"{act.__name__}: {error!r}"] += 1
            await asyncio.sleep(rng.expovariate(1 / self.pause))

    def post(self, rng: random.Random, path: str, body: dict[str, Any] | bytes) -> Any:
        data = body if isinstance(body, bytes) else json.dumps(body)
        return self.session.post(self.url + path, data=data, headers={"x-api-key": rng.choice(KEYS)})

    async def expect(self, response: aiohttp.ClientResponse, status: int) -> bytes:
        body = await response.read()
        self.outcomes[f"status {response.status}"] += 1
        if response.status not in (status, 429) or (response.status == 200 and b'"error":{' in body):
            self.faults[f"{response.url.path} gave {response.status}: {body[-200:]!r}"] += 1
        return body

    async def plain(self, rng: random.Random) -> None:
        async with self.post(rng, *random_request(rng)) as response:
            await self.expect(response, 200)

    async def burst(self, rng: random.Random) -> None:
        await asyncio.gather(*(self.plain(rng) for _ in range(16)))

    async def hang_up(self, rng: random.Random) -> None:
        path, body = random_request(rng)
        request = asyncio.ensure_future(self.post(rng, path, body | {"max_tokens": 600, "ignore_eos": True}))
        await asyncio.sleep(rng.random() / 5)
        if not request.cancel():
            request.result().close()

    async def read_slowly(self, rng: random.Random) -> None:
        """Reads nothing for a while through a small window, at times for long enough to be dropped."""
        body = json.dumps({"prompt": "mill", "max_tokens": 300, "ignore_eos": True, "logprobs": 20, "stream": True})
        await self._send_raw(body, len(body), rng.choice([1, 5, 70]))

    async def break_off(self, rng: random.Random) -> None:
        await self._send_raw('{"prompt": "', 1000, rng.random())

    async def _send_raw(self, body: str, length: int, wait: float) -> None:
        loop = asyncio.get_running_loop()
        with socket.socket() as client:
            client.setblocking(False)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
            await loop.sock_connect(client, ("127.0.0.1", int(self.url.rpartition(":")[2])))
            head = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\n"
            head += f"x-api-key: {KEYS[0]}\r\ncontent-length: {length}\r\n\r\n"
            await loop.sock_sendall(client, (head + body).encode())
            await asyncio.sleep(wait)

    async def bad_input(self, rng: random.Random) -> None:
        body = rng.choice([rng.choice(BAD_BODIES), {"prompt": "mill"} | rng.choice(BAD_FIELDS)])
        async with self.post(rng, rng.choice(["/v1/completions", "/v1/chat/completions"]), body) as response:
            await self.expect(response, 400)

    async def probe(self, rng: random.Random) -> None:
        async with self.post(rng, "/v1/completions", PROBE) as response:
            body = await self.expect(response, 200)
            if response.status == 200:
                self.probe_answers.add(json.dumps(json.loads(body)["choices"]))


async def run(url: str, process: psutil.Process, seconds: float, pause: float) -> list[str]:
    """Prints what happened, and returns what went wrong."""
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        soak, until, resident = Soak(url, session, pause), time.monotonic() + seconds, []
        await soak.probe(random.Random(0))  # alone, for the others to match
        users = asyncio.gather(*(soak.user(seed, until) for seed in range(USERS)))
        while time.monotonic() < until:
            resident.append(sum(member.memory_info().rss for member in tree(process)) / 1e6)
            await asyncio.sleep(seconds / 200)
        await users
        await asyncio.sleep(2)
        metrics = await read_metrics(session, url)

    # The first tenth warms up: pages are touched for the first time.
    tenth = len(resident) // 10
    early, late = statistics.median(resident[tenth : 2 * tenth]), statistics.median(resident[-tenth:])
    print(*(f"{name}: {count}" for name, count in sorted(soak.outcomes.items())), sep="\n")
    for name in ("generated_tokens", "prefix_cache_hit_tokens", "preemptions", "requests_aborted"):
        print(f"{name}: {metrics[f'tokenmill_{name}_total']:.0f}")
    print(f"resident memory: {early:.0f} MB, then {late:.0f} MB ({late / early - 1:+.1%})")
    checks = {
        "the server counted a 500": metrics['tokenmill_responses_total{status="500"}'],
        "pages are still in use": metrics["tokenmill_kv_cache_used_pages"],
        "requests are still open": metrics["tokenmill_requests_running"] + metrics["tokenmill_requests_waiting"],
        "memory grew": late > early * (1 + MOST_GROWTH),
        "the probe's answer changed": len(soak.probe_answers) != 1,
    }
    return [f"{count} times: {fault}" for fault, count in soak.faults.items()] + [
        each for each in checks if checks[each]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--model", help="default: a tiny model with random weights")
    parser.add_argument("--pause", type=float, default=1.5, help="a user's mean seconds between requests")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        command = serve_command(options.model, Path(folder), *FLAGS, f"--api-key={','.join(KEYS)}")
        with launch(Server("tokenmill", command=command)) as (url, process):
            faults = asyncio.run(run(url, process, 60 * options.minutes, options.pause))
    print(*faults or ["Passed"], sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
