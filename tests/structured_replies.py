"""Samples replies under twenty schemas, in the styles that people and generators write, and validates them.

The tests take one reply for each. For more: python -m tests.structured_replies URL CHOICES
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
from jsonschema import Draft202012Validator


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def array(items, least=1, most=3):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


WORD = {"type": "string", "maxLength": 12}
SMALL = {"type": "integer", "minimum": 0, "maximum": 120}
FLAG = {"type": "boolean"}
NULL = {"type": "null"}
ZOD_INTEGER = {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991}

SCHEMAS = {
    "person": record(name=WORD, age=SMALL, employed=FLAG),
    "free string": record(city={"type": "string"}),
    "enum": record(mood={"enum": ["happy", "très triste", "🙂", 'a "quoted" one', 3, None]}),
    "constant": record(version={"const": {"major": 1, "tags": ["a", "b"]}}, ok=FLAG),
    "zod integer": record(count=ZOD_INTEGER) | {"$schema": "http://json-schema.org/draft-07/schema#"},
    "int64": record(id={"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1}),
    "number range": record(share={"type": "number", "exclusiveMinimum": 0, "maximum": 1.5}),
    "multiple": record(even={"type": "integer", "multipleOf": 2, "minimum": 10, "maximum": 500}),
    "pattern": record(code={"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"}),
    "formats": record(day={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    "string length": {"type": "string", "minLength": 5, "maxLength": 20},
    "array at the top": array(SMALL, 2, 5),
    "tuple": {"type": "array", "prefixItems": [WORD, SMALL, FLAG], "items": False, "minItems": 3},
    "nested": record(team=record(members=array(record(name=WORD), 1, 2))),
    "optional": record(title=WORD, year=SMALL, seen=FLAG) | {"required": ["year"]},
    "nullable": record(note={"anyOf": [WORD, NULL]}, rank={"type": ["integer", "null"], "minimum": 1, "maximum": 9}),
    "tagged union": {"oneOf": [record(kind={"const": "cat"}, lives=SMALL), record(kind={"const": "dog"}, good=FLAG)]},
    "recursive": {
        "$ref": "#/$defs/node",
        "$defs": {"node": record(value=SMALL, next={"anyOf": [{"$ref": "#/$defs/node"}, NULL]})},
    },
    "all of": record(score={"allOf": [SMALL, {"minimum": 50}]}),
    "map": {"type": "object", "additionalProperties": SMALL, "minProperties": 1, "maxProperties": 2},
}


def shaped(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def sample_replies(client, choices, max_tokens, names=tuple(SCHEMAS)):
    """For each schema, the text and finish reason of each choice. All are asked for at once."""

    def ask(name):
        reply = client.chat.completions.create(
            model="",
            messages=[{"role": "user", "content": "Make up a short example in JSON."}],
            response_format=shaped(SCHEMAS[name]),
            n=choices,
            max_tokens=max_tokens,
            temperature=1,
            seed=list(SCHEMAS).index(name),
        )
        return [(choice.message.content, choice.finish_reason) for choice in reply.choices]

    with ThreadPoolExecutor(len(names)) as pool:
        return dict(zip(names, pool.map(ask, names), strict=True))


def valid_and_stopped(replies):
    verdicts = [
        Draft202012Validator(SCHEMAS[name], format_checker=Draft202012Validator.FORMAT_CHECKER).is_valid(
            json.loads(text)
        )
        for name, choices in replies.items()
        for text, reason in choices
        if reason == "stop"
    ]
    return sum(verdicts), len(verdicts)


if __name__ == "__main__":
    sampled = sample_replies(openai.OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="unused"), int(sys.argv[2]), 128)
    valid, stopped = valid_and_stopped(sampled)
    print(f"Of {sum(map(len, sampled.values()))} replies, {stopped} ended with stop, and {valid} of those are valid.")
