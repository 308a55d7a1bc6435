"""What chat, responses and messages share on the way in: text parts, functions, and the step to one request."""

from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Any

from msgspec.structs import replace
from pydantic import AliasChoices, BeforeValidator, Field

from server import limits
from server.body import Fields
from server.conversation.constraint import reply_grammar
from server.conversation.markup import AFTER_THINKING
from server.conversation.turns import Conversation, Function, Toolbox
from server.dialects.sampling import SamplingFields
from server.errors import ApiError, unsupported
from server.events import GenerationRequest, ThinkingBudget
from server.model import ServedModel

TEXT_TYPES = ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text")
MANY = Field(max_length=limits.MESSAGES, fail_fast=True)


def _as_parts(content: Any) -> Any:
    parts = [content] if isinstance(content, str | dict) else content
    if not isinstance(parts, list):
        raise ValueError("Input should be a string or a list of parts")
    # Bare strings are joined at once: the limits on JSON admit millions, and a part for each would take gigabytes.
    runs = groupby(parts, type)
    return [part for kind, run in runs for part in ([{"text": "\n".join(run)}] if kind is str else run)]


def text_or_parts(parts: Any) -> BeforeValidator:
    return BeforeValidator(_as_parts, json_schema_input_type=str | parts)


class Part(Fields):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None

    def as_text(self, param: str) -> str:
        if self.type not in TEXT_TYPES:
            raise unsupported(param, f"Content of type `{self.type[:100]}`")
        text = self.refusal if self.type == "refusal" else self.text
        if text is None:
            raise ApiError(f"`{param}` has no text.", param)
        return text


Content = Annotated[list[Part], MANY, text_or_parts(list[Part])]


def text_of(parts: Iterable[Part] | None, param: str) -> str:
    return "\n".join(part.as_text(f"{param}[{index}]") for index, part in enumerate(parts or ()))


def missing(param: str) -> ApiError:
    return ApiError(f"`{param}` is missing.", param, "missing_required_parameter")


def require_function(type: str, of_functions: str, param: str) -> None:
    if type != of_functions:
        raise unsupported(f"{param}.type", f"A tool of type `{type[:100]}`")


class FunctionFields(Fields):
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] = Field({}, validation_alias=AliasChoices("parameters", "input_schema"))
    strict: bool = False
    allowed_callers: Annotated[list[str], MANY] = Field(["direct"])

    def as_function(self, param: str) -> Function:
        if self.allowed_callers and "direct" not in self.allowed_callers:
            raise unsupported(f"{param}.allowed_callers", "A function that only the model's own code may call")
        name = self.name
        # Brackets and line breaks are markup in one format or another.
        if not 0 < len(name) <= 256 or name != name.strip() or not name.isprintable() or set(name) & set("<>[]"):
            message = f"`{param}.name` must be 1 to 256 printable characters, with no angle or square brackets."
            raise ApiError(message, f"{param}.name", "invalid_value")
        if self.parameters.get("type", "object") != "object":
            raise ApiError(f"The parameters of `{param}` must be a schema of type `object`.", param, "invalid_value")
        return Function(name, self.description, self.parameters or {"type": "object", "properties": {}}, self.strict)


def toolbox(functions: list[Function], mode: str, names: list[str] | None, parallel: bool) -> Toolbox:
    """`mode` is none, auto or required. `names` narrows the choice."""
    by_name = {function.name: function for function in functions}
    if len(by_name) < len(functions):
        raise ApiError("Two of `tools` have the same name.", "tools", "invalid_value")
    if unknown := [name for name in names or () if name not in by_name]:
        raise ApiError(f"`tool_choice` names `{unknown[0][:256]}`, which is not in `tools`.", "tool_choice")
    callable = by_name if names is None else {name: by_name[name] for name in names}
    if mode == "required" and not callable:
        raise ApiError("`tool_choice` asks for a call, but `tools` offers no function.", "tool_choice")
    return Toolbox() if mode == "none" else Toolbox(functions, callable, mode == "required", parallel)


def conversation_request(
    fields: SamplingFields,
    model: ServedModel,
    conversation: Conversation,
    max_tokens: int | None,
    logprobs: int | None = None,
    cut_to_context: bool = False,
) -> GenerationRequest:
    sampling = fields.sampling(model, logprobs)
    tokens, markup = model.encode_conversation(conversation, must_fit=True)
    if cut_to_context and max_tokens and len(tokens) + max_tokens > model.info.context:
        max_tokens = None
    prompt = fields.prompt(model, sampling, tokens, conversation.param, max_tokens)
    answer = fields.answer()
    markup = replace(markup, exact_answer=bool(answer and not answer.is_json))
    demands = conversation.tools.required, answer, model.prompter.vocabulary.added_tokens
    budget = None
    if markup.thinking and conversation.thinking_budget:
        closing = model.encode(f"\n{markup.thinking.close}{AFTER_THINKING}", add_special_tokens=False)
        if conversation.thinking_budget + len(closing) < prompt.max_tokens:
            rest = reply_grammar(replace(markup, thinking=None), *demands)
            budget = ThinkingBudget(conversation.thinking_budget, closing, rest)
    request = fields.request([prompt], reply_grammar(markup, *demands))
    return replace(request, markup=markup if markup.tags else None, budget=budget)
