"""The grammar of a whole reply: free thinking, and then calls or an answer that fit their schemas."""

import json
import re
from collections.abc import Mapping
from typing import Any

from server.conversation.markup import AFTER_NAME, AFTER_THINKING, Markup, ThinkingTags
from server.conversation.turns import Function
from server.conversation.xml_values import Parameter
from server.grammar import Answer, Grammar, rules

GAP = r"/[ \n]{0,4}/"
MOST_COPIED_CHARACTERS = 100_000  # an XML parameter that has a reference needs its own copy of the schema
# With no other keywords than these, an object can be written out one parameter at a time.
FLAT_OBJECT = {"type", "properties", "required", "additionalProperties", "title", "description"}
FLAT_OBJECT |= {"$schema", "$defs", "definitions"}


def reply_grammar(
    markup: Markup, call_required: bool, answer: Answer | None, added_tokens: Mapping[str, int]
) -> Grammar | None:
    strict = any(function.strict for function in markup.functions.values())
    if not (call_required or strict or answer):
        return None
    writer = GrammarWriter(markup, added_tokens)
    param, answer_alone = "tools", None
    if call_required:
        body = writer.calls()
    elif answer and markup.functions:
        body, answer_alone = writer.calls_or(answer.rule), answer.grammar
    elif answer:
        body, param = writer.rule(answer.rule), answer.param
    else:
        body = writer.text_or_calls()
    thought = writer.thought(markup.thinking) if markup.thinking else ""
    return Grammar("\n".join([f"start: {thought}{body}", *writer.lines]), param, answer_alone)


