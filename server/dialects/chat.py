"""/v1/chat/completions"""

from typing import Annotated, Any, Literal

from msgspec import Raw, json
from pydantic import AliasChoices, Field

from scheduler.messages import MAX_TOP_LOGPROBS
from server.body import Fields
from server.conversation.turns import Conversation, Effort, PastCall, Turn, arguments_object
from server.dialects.conversations import MANY, Content, conversation_request, missing, text_of
from server.dialects.openai import OpenAIFields, OpenAIWriter, finite
from server.dialects.tools import ToolFields
from server.errors import ApiError, unsupported
from server.events import Arguments, Call, Event, Finish, GenerationRequest, Reasoning, Text, TokenLogprob, Usage
from server.model import ServedModel


class CalledFunction(Fields):
    name: str
    arguments: Any = ""


class ToolCall(Fields):
    id: str = ""
    function: CalledFunction

    def as_call(self, param: str) -> PastCall:
        given = self.function.arguments
        if not isinstance(given, str | dict):
            raise ApiError(f"`{param}.function.arguments` must be a JSON object or its text.", param, "invalid_value")
        return PastCall(self.id, self.function.name, arguments_object(given) if isinstance(given, str) else given)


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: Annotated[list[ToolCall], MANY] = Field([])
    tool_call_id: str = ""
    prefix: bool = Field(False, validation_alias=AliasChoices("prefix", "partial"))  # DeepSeek's, Mistral's and Kimi's
    function_call: Any = None
    audio: Any = None

    def as_turn(self, param: str) -> Turn:
        for name in ("function_call", "audio"):
            if getattr(self, name):
                raise unsupported(f"{param}.{name}")
        if self.content is None and self.role not in ("assistant", "tool"):  # a function may return nothing
            raise missing(f"{param}.content")
        if self.tool_calls and self.role != "assistant":
            raise ApiError("Only an assistant's message can have `tool_calls`.", f"{param}.tool_calls")
        text = text_of(self.content, f"{param}.content") or self.refusal
        calls = [call.as_call(f"{param}.tool_calls[{index}]") for index, call in enumerate(self.tool_calls)]
        return Turn(self.role, text, self.reasoning or self.reasoning_content, calls, self.tool_call_id, self.name)


class ChatFields(OpenAIFields, ToolFields):
    messages: Annotated[list[Message], MANY] = Field(min_length=1)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    def as_conversation(self) -> Conversation:
        continue_final = self.continue_final_message or self.messages[-1].prefix
        if continue_final and self.add_generation_prompt:
            message = "`continue_final_message` and `add_generation_prompt` cannot both be true."
            raise ApiError(message, "continue_final_message")
        return Conversation(
            [message.as_turn(f"messages[{index}]") for index, message in enumerate(self.messages)],
            tools=self.toolbox(),
            effort=self.reasoning_effort,
            variables=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final=continue_final,
        )


class ChatWriter(OpenAIWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self, usage: Usage) -> bytes:
        delta = {"role": "assistant", "content": ""}
        usage = Usage(usage.prompt_tokens, usage.cached_tokens, 0, 0)
        return b"".join(
            self.chunk({"index": index, "delta": delta, "logprobs": None, "finish_reason": None}, usage)
            for index in range(self.choices)
        )

    def streamed_choice(self, event: Event) -> dict[str, Any]:
        logprobs = reason = None
        delta: dict[str, Any]
        if isinstance(event, Text):
            delta, logprobs = {"content": event.text}, self._logprobs(event.logprobs) if event.logprobs else None
        elif isinstance(event, Reasoning):
            delta = _reasoning(event.text)
        elif isinstance(event, Arguments):
            delta = {"tool_calls": [{"index": event.number, "function": {"arguments": event.text}}]}
        elif isinstance(event, Call):
            delta = {"tool_calls": [{"index": event.number, **_call(event, "")}]}
        else:
            delta, reason = {}, event.reason
        return {"index": event.index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

    def whole_choice(self, text: Text, others: list[Event], finish: Finish) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": text.text, "refusal": None}
        if thought := "".join(event.text for event in others if isinstance(event, Reasoning)):
            message |= _reasoning(thought)
        calls: list[tuple[Call, list[str]]] = []
        for event in others:
            if isinstance(event, Call):
                calls.append((event, []))
            elif isinstance(event, Arguments):
                calls[-1][1].append(event.text)
        if calls:
            message["content"] = text.text or None
            message["tool_calls"] = [_call(call, "".join(fragments)) for call, fragments in calls]
        return {
            "index": text.index,
            "message": message,
            "logprobs": None if text.logprobs is None else self._logprobs(text.logprobs),
            "finish_reason": finish.reason,
        }

    def _logprobs(self, entries: list[TokenLogprob]) -> dict[str, Any]:
        return {"content": list(map(self._entry, entries)), "refusal": None}

    def _entry(self, entry: TokenLogprob) -> Raw:
        """Encoded at once: as objects, a long reply's entries would fill memory and busy the garbage collector."""
        bytes_of = self.vocabulary.bytes_of
        top = [self._token(token, value, bytes_of(token)) for token, value in entry.top]
        return Raw(json.encode(self._token(entry.token, entry.value or 0.0, entry.shown) | {"top_logprobs": top}))

    def _token(self, token: int, logprob: float, data: bytes) -> dict[str, Any]:
        return {"token": self.vocabulary.name_of(token), "logprob": finite(logprob), "bytes": list(data)}


def _reasoning(text: str) -> dict[str, Any]:
    return {"reasoning": text, "reasoning_content": text}  # clients read one or the other


def _call(call: Call, arguments: str) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def translate(body: bytes, model: ServedModel) -> tuple[GenerationRequest, ChatWriter]:
    fields = ChatFields.parse(body, model)
    if fields.top_logprobs and not fields.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    if fields.token_limit == 0:
        param = "max_tokens" if fields.max_completion_tokens is None else "max_completion_tokens"
        raise ApiError(f"`{param}` must be at least 1 in a chat.", param, "invalid_value")
    logprobs = fields.top_logprobs if fields.logprobs else None
    request = conversation_request(fields, model, fields.as_conversation(), fields.token_limit, logprobs)
    return request, ChatWriter(fields, model, fields.n, fields.logprobs)
