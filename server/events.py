"""The one request that every dialect translates to, and the one stream of events that it translates from."""

from typing import Literal

from msgspec import Struct

from scheduler.messages import Sampling
from server.conversation.markup import Markup
from server.grammar import Grammar


class Prompt(Struct, frozen=True):
    tokens: list[int]
    max_tokens: int
    sampling: Sampling
    text: str = ""  # to echo: as the caller wrote it, if it came as text
    text_start: int = 0  # characters that the tokens spell before it: a start token, or a space


class ThinkingBudget(Struct, frozen=True):
    """A model that is still thinking after so many tokens is made to say `closing`, and goes on from there."""

    tokens: int
    closing: list[int]
    grammar: Grammar | None  # of what follows


class GenerationRequest(Struct, frozen=True):
    """Checked already: the engine accepts all of it. Choice `c` of prompt `p` has the index `p * choices + c`."""

    prompts: list[Prompt]
    choices: int = 1
    stop_strings: tuple[str, ...] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    echo: bool = False
    cache_scope: bytes = b""
    grammar: Grammar | None = None
    markup: Markup | None = None  # with none, the reply is all text
    budget: ThinkingBudget | None = None
    caller: int = 0  # which API key sent it

    @property
    def sequences(self) -> int:
        return len(self.prompts) * self.choices


class TokenLogprob(Struct, gc=False):
    token: int
    value: float | None  # None for the first token of an echoed prompt
    top: list[tuple[int, float]]
    shown: bytes  # its share of the text: nothing for an end token, and only what comes before a stop string
    offset: int  # of its first character in the choice's text


class Text(Struct, gc=False):
    index: int
    text: str
    logprobs: list[TokenLogprob] | None = None


class Reasoning(Struct, gc=False):
    index: int
    text: str


class Call(Struct, gc=False):
    """The start of a function call. Its arguments follow before anything else of that choice."""

    index: int
    number: int  # among the choice's calls
    id: str
    name: str


class Arguments(Struct, gc=False):
    index: int
    number: int
    text: str  # a fragment of a JSON object


class Finish(Struct, gc=False):
    """A choice's last event."""

    index: int
    reason: Literal["stop", "length", "tool_calls"]
    stop_string: str | None = None


Event = Text | Reasoning | Call | Arguments | Finish


class Usage(Struct, frozen=True):
    prompt_tokens: int  # each prompt once, however many choices it has
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int  # part of the completion
