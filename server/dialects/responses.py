"""/v1/responses. Nothing is stored, so each request carries its whole conversation."""

import time
import uuid
from typing import Annotated, Any, Literal

from msgspec import json
from pydantic import Field, field_validator, model_validator

from server.body import Fields
from server.conversation.turns import Conversation, Effort, PastCall, Turn, arguments_object, join_turns
from server.dialects.blocks import Block, BlockWriter
from server.dialects.conversations import MANY, Content, conversation_request, missing, text_of
from server.dialects.openai import error_body
from server.dialects.sampling import MOST_TOKENS, SamplingFields
from server.dialects.structured import ResponseFormat
from server.dialects.tools import ToolFields
from server.errors import ApiError, unsupported
from server.events import GenerationRequest, Reasoning, Text, Usage
from server.model import ServedModel

STATELESS = "This server stores nothing: set `store` to false, and send the whole conversation in `input`."


def needs_storage(param: str, what: str) -> ApiError:
    return ApiError(f"`{what}` is not supported. {STATELESS}", param, "unsupported_parameter")


class Item(Fields):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: Content | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Content | None = None

    def as_turn(self, param: str) -> Turn:
        match self.type:
            case "message":
                if self.role is None or self.content is None:
                    raise missing(f"{param}.{'content' if self.role else 'role'}")
                return Turn(self.role, text_of(self.content, f"{param}.content"))
            case "reasoning":
                return Turn("assistant", reasoning=text_of(self.content or self.summary, f"{param}.content"))
            case "function_call":
                if not self.name:
                    raise missing(f"{param}.name")
                return Turn("assistant", calls=[PastCall(self.call_id, self.name, arguments_object(self.arguments))])
            case "function_call_output":
                if self.output is None:
                    raise missing(f"{param}.output")
                return Turn("tool", text_of(self.output, f"{param}.output"), call_id=self.call_id)
            case "item_reference":
                raise needs_storage(param, "item_reference")
        raise unsupported(param, f"An item of type `{self.type[:100]}`")


class ReasoningOptions(Fields):
    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"
    experimental: dict[str, Any] = Field({})


class CacheOptions(Fields):
    prewarm: bool = False


class TextOptions(Fields):
    format: ResponseFormat | None = None
    verbosity: Literal["medium"] = "medium"


class ResponseFields(SamplingFields, ToolFields):
    input: Annotated[list[Item], MANY] = Field(min_length=1)
    instructions: str | None = None
    stream: bool = False
    n: Literal[1] = 1
    max_output_tokens: int | None = Field(None, ge=1, le=MOST_TOKENS)
    reasoning: ReasoningOptions = ReasoningOptions(experimental={})
    prompt_cache_options: CacheOptions = CacheOptions()
    text: TextOptions = TextOptions()
    include: Annotated[list[str], MANY] = Field([])
    metadata: dict[str, Any] = Field({})
    chat_template_kwargs: dict[str, Any] = Field({})

    @model_validator(mode="before")
    @classmethod
    def _refuse_stored(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for name in ("previous_response_id", "conversation", "prompt"):
                if data.get(name):
                    raise needs_storage(name, name)
        return data

    @field_validator("input", mode="before", json_schema_input_type=str | list[Item])
    @classmethod
    def _text_or_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def formats(self) -> dict[str, ResponseFormat | None]:
        return super().formats() | {"text.format": self.text.format}

    def as_conversation(self) -> Conversation:
        turns = [Turn("system", self.instructions)] if self.instructions else []
        turns += [item.as_turn(f"input[{index}]") for index, item in enumerate(self.input)]
        return Conversation(
            join_turns(turns),
            param="input",
            tools=self.toolbox(),
            effort=self.reasoning.effort,
            variables=self.chat_template_kwargs,
            past_thinking={"current_turn": False, "all_turns": True}.get(self.reasoning.context),
        )


class ResponseWriter(BlockWriter):
    def __init__(self, fields: ResponseFields, model: ServedModel, request: GenerationRequest) -> None:
        super().__init__(fields.stream)
        self._number = -1
        self._delta = b""
        tools, choice, sampling = fields.toolbox(), fields.tool_choice, request.prompts[0].sampling
        chosen = [{"type": "function", "name": name} for name in tools.callable]
        narrowed = {"type": "allowed_tools", "mode": "required" if tools.required else "auto", "tools": chosen}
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
            "instructions": fields.instructions,
            "max_output_tokens": fields.max_output_tokens,
            "metadata": fields.metadata,
            "parallel_tool_calls": fields.parallel_tool_calls,
            "store": False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "tool_choice": {"function": chosen and chosen[0], "allowed_tools": narrowed}.get(choice.type, choice.type),
            "tools": [{"type": "function", **json.decode(json.encode(function))} for function in tools.described],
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


def translate(body: bytes, model: ServedModel) -> tuple[GenerationRequest, ResponseWriter]:
    fields = ResponseFields.parse(body, model)
    if "message.output_text.logprobs" in fields.include:
        raise unsupported("include", "`message.output_text.logprobs`, which a chat's `logprobs` replaces,")
    if any(fields.reasoning.experimental.values()):
        raise unsupported("reasoning.experimental")
    if fields.prompt_cache_options.prewarm:
        raise unsupported("prompt_cache_options.prewarm")
    request = conversation_request(fields, model, fields.as_conversation(), fields.max_output_tokens)
    return request, ResponseWriter(fields, model, request)
