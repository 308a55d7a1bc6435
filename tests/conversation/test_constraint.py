"""Whatever a reply's grammar lets a model write parses to what the request asked for."""

import json
import random
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from server.grammar.compiler import Compiler
from tests.conversation.samples import CLOCK, END, HI, WEATHER, reply, summary, tools, translate


class Tree(BaseModel):
    label: Literal["a", "1", "null"]
    children: list[Tree] = Field(max_length=2)


class Planting(BaseModel):
    tree: Tree
    note: str | None
    size: Literal["small", "large"] | None
    code: str = Field(pattern=r"^\d{2}$")
    count: int = Field(1, ge=1, le=9)


NESTING = {"type": "object", "properties": {"inner": {"$ref": "#"}, "ok": {"type": "boolean"}}, "required": ["ok"]}
FUNCTIONS = [
    WEATHER,
    CLOCK,
    {"name": "plant", "parameters": Planting.model_json_schema()},
    {"name": "plant.tree", "parameters": Tree.model_json_schema()},
    {"name": "nest", "parameters": NESTING},
]
SCHEMAS = {function["name"]: function.get("parameters", {"maxProperties": 0}) for function in FUNCTIONS}
ANSWER = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": ANSWER}}
NAMES = ["smollm2", "qwen3", "qwen3_thinking_2507", "qwen3_6", "llama3_2", "mistral_nemo", "mistral_large_4", "gemma4"]
EACH_FORMAT = pytest.mark.parametrize("name", NAMES)


@pytest.fixture(scope="module")
def compiler(byte_folder):
    return Compiler(byte_folder)


@pytest.fixture
def ramble(load, compiler):
    """The parsed replies of a model that picks at random, with a liking for whatever ends a part."""

    def ramble(name, count=30, **fields):
        model, rng = load(name), random.Random(0)
        request = translate(model, messages=HI, **fields)
        start = compiler.compile(request.grammar.lark)
        end = model.prompter.end_token
        phrases = [END, '"', "}", "]", "{", "\n</parameter>", '{"name": "', *request.markup.tags]
        phrases = [model.prompter.encode(phrase, False) for phrase in phrases if phrase]
        for _ in range(count):
            matcher, tokens = start.deep_copy(), []
            while end not in tokens[-1:]:
                allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
                step = rng.choice(phrases)
                if step[0] not in allowed or matcher.validate_tokens(step) < len(step) or rng.random() < 0.2:
                    step = [rng.choice(allowed)]
                assert matcher.consume_tokens(step), matcher.get_error()
                tokens += step + [end] * (matcher.is_stopped() and step != [end])
            events, _ = reply(model, request, tokens)
            thought, text, calls = summary(events)
            assert (events[-1].reason == "tool_calls") == bool(calls), model.prompter.decode(tokens)
            for function, arguments in calls:
                jsonschema.validate(json.loads(arguments), SCHEMAS[function])
            yield thought, text, [function for function, _ in calls]

    return ramble


@EACH_FORMAT
def test_c26_required_calls_fit_schemas_with_references(ramble, name):
    replies = list(ramble(name, tools=tools(*FUNCTIONS), tool_choice="required"))
    assert all(called and not text for _, text, called in replies)
    assert {function for *_, called in replies for function in called} >= {"plant", "plant.tree", "nest"}


@EACH_FORMAT
def test_a_named_function_is_called_once(ramble, name):
    choice = {"type": "function", "function": {"name": "plant"}}
    assert all(called == ["plant"] for *_, called in ramble(name, 10, tools=tools(*FUNCTIONS), tool_choice=choice))


@EACH_FORMAT
def test_strict_functions_leave_the_choice_to_the_model(ramble, name):
    assert {bool(called) for *_, called in ramble(name, tools=tools(*FUNCTIONS, strict=True))} == {False, True}


@EACH_FORMAT
def test_a_reply_is_calls_or_an_answer_that_fits_its_schema(ramble, name):
    replies = list(ramble(name, tools=tools(WEATHER), response_format=FORMAT))
    assert {bool(called) for *_, called in replies} == {False, True}
    for _, text, called in replies:
        if not called:
            jsonschema.validate(json.loads(text), ANSWER)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "mistral_large_4", "gemma4"])
def test_a_schema_applies_after_the_thinking(ramble, name):
    replies = list(ramble(name, response_format=FORMAT))
    assert any(thought for thought, *_ in replies)
    for _, text, _ in replies:
        jsonschema.validate(json.loads(text), ANSWER)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "mistral_large_4", "gemma4"])
def test_an_answer_after_thinking_keeps_the_whitespace_that_its_constraint_asks_for(ramble, name):
    choices = [" yes", "\nno ", "maybe"]
    replies = list(ramble(name, structured_outputs={"choice": choices}))
    assert any(thought for thought, *_ in replies)
    assert {text for _, text, _ in replies} == set(choices)


def test_only_a_strict_function_is_refused_for_a_keyword_that_cannot_be_enforced(load, compiler):
    function = {"name": "f", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}
    compiler.compile(translate(load("qwen3"), messages=HI, tools=tools(function), tool_choice="required").grammar.lark)
    with pytest.raises(Exception, match="uniqueItems"):
        compiler.compile(translate(load("qwen3"), messages=HI, tools=tools(function, strict=True)).grammar.lark)


def test_a_free_choice_needs_no_grammar(load):
    assert translate(load("qwen3"), messages=HI, tools=tools(WEATHER)).grammar is None
