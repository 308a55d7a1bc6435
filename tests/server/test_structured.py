"""Structured output: with the real model where sampling matters, and with the parrot where it does not."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest

from server import limits
from tests.server.calls import CHAT, COMPLETIONS, HI, both_ways, refusal
from tests.structured_replies import SCHEMAS, ZOD_INTEGER, record, sample_replies, shaped, valid_and_stopped


def shaped_text(server, **fields):
    choice = both_ways(server, COMPLETIONS, **{"prompt": "Hi", "max_tokens": 40, "seed": 1} | fields)["choices"][0]
    return choice["text"], choice["finish_reason"]


def test_sampled_replies_fit_their_schemas_and_are_the_same_alone(server):
    replies = sample_replies(server.client, choices=1, max_tokens=48)
    valid, stopped = valid_and_stopped(replies)
    assert valid == stopped >= 15
    drafted = server.metrics()["tokenmill_accepted_tokens_total"]
    for name in ("constant", "person", "recursive"):
        assert sample_replies(server.client, choices=1, max_tokens=48, names=[name]) == {name: replies[name]}
    assert server.metrics()["tokenmill_accepted_tokens_total"] > drafted


def test_the_sdk_parses_into_a_class(server):
    class Answer(pydantic.BaseModel):
        is_animal: bool
        legs: int = pydantic.Field(ge=0, le=8)

    reply = server.client.chat.completions.parse(model=server.model, messages=HI, response_format=Answer, seed=1)
    assert isinstance(reply.choices[0].message.parsed, Answer)


@pytest.mark.parametrize("space", [" ", "\n", "\t", "\n\n", "    "])
def test_c24_whitespace_is_capped(parrot, tokenizer, space):
    """The parrot says nothing but whitespace wherever it may."""
    [token] = tokenizer.encode(space).ids
    schema = record(a={"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 2})
    text, reason = shaped_text(parrot, response_format=shaped(schema), logit_bias={token: 1}, max_tokens=100)
    assert (json.loads(text), reason) == ({"a": [None, None]}, "stop")


def test_c24_a_model_that_likes_whitespace_best_still_ends_its_object(server, tokenizer):
    bias = {tokenizer.encode(text).ids[0]: value for text, value in [(" ", 100), ("\n", 100), ("}", 50)]}
    text, reason = shaped_text(server, response_format={"type": "json_object"}, logit_bias=bias, temperature=0)
    assert (json.loads(text), reason) == ({}, "stop")


@pytest.mark.parametrize(
    "schema",
    [
        ZOD_INTEGER,
        {"type": "integer", "minimum": 10**17, "maximum": 2**64 - 1},
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    ],
)
def test_c25_wide_bounds_compile_and_hold(parrot, tokenizer, schema):
    nine = tokenizer.token_to_id("9")
    text, reason = shaped_text(parrot, response_format=shaped(record(n=schema)), logit_bias={nine: 1})
    assert reason == "stop" and 10**14 < json.loads(text)["n"] <= schema["maximum"]


@pytest.mark.parametrize("bound", [9007199254740991, 1.7976931348623157e308])
def test_c25_wide_bounds_on_fractions(parrot, tokenizer, bound):
    schema = {"type": "number", "minimum": -bound, "maximum": bound}
    text, _ = shaped_text(parrot, response_format=shaped(schema), logit_bias={tokenizer.token_to_id("9"): 1})
    assert 10**14 < float(text) <= bound


@pytest.mark.parametrize(
    ("asked", "pattern"),
    [
        ({"regex": r"\d{3}/[a-c]"}, r"[0-9]{3}/[a-c]"),
        ({"regex": ""}, ""),
        ({"choice": ['a "b"\\\n\x7f é🙂']}, re.escape('a "b"\\\n\x7f é🙂')),
        ({"choice": ["a <|im_end|> b"]}, re.escape("a <|im_end|> b")),
        ({"choice": ["<|endoftext|>"]}, re.escape("<|endoftext|>")),
        ({"grammar": 'start: "a" <|im_start|> "b"'}, "ab"),
        ({"choice": ["yes", "no"]}, "yes|no"),
        ({"json": '{"const": [1]}'}, r"\[\s*1\s*\]"),
        ({"json": {"type": "boolean"}}, "true|false"),
        ({"grammar": 'start: "(" item ")"\nitem: %json {"type": "null"}'}, r"\(null\)"),
        ({"grammar": 'root ::= "x=" digit\ndigit ::= [0-9]'}, "x=[0-9]"),
    ],
)
def test_vllm_s_kinds_of_constraint(parrot, asked, pattern):
    text, reason = shaped_text(parrot, structured_outputs=asked)
    assert re.fullmatch(pattern, text) and reason == "stop"
    assert both_ways(parrot, CHAT, messages=HI, structured_outputs=asked)["choices"][0]["finish_reason"] == "stop"


def test_a_tokenizer_with_byte_fallback_and_fewer_tokens_than_the_model(sentencepiece_parrot):
    assert shaped_text(sentencepiece_parrot, structured_outputs={"choice": ["ab 🙂 a"]}) == ("ab 🙂 a", "stop")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("a", "stop")),
        ({"min_tokens": 2}, ("a1", "stop")),
        ({"min_tokens": 30}, ("a11", "stop")),
        ({"ignore_eos": True}, ("a11", "stop")),
        ({"ignore_eos": True, "max_tokens": 2}, ("a1", "length")),
    ],
)
def test_a_model_that_wants_to_end_may_do_so_only_where_the_grammar_does(server, tokenizer, fields, expected):
    bias = {tokenizer.token_to_id("<|im_end|>"): 100, tokenizer.token_to_id("1"): -100}
    assert shaped_text(server, structured_outputs={"regex": "a1{0,2}"}, logit_bias=bias, **fields) == expected


def test_logprobs_and_an_echo_cover_every_token(parrot):
    fields = {"structured_outputs": {"choice": ["one two"]}, "echo": True, "logprobs": 1}
    [choice] = both_ways(parrot, COMPLETIONS, prompt="Say it: ", **fields)["choices"]
    assert choice["text"] == "".join(choice["logprobs"]["tokens"]) == "Say it: one two"


@pytest.mark.parametrize(
    ("fields", "param", "reason"),
    [
        ({"response_format": {"type": "json_schema"}}, "response_format", "no schema"),
        ({"response_format": {"type": "yaml"}}, "response_format.type", "json_object"),
        ({"response_format": shaped({"type": "thing"})}, "response_format", "thing"),
        ({"response_format": shaped({"type": "array", "uniqueItems": True})}, "response_format", "uniqueItems"),
        ({"response_format": shaped({"$ref": "#/$defs/gone"})}, "response_format", "gone"),
        ({"response_format": shaped(ZOD_INTEGER | {"minimum": 2, "maximum": 1})}, "response_format", "minimum"),
        ({"response_format": shaped({"title": "x" * limits.GRAMMAR_BYTES})}, "response_format", "larger than"),
        ({"response_format": shaped({"title": "x" * 500_000}), "n": 128}, "response_format", "128 choices"),
        ({"structured_outputs": {"regex": "(a"}}, "structured_outputs.regex", "unclosed group"),
        ({"structured_outputs": {"regex": "a\\"}}, "structured_outputs.regex", "regex"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice", "at least 1"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json", "EOF"),
        ({"structured_outputs": {"grammar": "start: nothing"}}, "structured_outputs.grammar", "nothing"),
        ({"structured_outputs": {"grammar": "start: <|nope|>"}}, "structured_outputs.grammar", "nope"),
        ({"structured_outputs": {"grammar": "start: start"}}, "structured_outputs.grammar", "no token"),
        ({"structured_outputs": {"grammar": 'start: a\na[stop="."]: /.*/'}}, "structured_outputs.grammar", "stop="),
        ({"structured_outputs": {"grammar": "root ::= ("}}, "structured_outputs.grammar", "GBNF"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag", "not supported"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.choice", "both"),
    ],
)
def test_a_bad_constraint_is_refused_before_the_stream_starts(parrot, fields, param, reason):
    for path, given in ((CHAT, {"messages": HI}), (COMPLETIONS, {"prompt": "Hi"})):
        error = refusal(parrot, path, stream=True, **given, **fields)
        assert error["param"] == param and reason in error["message"] and "x-guidance" not in error["message"]


def test_beside_tools_the_field_that_is_at_fault_is_blamed(parrot):
    def asking(answer, parameters):
        return {"type": "json_schema", "schema": answer}, [{"name": "f", "parameters": parameters, "strict": True}]

    good, bad, huge = record(), record(a={"type": "thing"}), {"title": "x" * limits.GRAMMAR_BYTES}
    for (format, tools), blamed in [
        (asking(bad, good), None),
        (asking(huge, good), None),
        (asking(good, bad), "tools"),
    ]:
        for path, fields, param in [
            (CHAT, {"response_format": format}, "response_format"),
            ("/v1/responses", {"text": {"format": format}}, "text.format"),
            ("/v1/messages", {"output_config": {"format": format}}, "output_config.format"),
            ("/v1/messages", {"output_format": format}, "output_format"),
        ]:
            response = parrot.http.post(path, json={"messages": HI, "input": "Hi", "tools": tools} | fields)
            assert response.json()["error"]["message"].startswith(f"`{blamed or param}` ")


def test_a_schema_never_makes_the_server_fetch_a_url(parrot):
    schema = {"$ref": f"{parrot.url}/v1/models"}  # its JSON would be a valid schema
    assert refusal(parrot, CHAT, messages=HI, response_format=shaped(schema))["param"] == "response_format"


def test_a_grammar_that_overflows_the_compiler_s_stack_harms_nobody(parrot):
    chain = "start: T0\n" + "".join(f'T{index}: "a" T{index + 1}\n' for index in range(10_000)) + 'T10000: "b"'
    error = refusal(parrot, COMPLETIONS, prompt="Hi", structured_outputs={"grammar": chain})
    assert "nested too deeply" in error["message"]
    assert shaped_text(parrot, structured_outputs={"choice": ["alive"]}) == ("alive", "stop")


def test_a_grammar_that_grows_too_hard_fails_alone(parrot, tokenizer):
    branches = " | ".join(f'x "{index}"' for index in range(3000))
    fields = {"prompt": "Hi", "structured_outputs": {"grammar": f'start: /[ab]/ /[cd]/ y\ny: {branches}\nx: "x" | "z"'}}
    with ThreadPoolExecutor() as pool:
        other = pool.submit(shaped_text, parrot, response_format=shaped(SCHEMAS["constant"]))
        assert refusal(parrot, COMPLETIONS, **fields)["code"] == "grammar_failed"
        assert other.result()[1] == "stop"
    tools = [{"function": {"name": "f"}}]
    error = refusal(parrot, CHAT, messages=HI, tools=tools, logit_bias={tokenizer.token_to_id("a"): 1}, **fields)
    assert (error["code"], error["param"]) == ("grammar_failed", "structured_outputs.grammar")
    last = parrot.http.post(COMPLETIONS, json=fields | {"stream": True}).text.split("\n\n")[-2]
    assert json.loads(last.removeprefix("data: "))["error"]["code"] == "grammar_failed"
