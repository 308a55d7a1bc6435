"""Tagged unions, as Pydantic and the OpenAI SDK write them."""

import json
from enum import StrEnum
from typing import Annotated, Literal

import pytest
from openai import pydantic_function_tool
from pydantic import BaseModel, Discriminator, Field, Tag, create_model

from scheduler.constraint import ConstraintError
from server.grammar import rules
from server.grammar.compiler import Compiler
from tests.server.calls import CHAT, HI
from tests.structured_replies import record, shaped


class Colour(StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat", "kitten"] = "cat"
    colour: Literal["black"] = "black"


class WhiteCat(Cat):
    colour: Literal["white"] = "white"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Pack(BaseModel):
    kind: Literal["pack"]
    members: list[Annotated[Dog | Pack, Field(discriminator="kind", description="Who is in it")]]


class Old(BaseModel):
    older: Old | None = Field(deprecated=True)


class Chain(BaseModel):
    next: Annotated[Annotated[str, Tag("end")] | Annotated[Chain, Tag("link")], Discriminator(lambda value: "end")]


def tagged(*values):
    first, second = (create_model(f"M{index}", kind=Literal[value]) for index, value in enumerate(values))
    return by_kind(first | second)


def by_kind(union):
    return Annotated[union, Field(discriminator="kind")]


DOG, WHITE = {"kind": "dog"}, {"kind": "cat", "colour": "white"}
# A type, values that fit it, and values that do not.
UNIONS = {
    "defaults": (by_kind(WhiteCat | Dog), [DOG, WHITE, WHITE | {"kind": "kitten"}], [{}, {"kind": "cow"}]),
    "optional": (by_kind(Cat | Dog) | None, [None, DOG], [{}]),
    "numbers": (tagged(1, 2), [{"kind": 1}, {"kind": 2}], [{"kind": 3}]),
    "flags": (tagged(True, False), [{"kind": True}, {"kind": False}], [{"kind": 1}]),
    "enum": (tagged(*Colour), [{"kind": "red"}], [{"kind": "green"}]),
    "nested": (
        by_kind(Annotated[Cat | WhiteCat, Field(discriminator="colour")] | Dog),
        [WHITE, DOG],
        [{"kind": "cat"}],
    ),
    "recursive": (Pack, [{"kind": "pack", "members": [DOG, {"kind": "pack", "members": []}]}], [DOG]),
    "deprecated": (Old, [{"older": {"older": None}}], [{"older": 1}]),
    "by type": (Chain, [{"next": {"next": "a"}}], [{"next": 1}]),
}


@pytest.fixture(scope="module")
def compiler(folder):
    return Compiler(folder)


@pytest.mark.parametrize("name", UNIONS)
@pytest.mark.parametrize("style", ["plain", "lenient", "sdk"])
def test_a_union_takes_what_pydantic_can_parse(compiler, tokenizer, name, style):
    union, good, bad = UNIONS[name]
    model = create_model("Reply", it=union)
    schema = pydantic_function_tool(model)["function"]["parameters"] if style == "sdk" else model.model_json_schema()
    before = json.dumps(schema)
    start = compiler.compile(f"start: {rules.json_value(schema, lenient=style == 'lenient')}")
    assert json.dumps(schema) == before  # the prompt shows it too
    for value in good + bad:
        trial = start.deep_copy()
        fits = trial.consume_tokens(tokenizer.encode(json.dumps({"it": value})).ids) and trial.is_accepting()
        assert fits == any(value is each for each in good), value


@pytest.mark.parametrize(
    "branches",
    [
        [record(kind={"enum": ["a", "b"]}), record(kind={"const": "b"})],
        [record(kind={"const": "a"}), record(kind={"type": "string"})],
        [record(kind={"const": 1}), record(kind={"const": 1.0})],
        [record(kind={"const": "a"}), {"type": "object"}],
        [record(kind={"const": "a"}), {}],
        [{"type": "integer"}, {"type": "number"}],
        [{"$ref": "#"}, {"type": "null"}],
    ],
)
@pytest.mark.parametrize("more", [{}, {"discriminator": {"propertyName": "kind"}}, {"discriminator": "kind"}])
def test_branches_that_overlap_are_still_refused(compiler, branches, more):
    with pytest.raises(ConstraintError, match="oneOf"):
        compiler.compile(f"start: {rules.json_value({'oneOf': branches} | more)}")


def test_a_union_in_an_answer_and_in_a_strict_function(parrot, tokenizer):
    model = create_model("Reply", it=by_kind(Cat | Dog))
    schema, fields = model.model_json_schema(), {"messages": HI, "logit_bias": {tokenizer.token_to_id("}"): 1}}
    answer = parrot.post(CHAT, **fields, response_format=shaped(schema))["choices"][0]["message"]["content"]
    function = {"name": "f", "parameters": schema, "strict": True}
    called = parrot.post(CHAT, **fields, tools=[{"function": function}], tool_choice="required")["choices"][0]
    for text in (answer, called["message"]["tool_calls"][0]["function"]["arguments"]):
        assert isinstance(model.model_validate_json(text).it, Cat | Dog)
