"""What the server and the engine say to each other."""

from typing import Literal

from msgspec import Struct

MAX_TOP_LOGPROBS = 20


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How a sequence's tokens are chosen. The defaults are greedy and change nothing."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # unsigned, 64 bits; the server draws one for a request that names none
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # each token at most once
    stop_tokens: frozenset[int] = frozenset()  # the model's end tokens too, unless they are ignored
    min_tokens: int = 0  # stop tokens cannot be chosen before this many are out
    logprobs: int | None = None  # how many alternatives to report beside each token; None reports nothing


class Submit(Struct, frozen=True, tag=True):
    """One sequence to generate. A request with several prompts or choices sends one for each."""

    id: int
    prompt: list[int]
    max_tokens: int  # 0 only scores the prompt
    sampling: Sampling = Sampling()
    choice: int = 0  # with the seed, selects the sampling noise
    score_prompt: bool = False  # report the prompt's logprobs too, with `sampling.logprobs` alternatives
    cache_scope: bytes = b""  # only sequences of one scope share cached prefixes
    caller: int = 0  # which API key sent it; callers take turns in the queue
    grammar: str | None = None  # what the output must match, in the terms of the engine's maker of constraints


class Abort(Struct, frozen=True, tag=True):
    """Stop a sequence and say no more about it. An id that has already ended is ignored."""

    id: int


class Logprob(Struct, frozen=True, array_like=True, gc=False):
    """A token's log probability under the model itself, before penalties, temperature and filters."""

    value: float
    top: list[tuple[int, float]]  # the likeliest tokens first; the lower id wins a tie


class Output(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """What one step added to a sequence."""

    id: int
    tokens: list[int]
    # After "stop", the last token is the stop token. "complete" has none: the grammar allows nothing more.
    finish: Literal["stop", "length", "complete"] | None = None
    logprobs: list[Logprob] | None = None  # one for each of `tokens`
    # Of the prompt's next tokens, from its second on. They come as they are computed, and end by the first new token.
    prompt_logprobs: list[Logprob] | None = None


class Started(Struct, frozen=True, array_like=True):
    """A sequence left the queue for the first time, at the start of the reported step."""

    id: int
    cached_tokens: int


class Failed(Struct, frozen=True, array_like=True):
    """A sequence ended because its grammar could not be followed, or because the model raised an error on it."""

    id: int
    reason: str
    cause: Literal["grammar", "model"] = "grammar"


class Stats(Struct, frozen=True, array_like=True):
    running: int
    waiting: int
    pages_used: int  # held by sequences; pages that only the prefix cache keeps count as free
    pages_total: int
    kv_tokens: int  # places in the used pages that hold a token
    preemptions: int  # since the start
    drafted: int = 0  # drafts that the model checked, since the start
    accepted: int = 0  # those of them that it kept


class Report(Struct, frozen=True, tag=True):
    """One message a step, for all streams."""

    started: list[Started]
    outputs: list[Output]
    stats: Stats
    seconds: float  # how long the step ran
    failed: list[Failed] = []
