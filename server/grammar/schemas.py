"""Rewrites what Pydantic, Zod and their like put in a schema into terms that llguidance can compile."""

import re
from typing import Any

from server.grammar.unions import Schema, Unions

HOLDS_SCHEMAS = ("additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems")
NAMES_SCHEMAS = ("$defs", "definitions", "patternProperties", "properties")
WIDEST_BOUND = 10**18  # generators write out a type's limits, such as those of int64
SAYS_NOTHING: tuple[tuple[str, Any], ...] = (
    ("uniqueItems", False),
    ("propertyNames", {}),
    ("propertyNames", {"type": "string"}),
    *(("format", name) for name in ("binary", "password", "path")),
)
REMARKS = ("deprecated", "discriminator", "example")  # llguidance refuses these beside a recursive reference
ZOD_EMAIL_DOTS = r"^(?!\.)(?!.*\.\.)"  # the format `email` forbids the same
NOT_REGULAR = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\\[bB1-9])")  # looking around or back


def enforceable(schema: Schema, lenient: bool) -> Schema:
    """Whatever fits the result fits the schema. With `lenient`, patterns that cannot be enforced are left out."""
    found: list[tuple[Schema, Any]] = []
    result: Schema = _rewritten(schema, lenient, found)
    if found:
        unions = Unions(result)
        for union, discriminator in found:
            unions.settle(union, discriminator)
    return result


def _rewritten(schema: Any, lenient: bool, unions: list[tuple[Schema, Any]]) -> Any:
    """A copy. Its parts that are a `oneOf` are added to `unions`, each with its discriminator."""
    if isinstance(schema, list):
        return [_rewritten(each, lenient, unions) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get("not") == {}:  # Zod 3's way to say "never"
        return {"enum": []}
    result = {}
    for key, value in schema.items():
        if key in REMARKS or (key, value) in SAYS_NOTHING:
            continue
        if key in HOLDS_SCHEMAS:
            value = _rewritten(value, lenient, unions)
        elif key in NAMES_SCHEMAS and isinstance(value, dict):
            value = {name: _rewritten(each, lenient, unions) for name, each in value.items()}
        elif key in ("minimum", "exclusiveMinimum") and isinstance(value, int | float):
            value = max(value, -WIDEST_BOUND)
        elif key in ("maximum", "exclusiveMaximum") and isinstance(value, int | float):
            value = min(value, WIDEST_BOUND)
        elif key == "pattern" and isinstance(value, str):
            if schema.get("format") == "email" and value.startswith(ZOD_EMAIL_DOTS):
                value = "^" + value.removeprefix(ZOD_EMAIL_DOTS)
            if lenient and NOT_REGULAR.search(value):
                continue
        result[key] = value
    if "oneOf" in result and "anyOf" not in result:
        unions.append((result, schema.get("discriminator", {})))
    return result
