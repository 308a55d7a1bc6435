"""Right-hand sides for a grammar's rules.

llguidance is imported lazily, so that a server which sees no grammar never loads it.
"""

import json
from collections.abc import Iterable
from typing import Any

lazy from llguidance import regex_to_lark
lazy from llguidance.gbnf_to_lark import gbnf_to_lark

from server import limits
from server.grammar.schemas import enforceable

ANY_TEXT = r"/(?s:.*)/"  # matches no special token, so one of those can follow it unambiguously

# Between JSON's own tokens: one space, or a line break and an indent. Without a cap, a model can pad for ever.
JSON_OPTIONS = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,20}"}


def json_value(schema: dict[str, Any], lenient: bool = False) -> str:
    """JSON that fits the schema, which is a document of its own: `#` in a `$ref` means this schema.

    With `lenient`, keywords that cannot be enforced are skipped, not refused.
    """
    options = JSON_OPTIONS | {"lenient": lenient, "coerce_one_of": lenient}
    return "%json " + json.dumps(enforceable(schema, lenient) | {"x-guidance": options})


def regex(pattern: str) -> str:
    return f"/(?:{regex_to_lark(pattern + ')', 'dw')}/"


def literal(text: str) -> str:
    return json.dumps(text)


def one_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(literal, texts))})"


def token(id: int) -> str:
    """The only way to match a special token, or an added one that is spelled like `<tool_call>`."""
    return f"<[{id}]>"


def nested(grammar: str) -> str:
    """A whole grammar, in Lark or llama.cpp's GBNF, whose rules keep their names to themselves."""
    if "::=" in grammar and not any(line.lstrip().startswith(("start:", "start :")) for line in grammar.splitlines()):
        if len(grammar) > limits.GBNF_CHARACTERS:
            raise ValueError(f"A GBNF grammar can have at most {limits.GBNF_CHARACTERS} characters")
        try:
            grammar = gbnf_to_lark(grammar)
        except Exception as error:  # the converter raises the base class
            raise ValueError(f"This is not valid GBNF: {str(error)[:200]}") from error
    return f"%lark {{\n{grammar}\n}}"
