"""/v1/responses. Nothing is stored, so each request carries its whole conversation."""

from typing import Annotated, Any, Literal

from msgspec import json
from pydantic import Field, field_validator, model_validator

from scheduler.messages import Sampling
from server.body import Fields
from server.conversation.turns import Conversation, Effort, PastCall, Toolbox, Turn, arguments_object, join_turns
from server.dialects.conversations import MANY, Content, conversation_request, missing, text_of
from server.dialects.responses_writer import ResponseWriter
from server.dialects.sampling import MOST_TOKENS, SamplingFields
from server.dialects.structured import ResponseFormat
from server.dialects.tools import ToolFields
from server.errors import ApiError, unsupported
from server.events import GenerationRequest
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

    def settings(self, tools: Toolbox, sampling: Sampling) -> dict[str, Any]:
        """What a response repeats of its request."""
        choice = self.tool_choice
        chosen = [{"type": "function", "name": name} for name in tools.callable]
        narrowed = {"type": "allowed_tools", "mode": "required" if tools.required else "auto", "tools": chosen}
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "store": False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "tool_choice": {"function": chosen and chosen[0], "allowed_tools": narrowed}.get(choice.type, choice.type),
            "tools": [{"type": "function", **json.decode(json.encode(function))} for function in tools.described],
        }


def translate(body: bytes, model: ServedModel) -> tuple[GenerationRequest, ResponseWriter]:
    fields = ResponseFields.parse(body, model)
    if "message.output_text.logprobs" in fields.include:
        raise unsupported("include", "`message.output_text.logprobs`, which a chat's `logprobs` replaces,")
    if any(fields.reasoning.experimental.values()):
        raise unsupported("reasoning.experimental")
    if fields.prompt_cache_options.prewarm:
        raise unsupported("prompt_cache_options.prewarm")
    conversation = fields.as_conversation()
    request = conversation_request(fields, model, conversation, fields.max_output_tokens)
    return request, ResponseWriter(
        fields.stream, model, fields.settings(conversation.tools, request.prompts[0].sampling)
    )
