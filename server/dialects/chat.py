"""/v1/chat/completions"""

from typing import Any, Literal

from pydantic import Field, field_validator

from scheduler.messages import MAX_TOP_LOGPROBS
from server import limits
from server.body import Fields, parse
from server.dialects.openai import OpenAIFields, OpenAIWriter, finite
from server.errors import ApiError, unsupported
from server.events import Event, Finish, GenerationRequest, Text, TokenLogprob
from server.model import ServedModel


class Part(Fields):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None

    def as_text(self, param: str) -> str:
        if self.type not in ("text", "input_text", "output_text", "refusal"):
            raise unsupported(param, f"Content of type `{self.type[:100]}`")
        text = self.refusal if self.type == "refusal" else self.text
        if text is None:
            raise ApiError(f"`{param}` has no text.", param)
        return text


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Part] | None = Field(None, max_length=limits.MESSAGES, fail_fast=True)
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Any = None
    function_call: Any = None
    audio: Any = None

    @field_validator("content", mode="before")
    @classmethod
    def _text_or_parts(cls, content: Any) -> Any:
        parts = [content] if isinstance(content, str | dict) else content
        if not isinstance(parts, list):
            raise ValueError("Input should be a string or a list of parts")
        return [{"text": part} if isinstance(part, str) else part for part in parts]

    def for_template(self, param: str) -> dict[str, Any]:
        for name in ("tool_calls", "function_call", "audio"):
            if getattr(self, name):
                raise unsupported(f"{param}.{name}")
        if self.content is None and self.role != "assistant":
            raise ApiError(f"`{param}.content` is missing.", f"{param}.content", "missing_required_parameter")
        text = "\n".join(part.as_text(f"{param}.content[{index}]") for index, part in enumerate(self.content or []))
        return {"role": self.role, "content": text, "name": self.name, "tool_call_id": self.tool_call_id}


class Conversation(Fields):
    messages: list[Message] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def encode(self, model: ServedModel) -> list[int]:
        if self.continue_final_message and self.add_generation_prompt:
            message = "`continue_final_message` and `add_generation_prompt` cannot both be true."
            raise ApiError(message, "continue_final_message")
        messages = [message.for_template(f"messages[{index}]") for index, message in enumerate(self.messages)]
        model.check_characters(sum(len(text) for each in messages for text in each.values() if text), "messages")
        new_turn = not self.continue_final_message and self.add_generation_prompt is not False
        return model.prompter.encode_chat(messages, new_turn, self.continue_final_message)


class ChatFields(OpenAIFields, Conversation):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False


class ChatWriter(OpenAIWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self) -> bytes:
        delta = {"role": "assistant", "content": ""}
        return b"".join(
            self.chunk({"index": index, "delta": delta, "logprobs": None, "finish_reason": None})
            for index in range(self.choices)
        )

    def streamed_choice(self, event: Event) -> dict[str, Any]:
        if isinstance(event, Finish):
            return {"index": event.index, "delta": {}, "logprobs": None, "finish_reason": event.reason}
        logprobs = self._logprobs(event.logprobs) if event.logprobs else None
        return {"index": event.index, "delta": {"content": event.text}, "logprobs": logprobs, "finish_reason": None}

    def whole_choice(self, text: Text, finish: Finish) -> dict[str, Any]:
        return {
            "index": text.index,
            "message": {"role": "assistant", "content": text.text, "refusal": None},
            "logprobs": None if text.logprobs is None else self._logprobs(text.logprobs),
            "finish_reason": finish.reason,
        }

    def _logprobs(self, entries: list[TokenLogprob]) -> dict[str, Any]:
        bytes_of = self.vocabulary.bytes_of
        content = [
            self._token(entry.token, entry.value or 0.0, entry.shown)
            | {"top_logprobs": [self._token(token, value, bytes_of(token)) for token, value in entry.top]}
            for entry in entries
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float, data: bytes) -> dict[str, Any]:
        return {"token": self.vocabulary.name_of(token), "logprob": finite(logprob), "bytes": list(data)}


def translate(body: bytes, model: ServedModel) -> tuple[GenerationRequest, ChatWriter]:
    fields = parse(body, ChatFields)
    model.check_name(fields.model)
    if fields.echo:
        raise unsupported("echo", "`echo` in a chat")
    if fields.top_logprobs and not fields.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    if fields.token_limit == 0:
        param = "max_tokens" if fields.max_completion_tokens is None else "max_completion_tokens"
        raise ApiError(f"`{param}` must be at least 1 in a chat.", param, "invalid_value")
    sampling = fields.sampling(model, fields.top_logprobs if fields.logprobs else None)
    prompt = fields.prompt(model, sampling, fields.encode(model), "messages", fields.token_limit)
    return fields.request([prompt]), ChatWriter(fields, model, fields.n, fields.logprobs)
