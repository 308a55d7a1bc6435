"""Qwen's XML calls write strings bare and all else as JSON, so only a parameter's schema says what `1` means."""

import ast
import re
import warnings
from typing import Any

from msgspec import json

from server.grammar.unions import follow

TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
STRING_RULES = {"pattern", "format", "minLength", "maxLength", "allOf", "oneOf", "not", "if"}
WORD = re.compile(r"\w[^<\n]*")
LONGEST_PYTHON_VALUE = 20_000  # Python's parser is slow, and runs on the event loop


class Parameter:
    def __init__(self, root: dict[str, Any], name: str) -> None:
        self.types: set[str] = set()  # empty if the schema does not say
        self.choices: list[Any] = []  # from `enum` and `const`
        self._any_string = self._has_rules = False
        properties = root.get("properties")
        pending, seen = [properties.get(name) if isinstance(properties, dict) else None], set()
        while pending:
            schema = pending.pop()
            if isinstance(schema, dict) and id(schema) not in seen:
                seen.add(id(schema))
                self._add(schema)
                pending += [branch for key in ("anyOf", "oneOf", "allOf") for branch in _as_list(schema.get(key))]
                if isinstance(pointer := schema.get("$ref"), str):
                    pending.append(follow(root, pointer))

    def _add(self, schema: dict[str, Any]) -> None:
        choices = [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))
        types = {"number" if name == "integer" else str(name) for name in _as_list(schema.get("type"))}
        self.choices += choices
        self.types |= set(map(_type_of, choices)) or types
        self._any_string |= "string" in types and not choices
        self._has_rules |= not STRING_RULES.isdisjoint(schema)

    @property
    def is_free_text(self) -> bool:
        return self._any_string and self.types <= {"string", "null"} and not self._has_rules and not self.choices

    @property
    def is_word(self) -> bool:
        """One of some strings, none of which could be misread when bare."""
        if self._any_string or self._has_rules or not self.choices or not self.types <= {"string", "null"}:
            return False
        return all(each is None or (WORD.fullmatch(each) and self.read(each) == each) for each in self.choices)

    def read(self, text: str) -> Any:
        """The value that the text stands for: the text itself, if it reads as nothing that the schema allows."""
        try:
            value = json.decode(text)
        except ValueError, RecursionError:
            value = _python_value(text)
        if self.is_free_text and value is not None:  # it is written bare, so any quotes are its own
            return text
        return value if not self.types or _type_of(value) in self.types else text


def _python_value(text: str) -> Any:
    """Some templates teach the model to write `True`, `None` and `['a']`."""
    word = text.strip()
    if len(word) > LONGEST_PYTHON_VALUE or not (word in ("True", "False", "None") or word.startswith(("[", "{"))):
        return text
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.decode(json.encode(ast.literal_eval(word)))
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        return text


def _type_of(value: Any) -> str:
    return TYPE_NAMES.get(type(value), "null")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
