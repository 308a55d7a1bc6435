"""What a schema costs a running server: python -m benchmarks.structured http://127.0.0.1:8000"""

import asyncio
import statistics
import sys
import time

import aiohttp

TOKENS = 96
ROUNDS = 5
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "about": {"type": "string"}},
    "required": ["name", "age", "about"],
    "additionalProperties": False,
}
FREE = {"ignore_eos": True}
SHAPED = {"structured_outputs": {"json": {"type": "array", "items": PERSON, "minItems": TOKENS}}}  # so it never ends


async def rate(session, streams, seed, fields):
    messages = [{"role": "user", "content": "List made-up people in JSON, with name, age and a sentence about each."}]
    body = {"messages": messages, "n": streams, "max_tokens": TOKENS, "temperature": 0.7, "seed": seed} | fields
    start = time.perf_counter()
    async with session.post("/v1/chat/completions", json=body) as response:
        return (await response.json())["usage"]["completion_tokens"] / (time.perf_counter() - start)


async def main(url):
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        await rate(session, 1, 0, SHAPED)
        for streams in (1, 8):
            pairs = [[await rate(session, streams, seed, each) for each in (FREE, SHAPED)] for seed in range(ROUNDS)]
            free, shaped = map(statistics.median, zip(*pairs, strict=True))
            ratio = statistics.median(second / first for first, second in pairs)
            print(f"{streams} at once: {free:.0f} tokens/s free, {shaped:.0f} with a schema; median ratio {ratio:.0%}")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
