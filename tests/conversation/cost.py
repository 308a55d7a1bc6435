"""`python -m tests.conversation.cost`: the HTTP process's processor time for a streamed token, in each dialect."""

import random
import statistics

import psutil

from tests.conftest import running_server
from tests.conversation.samples import HI, WEATHER, tools

TOKENS, ROUNDS = 4000, 60
BODIES = {
    "chat": ("/v1/chat/completions", {"messages": HI, "max_tokens": TOKENS}),
    "chat with tools": ("/v1/chat/completions", {"messages": HI, "max_tokens": TOKENS, "tools": tools(WEATHER)}),
    "responses": ("/v1/responses", {"input": "Hi", "max_output_tokens": TOKENS}),
    "messages": ("/v1/messages", {"messages": HI, "max_tokens": TOKENS}),
}
WORDS = {"stream": True, "logit_bias": dict.fromkeys(map(str, range(1000, 1200)), 1)}

if __name__ == "__main__":
    costs = {name: [] for name in BODIES}
    with running_server("--max-model-len", 8192, module="tests.server.parrot") as server:
        process = psutil.Process(server.process.pid)
        for _ in range(ROUNDS):
            for name, (path, body) in random.sample(list(BODIES.items()), len(BODIES)):
                before = sum(process.cpu_times()[:2])
                server.http.post(path, json=body | WORDS).raise_for_status()
                costs[name].append((sum(process.cpu_times()[:2]) - before) / TOKENS)
    for name, seconds in costs.items():
        print(f"{name}: {statistics.mean(seconds[1:]) * 1e6:.1f} microseconds a token")
