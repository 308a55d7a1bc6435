"""Replies and errors of Anthropic's /v1/messages."""

import uuid
from typing import Any

from msgspec import json

from server.conversation.turns import arguments_object
from server.dialects.blocks import Block, BlockWriter
from server.errors import ApiError
from server.events import Event, Reasoning, Usage
from server.model import ServedModel

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class MessageWriter(BlockWriter):
    def __init__(self, streamed: bool, model: ServedModel, whole_length: bool) -> None:
        """`whole_length` says that the context has room for all of `max_tokens`."""
        super().__init__(streamed)
        self._delta = b""
        self._at_length = "max_tokens" if whole_length else "model_context_window_exceeded"
        self._envelope = {"id": "msg_" + uuid.uuid4().hex, "type": "message", "role": "assistant", "model": model.name}

    def opening(self, usage: Usage) -> bytes:
        return _event("message_start", message=self.body(usage) | {"usage": _usage(usage) | {"output_tokens": 0}})

    def start(self, block: Block) -> bytes:
        kind, key = ("thinking", "thinking") if block.kind is Reasoning else ("text", "text")
        kind, key = ("input_json", "partial_json") if block.call else (kind, key)
        empty = _event("content_block_delta", index=block.position, delta={"type": f"{kind}_delta", key: ""})
        self._delta = empty.replace(b'""', b"%b")
        return _event("content_block_start", index=block.position, content_block=_content(block))

    def delta(self, text: str) -> bytes:
        return self._delta % json.encode(text)

    def stop(self, block: Block) -> bytes:
        signature = {"type": "signature_delta", "signature": block.id}
        signed = _event("content_block_delta", index=block.position, delta=signature)
        return signed * (block.kind is Reasoning) + _event("content_block_stop", index=block.position)

    def _ending(self) -> dict[str, Any]:
        if not self.finish:
            return {"stop_reason": None, "stop_sequence": None}
        reason = {"length": self._at_length, "tool_calls": "tool_use"}.get(self.finish.reason)
        sequence = None if reason else self.finish.stop_string
        return {"stop_reason": reason or ("stop_sequence" if sequence else "end_turn"), "stop_sequence": sequence}

    def body(self, usage: Usage) -> dict[str, Any]:
        content = [_content(block) for block in self.blocks]
        return self._envelope | {"content": content, **self._ending(), "usage": _usage(usage)}

    def closing(self, usage: Usage) -> bytes:
        return _event("message_delta", delta=self._ending(), usage=_usage(usage)) + _event("message_stop")

    def failure(self, error: ApiError) -> bytes:
        return _event("error", error=error_body(error)["error"])


class ThoughtlessWriter(MessageWriter):
    """For `display: omitted`, or a model that thinks unasked: such a client takes the first block for the answer."""

    def event(self, event: Event) -> bytes:
        return b"" if type(event) is Reasoning else super().event(event)


def _event(name: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), json.encode({"type": name, **fields}))


def _content(block: Block) -> dict[str, Any]:
    if call := block.call:
        id = "toolu_" + call.id.removeprefix("call_")
        return {"type": "tool_use", "id": id, "name": call.name, "input": arguments_object(block.text)}
    if block.kind is Reasoning:  # clients drop thinking that has no signature; nothing checks it
        return {"type": "thinking", "thinking": block.text, "signature": block.id if block.pieces else ""}
    return {"type": "text", "text": block.text}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def error_body(error: ApiError) -> dict[str, Any]:
    kind = ERROR_TYPES.get(error.status) or ("api_error" if error.status >= 500 else "invalid_request_error")
    # Anthropic's clients match on these words to learn that they should shorten their history.
    message = "prompt is too long: " * (error.code == "context_length_exceeded") + error.message
    return {"type": "error", "error": {"type": kind, "message": message}}
