"""Right-hand sides for a grammar's rules. Whatever a caller wrote stays inside its own quotes or braces."""

import json
from collections.abc import Iterable
from typing import Any

from llguidance import regex_to_lark

ANY_TEXT = r"/(?s:.*)/"  # matches no special token, so one of those can follow it unambiguously

# Between JSON's own tokens: one space, or a line break and an indent. Without a cap, a model can pad for ever.
JSON_OPTIONS = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,40}"}


def json_value(schema: dict[str, Any]) -> str:
    """JSON that fits the schema, which is a document of its own: `#` in a `$ref` means this schema."""
    return "%json " + json.dumps(schema | {"x-guidance": JSON_OPTIONS})


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(literal, texts))})"


def token(id: int) -> str:
    """The only way to match a special token, or an added one that is spelled like `<tool_call>`."""
    return f"<[{id}]>"


def nested(grammar: str) -> str:
    """A whole grammar, in Lark or llama.cpp's GBNF, whose rules keep their names to themselves."""
    return f"%lark {{\n{grammar}\n}}"
