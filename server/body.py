"""Reads a request's JSON into its dialect's fields, or says which field is wrong."""

import asyncio
import re
from codecs import BOM_UTF8
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json
from starlette.requests import Request

from server import limits
from server.errors import ApiError

# The group takes what must stay as it is: an escaped backslash, or both halves of a pair.
LONE_SURROGATE = re.compile(rb"\\(?:(\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|ud[89a-f][0-9a-f]{2})", re.IGNORECASE)
MOST_ESCAPES = 500_000  # each match costs 200 bytes; a half pair after this many is refused as bad JSON


class Fields(BaseModel):
    """A JSON object in a request. Null means absent, and unknown keys are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("Input should be a JSON object")
        return {key: value for key, value in data.items() if value is not None}


AnyFields = TypeVar("AnyFields", bound=Fields)


class Intake:
    """One key's bodies on their way to the engine. Each key has its own, so that it can only hold up itself."""

    def __init__(self) -> None:
        self.threads = asyncio.Semaphore(2)
        self._bytes = 0

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        _check_size(int(request.headers.get("content-length", 0)))
        chunks, size = [], 0
        try:
            async for chunk in request.stream():
                chunks.append(chunk)
                size += len(chunk)
                self._bytes += len(chunk)
                _check_size(size)
                if self._bytes > limits.PENDING_BODY_BYTES:
                    raise ApiError("Too many large requests at once. Try again shortly.", code="queue_full", status=429)
            chunks = [b"".join(chunks)]
            yield chunks[0]
        finally:
            self._bytes -= size


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise ApiError(f"The request body is larger than {limits.BODY_BYTES >> 20} MiB.", status=413)


def parse(body: bytes, fields: type[AnyFields]) -> AnyFields:
    # Parsed, a body of tiny values takes thirty times its size, and holds up every stream for seconds.
    if body.count(b",") > limits.BODY_COMMAS or sum(map(body.count, (b"[", b"{", b":"))) > limits.BODY_BRACKETS:
        raise ApiError("The request body holds too many JSON values.", status=413)
    # Clients that cut text in the middle of an emoji send half of it again on every turn, so it cannot be an error.
    body = body.removeprefix(BOM_UTF8)
    body = LONE_SURROGATE.sub(lambda match: match[0] if match[1] else rb"\ufffd", body, count=MOST_ESCAPES)
    try:
        data = from_json(body)
    except ValueError as error:
        raise ApiError(f"The request body is not valid JSON: {error}.") from error
    try:
        return fields.model_validate(data)
    except ValidationError as error:
        raise explain(error) from error


def explain(error: ValidationError) -> ApiError:
    first = error.errors(include_url=False, include_input=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in first["loc"] if step != "[key]")
    param = "".join(steps).removeprefix(".")
    problem = first["msg"].removeprefix("Value error, ")
    if not param:
        return ApiError(f"Invalid request: {problem}.")
    code = "missing_required_parameter" if first["type"] == "missing" else "invalid_value"
    return ApiError(f"Invalid `{param}`: {problem}.", param, code)
