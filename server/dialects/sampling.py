"""The fields that say how to generate, and their translation to a request that the engine is sure to accept."""

import hashlib
import secrets
from functools import cache
from typing import Annotated, Any

from msgspec.structs import replace
from pydantic import Field, ValidationError, field_validator, model_validator

from model_runner.settings import StartupError
from scheduler.messages import Sampling
from server import limits
from server.body import Fields, RequestFields, explain
from server.dialects.lacking import refuse_lacking, with_thinking_off
from server.dialects.structured import StructuredFields
from server.errors import ApiError, context_exceeded
from server.events import GenerationRequest, Prompt
from server.grammar import Grammar
from server.model import ServedModel

MOST_TOKENS = 2**31
ANY_SEED = -1  # as clients of llama.cpp and vLLM mean it
NEARLY_ZERO = 1e-5  # a smaller temperature or top_p means greedy, and would only strain float32

StopString = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
Bias = Annotated[float, Field(ge=-100, le=100)]


class Distribution(Fields):
    """What a model's generation config may set, for requests that do not."""

    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)


@cache
def model_defaults(model: ServedModel) -> Distribution:
    config = model.generation_config
    try:
        return Distribution.model_validate(config | {"temperature": 0} if config.get("do_sample") is False else config)
    except ValidationError as error:
        raise StartupError(f"the model's generation config: {explain(error).message}") from error


class SamplingFields(RequestFields, Distribution, StructuredFields):
    n: int = Field(1, ge=1, le=limits.CHOICES)
    seed: int = Field(ANY_SEED, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[int, Bias] = Field({}, max_length=limits.BIASED_TOKENS)
    stop: list[StopString] = Field([], max_length=limits.STOP_STRINGS, fail_fast=True)
    stop_token_ids: list[int] = Field([], max_length=limits.STOP_TOKENS, fail_fast=True)
    min_tokens: int = Field(0, ge=0)
    do_sample: bool = True
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = ""

    @model_validator(mode="before")
    @classmethod
    def _refuse_lacking(cls, data: Any) -> Any:
        if isinstance(data, dict):
            data = with_thinking_off(data, cls.names())
            refuse_lacking(data, cls.names())
        return data

    @field_validator("stop", mode="before", json_schema_input_type=StopString | list[StopString])
    @classmethod
    def _one_stop_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_before_checking(cls, bias: Any) -> Any:
        if isinstance(bias, dict) and len(bias) > limits.BIASED_TOKENS:
            raise ValueError(f"At most {limits.BIASED_TOKENS} tokens can be biased")
        return bias

    def sampling(self, model: ServedModel, logprobs: int | None) -> Sampling:
        model.check_tokens(self.logit_bias, "logit_bias")
        model.check_tokens(self.stop_token_ids, "stop_token_ids")
        # A special token is left out of the text, where a stop string that names it could never be found.
        special = model.prompter.vocabulary.special_tokens
        named = {
            special[stop] for stop in self.stop if special.get(stop, model.info.vocabulary) < model.info.vocabulary
        }
        stop_tokens = frozenset([*self.stop_token_ids, *named, *(() if self.ignore_eos else model.end_tokens)])
        if self.min_tokens and len(stop_tokens) >= model.info.vocabulary:
            raise ApiError("`min_tokens` cannot be met when every token is a stop token.", "min_tokens")
        given = {name: getattr(self, name) for name in self.model_fields_set & Distribution.model_fields.keys()}
        shape = model_defaults(model).model_copy(update=given)
        greedy = min(shape.temperature, shape.top_p) < NEARLY_ZERO or not self.do_sample
        return Sampling(
            temperature=0.0 if greedy else shape.temperature,
            top_k=shape.top_k if not greedy and 0 < shape.top_k < model.info.vocabulary else 0,
            top_p=1.0 if greedy else shape.top_p,
            min_p=0.0 if greedy else shape.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=shape.repetition_penalty,
            logit_bias=tuple(self.logit_bias.items()),
            stop_tokens=stop_tokens,
            min_tokens=self.min_tokens,
            logprobs=logprobs,
        )

    def prompt(
        self, model: ServedModel, sampling: Sampling, tokens: list[int], param: str, max_tokens: int | None
    ) -> Prompt:
        """With no `max_tokens`, the reply may run to the end of the context."""
        if not tokens:
            raise ApiError(f"`{param}` is empty: the model needs at least one token to go on from.", param)
        context, size = model.info.context, len(tokens)
        if size + (1 if max_tokens is None else max_tokens) > context:
            reply = "leaves no room for a reply" if max_tokens is None else f"{max_tokens} more were requested"
            raise context_exceeded(context, param, f"the prompt has {size} tokens and {reply}")
        model.check_tokens(tokens, param)
        max_tokens = context - size if max_tokens is None else max_tokens
        if self.min_tokens > max_tokens:
            raise ApiError(f"`min_tokens` is more than the {max_tokens} tokens that the reply may have.", "min_tokens")
        seed = secrets.randbits(64) if self.seed == ANY_SEED else self.seed % 2**64
        return Prompt(tokens, max_tokens, replace(sampling, seed=seed))

    def request(self, prompts: list[Prompt], grammar: Grammar | None, echo: bool = False) -> GenerationRequest:
        # The engine keeps a copy of the prompt for each choice.
        if (size := self.n * sum(len(prompt.tokens) for prompt in prompts)) > limits.QUEUED_TOKENS:
            raise ApiError(f"The prompt tokens times `n` come to {size}; the limit is {limits.QUEUED_TOKENS}.", "n")
        return GenerationRequest(
            prompts=prompts,
            choices=self.n,
            stop_strings=tuple(stop for stop in self.stop if stop),
            include_stop=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            echo=echo,
            grammar=grammar,
            cache_scope=hashlib.sha256(self.cache_salt.encode()).digest() if self.cache_salt else b"",
        )
