"""What a model writes is parsed alike wherever it is cut."""

import json
import random
from itertools import pairwise

import pytest
from msgspec.structs import replace

from server.conversation.markup import HERMES, LLAMA, MISTRAL, MISTRAL_LIST, QWEN_XML, THINKING_TAGS, Markup
from server.conversation.parser import ReplyParser
from server.conversation.turns import Function
from tests.conversation.samples import END, HI, reply, summary, translate

PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "code": {"$ref": "#/$defs/Code"},
}
SCHEMA = {"properties": PROPERTIES, "$defs": {"Code": {"enum": ["1", "2"]}}}
FUNCTIONS = {name: Function(name, "", SCHEMA) for name in "fg"}
NESTED = '{"a":{"b":2}}'
TRICKY = r'{"s": "}</tool_call> \" \\", "n": [1, {}]}'


def hermes(arguments, name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def xml(**values):
    parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def text_only(format, text):
    return format, text, ("", text, [])


def one_call(format, text, arguments):
    return format, text, ("", "", [("f", arguments)])


CASES = [
    one_call(HERMES, hermes(NESTED), NESTED),  # C23
    one_call(HERMES, hermes(TRICKY), TRICKY),
    one_call(HERMES, hermes(json.dumps(NESTED)), NESTED),
    one_call(HERMES, hermes("null"), "{}"),
    one_call(HERMES, hermes('{"s": "a\nb"}'), r'{"s": "a\u000ab"}'),
    one_call(HERMES, '<tool_call>{"arguments": {"n": 1}, "name": "f"}</tool_call>', '{"n": 1}'),
    one_call(HERMES, '<tool_call>{"name": "f"}', "{}"),
    one_call(HERMES, '<tool_call>[{"name": "f", "arguments": {}}]</tool_call>', "{}"),
    one_call(HERMES, '<tool_call>{"name": "f", "arguments": {"n": 1}</tool_call>', '{"n": 1}'),
    one_call(HERMES, '<tool_call>{"name": "f", "arguments": {"s": "cut', '{"s": "cut'),
    (HERMES, f"So:\n{hermes('{}')}\n{hermes(NESTED, 'g')}\nDone.", ("", "So:\nDone.", [("f", "{}"), ("g", NESTED)])),
    (HERMES, f"<think>\nUse {hermes('{}')}\n</think>\n\nNo. ", (f"Use {hermes('{}')}", "No. ", [])),
    (HERMES, "\n<think> a </thin", ("a </thin", "", [])),
    text_only(HERMES, " a < b, and <think> or <tool_call> is a tag.\n<tool_c"),
    text_only(HERMES, hermes("{}", "unknown")),
    one_call(QWEN_XML, xml(), "{}"),
    one_call(QWEN_XML, xml(s=' 1\n"<b>"\n', n=1), r'{"s": " 1\n\"<b>\"\n", "n": 1}'),
    one_call(QWEN_XML, xml(s="", maybe="None", code=1), '{"s": "", "maybe": null, "code": "1"}'),
    one_call(QWEN_XML, xml(maybe="7", n="many", x="['a', True]"), '{"maybe": "7", "n": "many", "x": ["a", true]}'),
    one_call(QWEN_XML, xml(s='"a b"', maybe='"a b"'), r'{"s": "\"a b\"", "maybe": "\"a b\""}'),
    one_call(QWEN_XML, xml(x='["</parameter>"]'), '{"x": ["</parameter>"]}'),
    one_call(QWEN_XML, "<tool_call><function=f><parameter=n>1</parameter></tool_call>", '{"n": 1}'),
    text_only(QWEN_XML, "<tool_call>\n<function=unknown>\n</function>\n</tool_call>"),
    one_call(LLAMA, f' {{"type": "function", "name": "f", "parameters": {NESTED}}}', NESTED),
    (LLAMA, '{"name": "f", "parameters": {}}; {"name": "g", "parameters": {}}', ("", "", [("f", "{}"), ("g", "{}")])),
    *(text_only(LLAMA, text) for text in ('{"name": "Ada", "age": 3}', '{"name": "f"}', " [1] a", '{"a": 1}\n')),
    one_call(MISTRAL_LIST, f'[TOOL_CALLS] [{{"name": "f", "arguments": {NESTED}, "id": "abcdefghi"}}]', NESTED),
    (MISTRAL, f"So[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]g[ARGS]{{}}", ("", "So", [("f", TRICKY), ("g", "{}")])),
]


def parse(markup, text, cuts=()):
    parser, events = ReplyParser(0, markup), []
    for start, end in pairwise([0, *cuts, len(text)]):
        parser.feed(text[start:end], events)
    parser.end("", events)
    return summary(events)


@pytest.mark.parametrize("format, text, expected", CASES)
def test_c23_cut_at_every_place(format, text, expected):
    markup = Markup(THINKING_TAGS[0], False, format, FUNCTIONS)
    for cuts in [(), range(len(text)), *([place] for place in range(len(text)))]:
        assert parse(markup, text, cuts) == expected


def test_damaged_output_is_parsed_alike_however_it_is_cut_and_no_text_is_lost():
    rng = random.Random(0)
    for _ in range(3000):
        format, text, _ = rng.choice(CASES)
        for _ in range(rng.randint(1, 3)):
            other, place = rng.choice(CASES)[1], rng.randrange(len(text) + 1)
            start = rng.randrange(len(other))
            text = text[:place] + other[start : start + rng.choice([0, 1, 12, 99])] + text[place + rng.randrange(4) :]
        markup = Markup(THINKING_TAGS[0], rng.random() < 0.1, format, FUNCTIONS, rng.random() < 0.8)
        whole = parse(markup, text)
        assert parse(markup, text, range(len(text))) == whole, text
        assert parse(markup, text, sorted(rng.choices(range(len(text) + 1), k=5))) == whole, text
        _, said, calls = parse(replace(markup, thinking=None, starts_thinking=False), text)
        assert calls or said == text


def test_arguments_are_passed_on_as_they_come():
    for format, begun in [(HERMES, hermes('{"s": "so far')[:-14]), (QWEN_XML, xml(s="so far")[:-38])]:
        events = []
        ReplyParser(0, Markup(format=format, functions=FUNCTIONS)).feed(begun, events)
        assert summary(events) == ("", "", [("f", '{"s": "so far')])


def test_only_the_first_call_is_kept_unless_calls_may_be_parallel():
    markup = Markup(functions=FUNCTIONS, parallel=False)
    assert parse(markup, hermes(NESTED) + hermes("{}", "g")) == ("", "", [("f", NESTED)])


@pytest.mark.parametrize("group", [1, 2, 7, 100])
def test_stop_strings_wait_for_the_answer(load, group):
    model = load("qwen3")
    tokens = model.prompter.encode(f"<think>a\n\nb</think>\n\nYes\n\nNo{END}", False)
    events, usage = reply(model, translate(model, messages=HI, stop="\n\n"), tokens, group)
    assert (summary(events), events[-1].stop_string) == (("a\n\nb", "Yes", []), "\n\n")
    assert (usage.reasoning_tokens, usage.completion_tokens) == (5, 13)
