"""/openapi.json. Bodies are parsed off the event loop, out of FastAPI's sight, so their shapes are added here."""

from functools import cache
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from server.body import Fields
from server.dialects import chat, completions, messages, responses, tokens

BODIES: dict[str, type[Fields]] = {
    "/v1/chat/completions": chat.ChatFields,
    "/v1/completions": completions.CompletionFields,
    "/v1/responses": responses.ResponseFields,
    "/v1/messages": messages.MessageFields,
    "/v1/messages/count_tokens": messages.MessageFields,
    "/tokenize": tokens.TokenizeFields,
    "/detokenize": tokens.DetokenizeFields,
}


@cache
def describe(app: FastAPI) -> dict[str, Any]:
    schema = get_openapi(title="Tokenmill", version=app.version, routes=app.routes)
    references, shapes = models_json_schema(
        [(fields, "validation") for fields in BODIES.values()], ref_template="#/components/schemas/{model}"
    )
    for path, operations in schema["paths"].items():
        for operation in operations.values():
            operation["responses"] = {"200": {"description": "The reply."}, "default": {"description": "An error."}}
        if "post" in operations:
            content = {"application/json": {"schema": references[BODIES[path], "validation"]}}
            operations["post"]["requestBody"] = {"required": True, "content": content}
    schemes = {"key": {"type": "http", "scheme": "bearer"}}
    return schema | {
        "components": {"schemas": shapes["$defs"], "securitySchemes": schemes},
        "security": [{"key": []}, {}],
    }
