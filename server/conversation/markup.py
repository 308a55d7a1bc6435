"""The ways in which models mark their thinking and their function calls."""

from typing import Literal

from msgspec import Struct

from server.conversation.turns import Function


class CallFormat(Struct, frozen=True):
    name: str
    body: Literal["json", "xml", "named"]
    open: str = ""  # with none, a call can only be the start of the answer
    close: str = ""
    arguments_key: str = "arguments"
    listed: bool = False  # all calls share one opening tag and one JSON array


# <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
HERMES = CallFormat("hermes", "json", "<tool_call>", "</tool_call>")
# <tool_call><function=f><parameter=a>1</parameter></function></tool_call>
QWEN_XML = CallFormat("qwen-xml", "xml", "<tool_call>", "</tool_call>")
# {"name": "f", "parameters": {"a": 1}}
LLAMA = CallFormat("llama", "json", arguments_key="parameters")
# [TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]
MISTRAL_LIST = CallFormat("mistral-list", "json", "[TOOL_CALLS]", listed=True)
# [TOOL_CALLS]f[ARGS]{"a": 1}
MISTRAL = CallFormat("mistral", "named", "[TOOL_CALLS]")
AFTER_NAME = "[ARGS]"

CALL_FORMATS = (HERMES, QWEN_XML, LLAMA, MISTRAL_LIST, MISTRAL)


class ThinkingTags(Struct, frozen=True):
    open: str
    close: str


THINKING_TAGS = (
    ThinkingTags("<think>", "</think>"),
    ThinkingTags("[THINK]", "[/THINK]"),
    ThinkingTags("<|channel>thought", "<channel|>"),
)
AFTER_THINKING = "\n\n"  # where the server, not the model, chooses what parts it from the answer


class Markup(Struct, frozen=True):
    """What one reply may hold beside its text."""

    thinking: ThinkingTags | None = None
    starts_thinking: bool = False  # the prompt has opened the tag
    format: CallFormat = HERMES
    functions: dict[str, Function] = {}
    parallel: bool = True
    exact_answer: bool = False  # whitespace may be part of it, so just AFTER_THINKING comes before it

    @property
    def tags(self) -> tuple[str, ...]:
        """What the parser must see, even where the tokenizer calls it a special token."""
        thinking = (self.thinking.open, self.thinking.close) if self.thinking else ()
        return thinking + ((self.format.open, self.format.close, AFTER_NAME) if self.functions else ())
