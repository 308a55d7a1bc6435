"""The one request that every dialect translates to, and the one stream of events that it translates from."""

from typing import Literal

from msgspec import Struct

from scheduler.messages import Sampling
from server.grammar import Grammar


class Prompt(Struct, frozen=True):
    tokens: list[int]
    max_tokens: int
    sampling: Sampling
    text: str | None = None  # as the caller wrote it, if it came as text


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
    caller: int = 0  # which API key sent it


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


class Finish(Struct, gc=False):
    """A choice's last event."""

    index: int
    reason: Literal["stop", "length"]


Event = Text | Finish


class Usage(Struct, frozen=True):
    prompt_tokens: int  # each prompt once, however many choices it has
    cached_tokens: int
    completion_tokens: int