class GrammarWriter:
    """Writes calls just as the model's template would, so that most of their markup is forced and costs no step."""

    def __init__(self, markup: Markup, added_tokens: Mapping[str, int]) -> None:
        self.lines: list[str] = []
        self._markup = markup
        self._format = markup.format
        self._added_tokens = added_tokens

    def rule(self, body: str, kind: str = "r{}") -> str:
        head = kind.format(len(self.lines))
        self.lines.append(f"{head}: {body}")
        return head.removesuffix("[lazy]")

    def thought(self, tags: ThinkingTags) -> str:
        gap = rules.literal(AFTER_THINKING) if self._markup.exact_answer else GAP
        rest = f"{self._text_through(tags.close)} {gap}"
        return f"{rest} " if self._markup.starts_thinking else f"({self._tag(tags.open)} {rest})? "

    def calls(self, opening: str | None = None) -> str:
        format, many = self._format, self._markup.parallel
        call = self.rule(" | ".join(map(self._call, self._markup.functions.values())))
        if not format.open:
            return call
        opening = opening or self._tag(format.open)
        if format.listed:
            return f'{opening} " "? "[" {call}' + f' (", " {call})*' * many + ' "]"'
        if format.close:
            call = f'"\\n" {call} "\\n" {self._tag(format.close)}'
        between = '"\\n"' if format.close else ""
        return f"{opening} {call}" + f" ({between} {self._tag(format.open)} {call})*" * many

    def calls_or(self, answer: str) -> str:
        if self._format.open:
            return f"({self.calls()} | {self.rule(answer)})"
        # A bare call starts as a JSON answer does. Unless it is JSON to the lexer too, its literal start would win.
        key, options = self._format.arguments_key, [self.rule(answer)]
        for function in self._markup.functions.values():
            fields = {"name": {"const": function.name}, key: _moved(_closed(function.parameters), f"/properties/{key}")}
            options.append(self._json(function, _closed({"properties": fields, "required": list(fields)})))
        return f"({' | '.join(options)})"

    def text_or_calls(self) -> str:
        if self._format.open:
            return f"({self._text_without(self._format.open)} | {self.calls(self._text_through(self._format.open))})"
        # Any answer that the parser would not take for a call.
        call_start = r'/\s*\[?\s*\{\s*"(name|type|id|arguments|parameters)"(?s:.*)/'
        text = self.rule(f"{rules.ANY_TEXT} & ~{call_start}", "T{}")
        return f"({text} | {self.calls()})"

    def _tag(self, tag: str) -> str:
        token = next((start for size in range(len(tag), 1, -1) if (start := tag[:size]) in self._added_tokens), "")
        rest = tag.removeprefix(token)
        return " ".join(filter(None, [token and rules.token(self._added_tokens[token]), rest and rules.literal(rest)]))

    def _text_without(self, tag: str) -> str:
        return self.rule(f"{rules.ANY_TEXT} & ~({rules.ANY_TEXT} {rules.literal(tag)} {rules.ANY_TEXT})", "T{}")

    def _text_through(self, tag: str) -> str:
        if tag in self._added_tokens:  # spelled out in other tokens, it would mislead the parser
            return f"{self._text_without(tag)} {self._tag(tag)}"
        return self.rule(f"{rules.ANY_TEXT} {rules.literal(tag)}", "r{}[lazy]")

    def _call(self, function: Function) -> str:
        schema = _closed(function.parameters)
        if self._format.body == "xml":
            parameters = self._xml_parameters(function, schema) or f'{self._json(function, schema)} "\\n"'
            return rules.literal(f"<function={function.name}>\n") + f' {parameters} "</function>"'
        if self._format.body == "named":
            return f"{rules.literal(function.name)} {self._tag(AFTER_NAME)} {self._json(function, schema)}"
        head = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "{self._format.arguments_key}": '
        return f'{rules.literal(head)} {self._json(function, schema)} "}}"'

    def _json(self, function: Function, schema: dict[str, Any]) -> str:
        return self.rule(rules.json_value(schema, lenient=not function.strict))

    def _xml_parameters(self, function: Function, schema: dict[str, Any]) -> str | None:
        """None if the schema is more than a list of parameters. The arguments are then written as one JSON object."""
        properties, required = schema.get("properties", {}), schema.get("required", [])
        flat = schema.keys() <= FLAT_OBJECT and schema.get("additionalProperties") is False and _is_listed(schema)
        if not flat or any(">" in name for name in properties):
            return None
        if sum('"$ref"' in json.dumps(own) for own in properties.values()) * len(str(schema)) > MOST_COPIED_CHARACTERS:
            return None
        parts = []
        for name, own in properties.items():
            if not isinstance(own, dict):
                return None
            parameter = Parameter(schema, name)
            if parameter.is_free_text:
                value = self._text_through("</parameter>")
            elif parameter.is_word:
                value = rules.one_of(f"{word or 'null'}\n</parameter>" for word in parameter.choices)
            else:
                value = f'{self._json(function, _with_root(own, schema))} "\\n</parameter>"'
            opening = rules.literal(f"<parameter={name}>\n")
            parts.append(f'({opening} {value} "\\n")' + "?" * (name not in required))
        return " ".join(parts) or " "


def _is_listed(schema: dict[str, Any]) -> bool:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    return isinstance(properties, dict) and isinstance(required, list) and set(map(str, required)) <= properties.keys()


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A function takes an object, and only the parameters that it lists unless it says otherwise."""
    listed = "properties" in schema and schema.keys() <= FLAT_OBJECT and _is_listed(schema)
    return {"type": "object"} | ({"additionalProperties": False} if listed else {}) | schema


def _with_root(part: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """A part of a schema as a document of its own, in which its references still resolve."""
    if '"$ref"' not in json.dumps(part):
        return part
    return _moved({"allOf": [part], "$defs": {"root": root}}, "/$defs/root")


def _moved(schema: dict[str, Any], pointer: str) -> dict[str, Any]:
    """With references that start from where their root now is."""
    return dict(json.loads(re.sub(r'(?<!\\)"\$ref": "#', rf"\g<0>{pointer}", json.dumps(schema))))
