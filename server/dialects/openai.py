"""What OpenAI's chat and completions APIs share."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

from msgspec import json
from pydantic import Field, model_validator

from server.body import Fields
from server.dialects.sampling import MOST_TOKENS, SamplingFields
from server.errors import ApiError, unsupported
from server.events import Event, Finish, Text, TokenLogprob, Usage
from server.model import ServedModel

LOGPROB_FLOOR = -9999.0


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIFields(SamplingFields):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    best_of: int | None = None
    max_tokens: int | None = Field(None, ge=0, le=MOST_TOKENS)
    max_completion_tokens: int | None = Field(None, ge=0, le=MOST_TOKENS)

    @model_validator(mode="after")
    def _refuse_best_of(self) -> OpenAIFields:
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of")
        return self

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class OpenAIWriter(ABC):
    """The envelope around choices. A subclass says what a choice looks like."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, fields: OpenAIFields, model: ServedModel, choices: int, with_logprobs: bool) -> None:
        self.streamed = fields.stream
        self.choices = choices
        self.with_logprobs = with_logprobs
        self.vocabulary = model.prompter.vocabulary
        self._running_usage = fields.stream_options.continuous_usage_stats
        self._include_usage = fields.stream_options.include_usage or self._running_usage
        self._envelope = {
            "id": self.id_prefix + uuid.uuid4().hex,
            "object": self.chunk_object if fields.stream else self.whole_object,
            "created": int(time.time()),
            "model": model.name,
            "system_fingerprint": model.fingerprint,
        }
        # Every chunk of a stream has the same envelope, so it is encoded once.
        self._before = b"data: " + json.encode(self._envelope).removesuffix(b"}") + b',"choices":['
        self._after = b'],"usage":null}\n\n' if self._include_usage else b"]}\n\n"

    @abstractmethod
    def streamed_choice(self, event: Event) -> dict[str, Any]: ...

    @abstractmethod
    def whole_choice(self, text: Text, others: list[Event], finish: Finish) -> dict[str, Any]:
        """`others` are the choice's events of thinking and calls."""

    def chunk(self, choice: dict[str, Any], usage: Usage | None = None) -> bytes:
        return self._before + json.encode(choice) + (_with(usage) if usage and self._running_usage else self._after)

    def opening(self, usage: Usage) -> bytes:
        return b""

    @cached_property
    def _around_text(self) -> list[tuple[bytes, bytes, bytes]]:
        """For each choice, a chunk of text, parted at the text."""
        chunks = (self.chunk(self.streamed_choice(Text(index, ""))) for index in range(self.choices))
        return [chunk.rpartition(b'""') for chunk in chunks]

    def events(self, events: list[Event], usage_of: Callable[[int], Usage]) -> bytes:
        if self._running_usage:
            return b"".join(self.chunk(self.streamed_choice(event), usage_of(event.index)) for event in events)
        return b"".join(map(self.event, events))

    def event(self, event: Event) -> bytes:
        if type(event) is Text and event.logprobs is None:  # nearly every token
            before, _, after = self._around_text[event.index]
            return before + json.encode(event.text) + after
        return self.chunk(self.streamed_choice(event))

    def closing(self, usage: Usage) -> bytes:
        last = self._before + _with(usage) if self._include_usage else b""
        return last + b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> bytes:
        return b"data: %b\n\n" % json.encode(error_body(error))

    def whole(self, events: list[Event], usage: Usage) -> dict[str, Any]:
        texts: list[list[str]] = [[] for _ in range(self.choices)]
        logprobs: list[list[TokenLogprob]] = [[] for _ in range(self.choices)]
        others: list[list[Event]] = [[] for _ in range(self.choices)]
        choices = {}
        for event in events:
            index = event.index
            if isinstance(event, Text):
                texts[index].append(event.text)
                logprobs[index] += event.logprobs or ()
            elif isinstance(event, Finish):
                text = Text(index, "".join(texts[index]), logprobs[index] if self.with_logprobs else None)
                choices[index] = self.whole_choice(text, others[index], event)
            else:
                others[index].append(event)
        return self._envelope | {"choices": [choices[index] for index in sorted(choices)], "usage": usage_body(usage)}


def finite(logprob: float) -> float:
    """JSON has no infinity or NaN."""
    return logprob if logprob > LOGPROB_FLOOR else LOGPROB_FLOOR


def _with(usage: Usage) -> bytes:
    """The end of a chunk."""
    return b'],"usage":%b}\n\n' % json.encode(usage_body(usage))


def usage_body(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def error_body(error: ApiError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def describe_model(model: ServedModel) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "tokenmill",
        "max_model_len": model.info.context,
    }
