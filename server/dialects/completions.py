"""/v1/completions"""

from typing import Annotated, Any

from msgspec import Raw, json
from msgspec.structs import replace
from pydantic import Field, PlainValidator, field_validator

from scheduler.messages import MAX_TOP_LOGPROBS
from server import limits
from server.dialects.openai import OpenAIFields, OpenAIWriter, finite
from server.errors import ApiError, unsupported
from server.events import Event, Finish, GenerationRequest, Prompt, Text, TokenLogprob
from server.model import ServedModel

DEFAULT_MAX_TOKENS = 16

Batch = list[str | list[int]]


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value))


def _as_batch(value: Any) -> list[str | list[int]]:
    if _is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(_is_prompt, value)):
        return value
    raise ValueError("Input should be a string, a list of token ids, or a list of either")


class CompletionFields(OpenAIFields):
    prompts: Annotated[Batch, PlainValidator(_as_batch, json_schema_input_type=str | list[int] | Batch)] = Field(
        alias="prompt"
    )
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    top_logprobs: int = 0  # a chat's field, which may only repeat `logprobs`
    echo: bool = False
    add_special_tokens: bool = True
    llama_limit: Any = Field(None, validation_alias="n_predict")  # only its -1, which lifts the default, is read

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_not_zero(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs


class CompletionWriter(OpenAIWriter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def streamed_choice(self, event: Event) -> dict[str, Any]:
        if isinstance(event, Finish):
            return {"index": event.index, "text": "", "logprobs": None, "finish_reason": event.reason}
        assert isinstance(event, Text)  # a completion has no markup
        logprobs = None if event.logprobs is None else self._logprobs(event.logprobs)
        return {"index": event.index, "text": event.text, "logprobs": logprobs, "finish_reason": None}

    def whole_choice(self, text: Text, others: list[Event], finish: Finish) -> dict[str, Any]:
        return self.streamed_choice(text) | {"finish_reason": finish.reason}

    def _logprobs(self, entries: list[TokenLogprob]) -> dict[str, Any]:
        return {
            "tokens": [self.vocabulary.name_of(entry.token) for entry in entries],
            "token_logprobs": [None if entry.value is None else finite(entry.value) for entry in entries],
            "top_logprobs": [self._alternatives(entry) for entry in entries],
            "text_offset": [entry.offset for entry in entries],
        }

    def _alternatives(self, entry: TokenLogprob) -> Raw | None:
        """The likeliest tokens and, as from OpenAI, the chosen one. Of two that read alike, the likelier stays."""
        if entry.value is None:
            return None
        alternatives: dict[str, float] = {}
        for token, value in (*entry.top, (entry.token, entry.value)):
            alternatives.setdefault(self.vocabulary.name_of(token), finite(value))
        return Raw(json.encode(alternatives))  # or one call would encode them all, and hold up every stream meanwhile


def translate(body: bytes, model: ServedModel) -> tuple[GenerationRequest, CompletionWriter]:
    fields = CompletionFields.parse(body, model)
    if fields.top_logprobs not in (0, fields.logprobs):
        raise unsupported("top_logprobs", instead="logprobs")
    if (count := len(fields.prompts) * fields.n) > limits.SEQUENCES:
        raise ApiError(f"The number of prompts times `n` is {count}; the limit is {limits.SEQUENCES}.", "prompt")
    sampling = fields.sampling(model, fields.logprobs)
    prompts = []
    for given in fields.prompts:
        tokens = model.encode(given, fields.add_special_tokens, must_fit=True) if isinstance(given, str) else given
        max_tokens = fields.token_limit
        default = max(DEFAULT_MAX_TOKENS, fields.min_tokens)
        if max_tokens is None and fields.llama_limit != -1 and len(tokens) + default <= model.info.context:
            max_tokens = default
        prompts.append(fields.prompt(model, sampling, tokens, "prompt", max_tokens))
    if fields.echo:
        prompts = _with_texts(prompts, fields, model)
    answer = fields.answer()
    request = fields.request(prompts, answer.grammar if answer else None, fields.echo)
    return request, CompletionWriter(fields, model, request.sequences, fields.logprobs is not None)


def _with_texts(prompts: list[Prompt], fields: CompletionFields, model: ServedModel) -> list[Prompt]:
    """Spells each prompt for its echo: here, so that it is done once for all choices, and off the event loop."""
    if fields.logprobs is not None:
        count = sum(len(prompt.tokens) for prompt in prompts) * fields.n * (fields.logprobs + 1)
        if count > limits.ECHOED_LOGPROBS:
            raise ApiError(f"`echo` would return {count} logprobs; the limit is {limits.ECHOED_LOGPROBS}.", "logprobs")
    echoed, characters = [], 0
    for prompt, given in zip(prompts, fields.prompts, strict=True):
        spelled = b"".join(map(model.prompter.vocabulary.bytes_of, prompt.tokens)).decode(errors="replace")
        text = given if isinstance(given, str) else spelled
        characters += len(text) * fields.n
        if characters > limits.ECHOED_CHARACTERS:
            raise ApiError(f"`echo` would return over {limits.ECHOED_CHARACTERS} characters.", "echo")
        echoed.append(replace(prompt, text=text, text_start=max(0, spelled.find(text))))
    return echoed
