"""Reads a request's JSON into its dialect's fields, or says which field is wrong."""

import re
from codecs import BOM_UTF8
from functools import cache
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from server import limits
from server.errors import ApiError
from server.model import ServedModel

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


class RequestFields(Fields):
    """A whole body."""

    model: str | None = None

    @classmethod
    @cache
    def names(cls) -> frozenset[str]:
        return frozenset(field.alias or name for name, field in cls.model_fields.items())

    @classmethod
    def parse(cls, body: bytes, model: ServedModel) -> Self:
        try:
            fields = cls.model_validate(_decode(body))
        except ValidationError as error:
            raise explain(error) from error
        model.check_name(fields.model)
        return fields


def _decode(body: bytes) -> Any:
    # Parsed, a body of tiny values takes thirty times its size, and holds up every stream for seconds.
    if body.count(b",") > limits.BODY_COMMAS or sum(map(body.count, (b"[", b"{", b":"))) > limits.BODY_BRACKETS:
        raise ApiError("The request body holds too many JSON values.", status=413)
    # Clients that cut text in the middle of an emoji send half of it again on every turn, so it cannot be an error.
    body = body.removeprefix(BOM_UTF8)
    body = LONE_SURROGATE.sub(lambda match: match[0] if match[1] else rb"\ufffd", body, count=MOST_ESCAPES)
    try:
        return from_json(body)
    except ValueError as error:
        raise ApiError(f"The request body is not valid JSON: {error}.") from error


def explain(error: ValidationError) -> ApiError:
    first = error.errors(include_url=False, include_input=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in first["loc"] if step != "[key]")
    param = "".join(steps).removeprefix(".")
    problem = first["msg"].removeprefix("Value error, ")
    if not param:
        return ApiError(f"Invalid request: {problem}.")
    code = "missing_required_parameter" if first["type"] == "missing" else "invalid_value"
    return ApiError(f"Invalid `{param}`: {problem}.", param, code)
