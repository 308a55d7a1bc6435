"""Replies of /v1/responses."""

import time
import uuid
from typing import Any

from msgspec import json

from server.dialects.blocks import Block, BlockWriter
from server.dialects.openai import error_body
from server.errors import ApiError
from server.events import Reasoning, Text, Usage
from server.model import ServedModel


class ResponseWriter(BlockWriter):
    def __init__(self, streamed: bool, model: ServedModel, settings: dict[str, Any]) -> None:
        super().__init__(streamed)
        self._number = -1
        self._delta = b""
        self._envelope = {
            "id": "resp_" + uuid.uuid4().hex,
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "system_fingerprint": model.fingerprint,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            **settings,
        }

    def _event(self, name: str, /, **fields: Any) -> bytes:
        self._number += 1
        data = json.encode({"type": f"response.{name}", "sequence_number": self._number, **fields})
        return b"event: response.%b\ndata: %b\n\n" % (name.encode(), data)

    def opening(self, usage: Usage) -> bytes:
        return self._event("created", response=self._envelope) + self._event("in_progress", response=self._envelope)

    def start(self, block: Block) -> bytes:
        item = self._item(block) | {"status": "in_progress"}
        if not block.call:
            item["content"] = []
        events = self._event("output_item.added", output_index=block.position, item=item)
        if not block.call:
            events += self._event("content_part.added", **_place(block), part=_part(block))
        name = f"response.{_stream_name(block)}.delta"
        constant = json.encode({"type": name, **_place(block), **_no_logprobs(block)}).removesuffix(b"}")
        self._delta = b"event: %b\ndata: %b" % (name.encode(), constant) + b',"sequence_number":%d,"delta":%b}\n\n'
        return events

    def delta(self, text: str) -> bytes:
        self._number += 1
        return self._delta % (self._number, json.encode(text))

    def stop(self, block: Block) -> bytes:
        done = {"name": block.call.name, "arguments": block.text} if block.call else {"text": block.text}
        events = self._event(f"{_stream_name(block)}.done", **_place(block), **done, **_no_logprobs(block))
        if not block.call:
            events += self._event("content_part.done", **_place(block), part=_part(block))
        return events + self._event("output_item.done", output_index=block.position, item=self._item(block))

    @property
    def _status(self) -> str:
        return "incomplete" if self.finish and self.finish.reason == "length" else "completed"

    def _item(self, block: Block) -> dict[str, Any]:
        item = {"id": _item_id(block), "status": self._status if block is self.blocks[-1] else "completed"}
        if call := block.call:
            return item | {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": block.text}
        if block.kind is Reasoning:
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}

    def body(self, usage: Usage) -> dict[str, Any]:
        return self._envelope | {
            "status": self._status,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": list(map(self._item, self.blocks)),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def closing(self, usage: Usage) -> bytes:
        return self._event(self._status, response=self.body(usage))

    def failure(self, error: ApiError) -> bytes:
        problem = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": error.message}
        # The SDKs raise on any event with an `error` key, and would take a failed response alone for a reply.
        failed = self._envelope | {"status": "failed", "error": problem}
        return self._event("failed", response=failed, **error_body(error))


def _item_id(block: Block) -> str:
    return ("fc_" if block.call else "rs_" if block.kind is Reasoning else "msg_") + block.id


def _stream_name(block: Block) -> str:
    return "function_call_arguments" if block.call else "reasoning_text" if block.kind is Reasoning else "output_text"


def _place(block: Block) -> dict[str, Any]:
    return {"item_id": _item_id(block), "output_index": block.position} | ({} if block.call else {"content_index": 0})


def _no_logprobs(block: Block) -> dict[str, Any]:
    return {"logprobs": []} if block.kind is Text else {}


def _part(block: Block) -> dict[str, Any]:
    part = {"type": _stream_name(block), "text": block.text, **_no_logprobs(block)}
    return part | {"annotations": []} if block.kind is Text else part
