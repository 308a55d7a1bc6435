"""The fields that give a reply a shape: OpenAI's `response_format` and vLLM's `structured_outputs`."""

from typing import Any, Literal

from pydantic import Field, field_validator
from pydantic_core import from_json

from server import limits
from server.body import Fields
from server.errors import ApiError, unsupported
from server.grammar import Answer, rules

ANY_OBJECT = {"type": "object"}
MOST_CHOICES = limits.GRAMMAR_BYTES // 4  # more could not fit in a grammar


class NamedSchema(Fields):
    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    content: dict[str, Any] | None = Field(None, alias="schema")  # where llama.cpp and the Responses API have it

    def rule(self, param: str) -> str | None:
        schema = self.json_schema.content if self.json_schema else self.content
        if self.type == "json_schema" and schema is None:
            raise ApiError(f"`{param}` has the type `json_schema` but no schema.", param, "missing_required_parameter")
        return None if self.type == "text" else rules.json_value(ANY_OBJECT if schema is None else schema)


class StructuredOutputs(Fields):
    content: dict[str, Any] | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1, max_length=MOST_CHOICES, fail_fast=True)
    grammar: str | None = None
    structural_tag: Any = None
    whitespace_pattern: Any = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False

    @field_validator("content", mode="before")
    @classmethod
    def _schema_or_its_text(cls, schema: Any) -> Any:
        return from_json(schema) if isinstance(schema, str) else schema

    @field_validator("grammar")
    @classmethod
    def _as_rule(cls, grammar: str) -> str:
        return rules.nested(grammar)

    def rules(self) -> dict[str, str]:
        """A rule for each kind of constraint that was given, by its field."""
        for name in ("structural_tag", "whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"):
            if getattr(self, name):
                raise unsupported(f"structured_outputs.{name}")
        found = {
            "json": self.content is not None and rules.json_value(self.content),
            "json_object": self.json_object and rules.json_value(ANY_OBJECT),
            "regex": self.regex is not None and rules.regex(self.regex),
            "choice": self.choice is not None and rules.one_of(self.choice),
            "grammar": self.grammar,
        }
        return {f"structured_outputs.{name}": rule for name, rule in found.items() if rule}


class StructuredFields(Fields):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

    def formats(self) -> dict[str, ResponseFormat | None]:
        """By the field that gives each. A dialect adds its own."""
        return {"response_format": self.response_format}

    def answer(self) -> Answer | None:
        found = self.structured_outputs.rules() if self.structured_outputs else {}
        found |= {param: rule for param, format in self.formats().items() if format and (rule := format.rule(param))}
        if len(found) > 1:
            first, second, *_ = found
            raise ApiError(f"`{first}` and `{second}` cannot both be given.", second)
        return next((Answer(rule, param) for param, rule in found.items()), None)
