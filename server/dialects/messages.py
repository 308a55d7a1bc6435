"""Anthropic's /v1/messages and /v1/messages/count_tokens"""

from typing import Annotated, Any, Literal

from msgspec import json
from msgspec.structs import replace
from pydantic import Field, PositiveInt

from server import limits
from server.body import Fields
from server.conversation.turns import Conversation, Effort, Function, PastCall, Turn, join_turns
from server.dialects.conversations import (
    MANY,
    Content,
    FunctionFields,
    Part,
    conversation_request,
    missing,
    require_function,
    text_of,
    text_or_parts,
    toolbox,
)
from server.dialects.messages_writer import MessageWriter, ThoughtlessWriter
from server.dialects.sampling import MOST_TOKENS, SamplingFields, StopString
from server.dialects.structured import ResponseFormat
from server.errors import ApiError, unsupported
from server.events import GenerationRequest
from server.model import ServedModel

BILLING_HEADER = "x-anthropic-billing-header:"  # changes with each request, and would defeat the prefix cache


class ContentBlock(Part):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field({})
    tool_use_id: str = ""
    content: Content | None = None
    is_error: bool = False
    status: str = ""


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[ContentBlock], MANY, text_or_parts(list[ContentBlock])]
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: dict[str, Any] = Field({})

    def as_turns(self, param: str) -> list[Turn]:
        if any(self.output_config.values()):
            raise unsupported(f"{param}.output_config", instead="output_config")
        results, calls, texts, thoughts = [], [], [], []
        for index, block in enumerate(self.content):
            place = f"{param}.content[{index}]"
            match block.type, self.role:
                case "tool_result", "user":
                    text = "Error: " * (block.is_error or block.status == "failed")
                    text += text_of(block.content, f"{place}.content")
                    results.append(Turn("tool", text, call_id=block.tool_use_id))
                case "tool_use", "assistant":
                    if not block.name:
                        raise missing(f"{place}.name")
                    calls.append(PastCall(block.id, block.name, block.input))
                case "thinking" | "redacted_thinking", "assistant":
                    thoughts.append(block.thinking)
                case "tool_result" | "tool_use" | "thinking", _:
                    raise ApiError(f"A `{block.type}` block cannot be in a message of role `{self.role}`.", place)
                case _:
                    texts.append(block.as_text(place))
        if self.role == "system":
            texts = _without_billing(texts)
        own = Turn(self.role, "\n".join(texts), "\n".join(thoughts), calls)
        return [*results, own] if texts or not (results or self.role == "system") else results


def _without_billing(texts: list[str]) -> list[str]:
    kept = (text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text for text in texts)
    return [text for text in kept if text]


class Tool(FunctionFields):
    type: str = "custom"
    input_examples: Annotated[list[Any], MANY] = Field([])

    def as_function(self, param: str) -> Function:
        require_function(self.type, "custom", param)
        examples = "".join(f"\nExample input: {json.encode(example).decode()}" for example in self.input_examples)
        return replace(super().as_function(param), description=self.description + examples)


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: PositiveInt | None = None
    display: str = "summarized"


class ContextEdit(Fields):
    type: str


class ContextManagement(Fields):
    edits: Annotated[list[ContextEdit], MANY] = Field([])


class OutputConfig(Fields):
    task_budget: Any = None
    effort: Effort | None = None
    format: ResponseFormat | None = None


class MessageFields(SamplingFields):
    system: Content = Field([])
    messages: Annotated[list[Message], MANY] = Field(min_length=1)
    tools: list[Tool] = Field([], max_length=limits.FUNCTIONS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement = ContextManagement(edits=[])
    chat_template_kwargs: dict[str, Any] = Field({})
    max_tokens: int | None = Field(None, ge=1, le=MOST_TOKENS)
    stream: bool = False
    n: Literal[1] = 1
    stop: list[StopString] = Field([], alias="stop_sequences", max_length=limits.STOP_STRINGS, fail_fast=True)
    output_format: ResponseFormat | None = None  # where the beta had it

    def formats(self) -> dict[str, ResponseFormat | None]:
        format = self.output_config.format
        return super().formats() | (
            {"output_config.format": format} if format else {"output_format": self.output_format}
        )

    def as_conversation(self) -> Conversation:
        if self.output_config.task_budget:
            raise unsupported("output_config.task_budget")
        for edit in self.context_management.edits:
            if not edit.type.startswith("clear_thinking"):  # the template itself chooses which past thinking to keep
                raise unsupported("context_management", f"The edit `{edit.type[:100]}`")
        system = _without_billing([part.as_text(f"system[{index}]") for index, part in enumerate(self.system)])
        turns = [Turn("system", "\n".join(system))] if system else []
        last_question = max((index for index, each in enumerate(self.messages) if each.role == "user"), default=0)
        for index, message in enumerate(self.messages):
            if message.clear_at == "never" or index >= last_question:
                turns += message.as_turns(f"messages[{index}]")
        turns = join_turns(turns)
        if turns and turns[-1] == Turn("assistant"):
            turns.pop()
        if not turns:
            raise ApiError("`messages` has no content.", "messages")
        functions = [tool.as_function(f"tools[{index}]") for index, tool in enumerate(self.tools)]
        choice, thinks = self.tool_choice, self.thinking.type != "disabled"
        mode = "required" if choice.type in ("any", "tool") else choice.type
        names = [choice.name] if choice.type == "tool" else None
        return Conversation(
            turns,
            tools=toolbox(functions, mode, names, parallel=not (names or choice.disable_parallel_tool_use)),
            effort=self.output_config.effort if thinks else "none",
            variables={"enable_thinking": thinks} | self.chat_template_kwargs,
            continue_final=turns[-1].role == "assistant" and bool(turns[-1].text) and not turns[-1].calls,
            thinking_budget=self.thinking.budget_tokens,
        )


def translate(body: bytes, model: ServedModel) -> tuple[GenerationRequest, MessageWriter]:
    fields = MessageFields.parse(body, model)
    request = conversation_request(fields, model, fields.as_conversation(), fields.max_tokens, cut_to_context=True)
    unwanted = fields.thinking.type == "disabled" or fields.thinking.display == "omitted"
    hidden = unwanted and request.markup and request.markup.thinking
    whole_length = fields.max_tokens == request.prompts[0].max_tokens
    return request, (ThoughtlessWriter if hidden else MessageWriter)(fields.stream, model, whole_length)


def count_tokens(body: bytes, model: ServedModel) -> dict[str, Any]:
    fields = MessageFields.parse(body, model)
    return {"input_tokens": len(model.encode_conversation(fields.as_conversation())[0])}
