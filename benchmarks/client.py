"""Sends one workload to a server as streamed chat requests, and times it."""

import asyncio
import functools
import itertools
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
import numpy as np

from benchmarks.workloads import CATALOGUE_FIELDS, Workload
from server.download import find_model

Figures = dict[str, float]
SILENCE_LIMIT_SECONDS = 600


class ServerFailure(Exception):
    """The server did not do the work that was asked, so there is no figure to give."""


@dataclass
class Reply:
    request: dict[str, Any]
    sent: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)  # of the chunks that held text
    text: str = ""
    usage: dict[str, Any] = field(default_factory=dict)


async def stream(session: aiohttp.ClientSession, url: str, request: dict[str, Any]) -> Reply:
    reply = Reply(request)
    async with session.post(f"{url}/v1/chat/completions", json=request) as response:
        if response.status != 200:
            raise ServerFailure(f"refused with HTTP {response.status}: {await response.text()}")
        async for line in response.content:
            if not line.startswith(b"data:"):
                continue
            if line[5:].strip() == b"[DONE]":
                await response.read()  # so that the connection is kept
                return reply
            event = msgspec.json.decode(line[5:])
            if "error" in event:
                raise ServerFailure(f"error in the stream: {event['error']}")
            reply.usage = event.get("usage") or reply.usage
            if event.get("choices") and (text := event["choices"][0].get("delta", {}).get("content")):
                reply.arrivals.append(time.perf_counter())
                reply.text += text
    raise ServerFailure("the stream ended before [DONE]")


async def converse(url: str, model: str, workload: Workload, api_key: str | None) -> list[Reply]:
    replies, waiting = [], iter(workload.chats)
    common = {"model": model, "stream": True, "stream_options": {"include_usage": True}, "temperature": 0}

    async def user(session: aiohttp.ClientSession) -> None:
        for chat in waiting:
            messages = [{"role": "system", "content": chat.system}] if chat.system else []
            for turn in chat.turns:
                messages = [*messages, {"role": "user", "content": turn}]
                request = common | workload.options | {"messages": messages, "max_tokens": chat.max_tokens}
                replies.append(reply := await stream(session, url, request))
                messages = [*messages, {"role": "assistant", "content": reply.text}]

    async with (
        aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=SILENCE_LIMIT_SECONDS),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        ) as session,
        asyncio.TaskGroup() as users,
    ):
        for _ in range(workload.concurrency):
            users.create_task(user(session))
    return replies


@functools.cache
def load_tokenizer(model: str) -> Any:
    from transformers import AutoTokenizer  # slow to import, and few servers need it

    return AutoTokenizer.from_pretrained(find_model(model, None, with_weights=False))


def token_counts(reply: Reply) -> tuple[int, int]:
    if reply.usage:
        return reply.usage["prompt_tokens"], reply.usage["completion_tokens"]
    # llama-cpp-python streams no usage. The end-of-turn token is added, as other servers count it.
    tokenizer = load_tokenizer(reply.request["model"])
    prompt = tokenizer.apply_chat_template(reply.request["messages"], add_generation_prompt=True, return_dict=False)
    written = len(tokenizer.encode(reply.text, add_special_tokens=False)) + 1
    return len(prompt), min(written, reply.request["max_tokens"])


def check(reply: Reply, written: int) -> None:
    """A server that ignores an option does less work than the others, and must not be scored for it."""
    cut_off = written >= reply.request["max_tokens"]
    if reply.request.get("ignore_eos") and not cut_off:
        raise ServerFailure(f"wrote {written} of {reply.request['max_tokens']} tokens despite ignore_eos")
    if "response_format" in reply.request:
        try:
            fits = reply.text.lstrip()[:1] == "{" if cut_off else is_catalogue_entry(reply.text)
        except msgspec.DecodeError:
            fits = False
        if not fits:
            raise ServerFailure(f"did not follow the schema: {reply.text!r}")


def is_catalogue_entry(text: str) -> bool:
    return msgspec.json.decode(text, type=dict).keys() == CATALOGUE_FIELDS.keys()


def work_done(replies: list[Reply], read: tuple[int, ...], written: tuple[int, ...]) -> Figures:
    """What the machine's limit is worked out from. Only a server that says what it took from its cache has these."""
    details = [reply.usage.get("prompt_tokens_details") for reply in replies]
    if not all(details):
        return {}
    cached, prompt, end = (
        np.array([each["cached_tokens"] for each in details]),
        np.array(read),
        np.add(read, written) - 1,
    )
    return {
        "rows": float((end - cached).sum()),
        "positions attended": float((end**2 - cached**2).sum() / 2),
        "positions read": float((end**2 - prompt**2).sum() / 2),
    }


def measure(url: str, model: str, workload: Workload, api_key: str | None = None) -> Figures:
    started = time.perf_counter()
    try:
        replies = asyncio.run(converse(url, model, workload, api_key))
    except* (ServerFailure, aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as group:
        raise ServerFailure(str(group.exceptions[0]) or repr(group.exceptions[0])) from None
    seconds = time.perf_counter() - started

    read, written = zip(*map(token_counts, replies), strict=True)
    for reply, count in zip(replies, written, strict=True):
        check(reply, count)
    waits = [reply.arrivals[0] - reply.sent for reply in replies if reply.arrivals]
    if not waits:
        raise ServerFailure("no reply held any text")
    gaps = [later - earlier for reply in replies for earlier, later in itertools.pairwise(reply.arrivals)]
    totals = {"requests": len(replies), "input tokens": sum(read), "output tokens": sum(written)}
    figures = {"rate": totals[workload.counts] / seconds, "seconds": seconds, **totals}
    figures |= work_done(replies, read, written)
    figures["tokens a chunk"] = sum(written) / (len(waits) + len(gaps))
    for name, samples in (("first", waits), ("gap", gaps)):
        figures |= {f"{name} p{rank}": 1000 * float(np.percentile(samples, rank)) for rank in (50, 99) if samples}
    return figures
