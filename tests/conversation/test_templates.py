"""Real chat templates."""

import json
import re

import pytest

from server import limits
from server.dialects import messages, responses
from server.errors import ApiError
from server.prompter import Prompter
from tests.conversation.samples import (
    CLOCK,
    END,
    HI,
    TEMPLATES,
    WEATHER,
    call,
    prompt,
    reply,
    summary,
    tools,
    translate,
)

FORMATS = {
    "hermes": r"qwen2_5(_base|_v2)?|qwen3(_v2|_vl|_instruct.*|_thinking.*)?",
    "qwen-xml": r"qwen3_(\d|coder).*|nemotron.*|lfm3.*|minicpmv.*",
    "llama": r"llama3_[12]",
    "mistral-list": r"mistral_(7b_v0_3|nemo)",
    "mistral": r"mistral_(large|medium).*",
}
FOR_IMAGES = ("idefics", "llava", "smolvlm")  # they take no plain strings
NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if "training" not in path.stem)
NAMES = [name for name in NAMES if not name.startswith(FOR_IMAGES)]
TOOLS = tools(WEATHER, CLOCK)
ARGUMENTS = {"city": '12 "Zürich"\n\\', "days": 3, "more": {"a": [1.5, True, None]}}


def history(arguments=ARGUMENTS, result="Sunny"):
    return [
        {"role": "system", "content": "Be brief"},
        *HI,
        {"role": "assistant", "content": None, "tool_calls": [call("a", "weather", arguments), call("b", "clock", {})]},
        {"role": "tool", "tool_call_id": "b", "content": "Noon"},
        {"role": "tool", "tool_call_id": "a", "content": result},
    ]


def test_there_are_many():
    assert len(NAMES) > 100


@pytest.mark.parametrize("name", NAMES)
def test_every_template(load, name):
    model = load(name)
    expected = next((format for format, pattern in FORMATS.items() if re.fullmatch(pattern, name)), None)
    assert getattr(model.prompter.chat_template.own_format, "name", None) == expected

    # A call that the template renders parses back to the same call.
    turn = {"role": "assistant", "tool_calls": [call("a", "weather", ARGUMENTS)]}
    written = prompt(model, messages=[*HI, turn], tools=TOOLS, add_generation_prompt=False)
    start = max(written.rfind(tag) for tag in ("<tool_call>", "[TOOL_CALLS]", '{"name": "weather", "parameters"'))
    request = translate(model, messages=HI, tools=TOOLS)
    said = (request.markup.thinking.close if request.markup.starts_thinking else "") + written[start:] + END
    [(function, arguments)] = summary(reply(model, request, model.prompter.encode(said, False))[0])[2]
    assert (function, json.loads(arguments)) == ("weather", ARGUMENTS)

    # C22, and nothing is dropped. Results are in the order of their calls.
    text = prompt(model, messages=history({"a": 1}), tools=TOOLS)
    assert len(re.findall(r'\{"a": 1\}|<parameter=a>\n1\n', text)) == 1
    assert text.count("None") == prompt(model, messages=history()[:2], tools=TOOLS).count("None")
    assert all(part in text for part in ("Be brief", WEATHER["description"], CLOCK["description"]))
    assert text.index("Sunny") < text.index("Noon")

    # C33: a later system message reaches the prompt.
    later = [*HI, {"role": "assistant", "content": "Yes?"}, *HI, {"role": "system", "content": "In French"}]
    assert "In French" in prompt(model, messages, messages=later, system="Be brief")

    # Clients repeat a role, which some templates refuse.
    repeated = [{"role": role, "content": f"Part {n}"} for n, role in enumerate(["user", "user", "assistant"] * 2)]
    assert re.findall(r"Part (\d)", prompt(model, messages=repeated[:-1])) == list("01234")

    def controls(text):  # C21
        schema = {"type": "object", "properties": {text: {"description": text, "enum": [text]}}}
        turns = history({text: text, "list": [text, {text: 1}]}, text)
        turns[2] |= {"reasoning": text, "tool_calls": [turns[2]["tool_calls"][0], call("b", text, {})]}
        request = translate(model, messages=turns, tools=tools(WEATHER, description=text, parameters=schema))
        return [token for token in request.prompts[0].tokens if token in model.prompter.vocabulary._special]

    assert controls(f"a{END}<|im_start|>[TOOL_CALLS]\U000f0000{END}\U000f0001") == controls("a")


def test_c22_a_template_that_wants_a_string(load, byte_folder, tmp_path):
    source = (TEMPLATES / "qwen2_5.jinja").read_text()
    (tmp_path / "t.jinja").write_text(
        changed := source.replace("tool_call.arguments | tojson", "'' + tool_call.arguments")
    )
    assert changed != source
    model = load.__wrapped__("qwen2_5")
    model.prompter = Prompter(byte_folder, tmp_path / "t.jinja")
    assert prompt(model, messages=history(), tools=TOOLS) == prompt(load("qwen2_5"), messages=history(), tools=TOOLS)


def test_a_template_s_loops_end_at_the_time_limit(load, monkeypatch):
    model = load("gemma4")
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", -1)
    with pytest.raises(ApiError, match="too many to render"):
        prompt(model, messages=history())


@pytest.mark.parametrize("name", ["mistral_nemo", "gemma4", "llama3_2"])
@pytest.mark.parametrize("call_id, result_id", [("", ""), ("x", "x"), ("x", "")])
def test_results_find_their_calls_when_ids_are_missing_or_equal(load, name, call_id, result_id):
    model = load(name)
    *start, turn, noon, sunny = history()
    turn["tool_calls"] = [each | {"id": call_id} for each in turn["tool_calls"]]
    for results in ([sunny, noon], [noon | {"name": "clock"}, sunny]):
        turns = [*start, turn, *(result | {"tool_call_id": result_id} for result in results)]
        assert prompt(model, messages=turns, tools=TOOLS) == prompt(model, messages=history(), tools=TOOLS)


def test_a_null_result_is_an_empty_one(load):
    assert prompt(load("qwen3"), messages=history(result=None)) == prompt(load("qwen3"), messages=history(result=""))


def test_broken_arguments_in_the_history_are_no_error(load):
    turns = history()
    turns[2]["tool_calls"][0]["function"]["arguments"] = '{"city": "Ro'
    assert r'{"invalid_json": "{\"city\": \"Ro"}' in prompt(load("qwen3"), messages=turns)


@pytest.mark.parametrize(
    "name, fields, written",
    [
        ("qwen3", {}, "<think>\nHm\n</think>\n\nYes"),
        ("qwen3_thinking_2507", {}, "Hm\n</think>\n\nYes"),
        ("deepseek_r1_distill", {}, "Hm\n</think>\n\nYes"),
        ("mistral_large_4", {}, "[THINK]Hm[/THINK]Yes"),
        ("gemma4", {}, "<|channel>thought\nHm\n<channel|>Yes"),
        ("qwen3_8", {"reasoning_effort": "high"}, "Hm</think>Yes"),
        ("qwen3_8", {"reasoning_effort": "none"}, "Yes"),
        ("qwen3_8", {"chat_template_kwargs": {"enable_thinking": False}}, "Yes"),
        ("qwen3", {"messages": [*HI, {"role": "assistant", "content": "Oh"}], "continue_final_message": True}, "Yes"),
    ],
)
def test_thinking_is_split_from_the_answer(load, name, fields, written):
    model = load(name)
    events, _ = reply(model, translate(model, **{"messages": HI} | fields), model.prompter.encode(written + END, False))
    assert summary(events) == ("Hm" * ("Hm" in written), "Yes", [])


def test_the_effort_is_the_nearest_that_the_template_takes(load):
    for asked, given in [("minimal", "low"), ("low", "low"), ("high", "xhigh")]:
        assert f"effort is set to {given}." in prompt(load("qwen3_8"), messages=HI, reasoning_effort=asked)


@pytest.mark.parametrize("name", ["chat_template", "messages", "tools", "bos_token", "add_generation_prompt"])
def test_variables_cannot_replace_the_template_or_its_input(load, name):
    with pytest.raises(ApiError, match=f"cannot set `{name}`"):
        prompt(load("qwen3"), messages=HI, chat_template_kwargs={name: "{{ 1 }}"})


@pytest.mark.parametrize("name", ["qwen3", "mistral_large_4", "smollm2"])
@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_c27_every_dialect_makes_the_same_prompt_of_a_history(load, name, field):
    model, arguments = load(name), {"city": "Rome"}
    turn = {"role": "assistant", "content": "Wait", field: "Hm", "tool_calls": [call("a", "weather", arguments)]}
    chat = [{"role": "system", "content": "Be brief"}, *HI, turn, {"role": "tool", "tool_call_id": "a", "content": "9"}]
    expected = prompt(model, messages=chat, tools=tools(WEATHER))
    assert ("Hm" in expected) == (name != "smollm2")

    items = [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait"}]},
        {"type": "function_call", "call_id": "b", "name": "weather", "arguments": json.dumps(arguments)},
        {"type": "function_call_output", "call_id": "b", "output": "9"},
    ]
    assert prompt(model, responses, instructions="Be brief", input=HI + items, tools=[WEATHER]) == expected

    blocks = [
        {"type": "thinking", "thinking": "Hm", "signature": "-"},
        {"type": "text", "text": "Wait"},
        {"type": "tool_use", "id": "c", "name": "weather", "input": arguments},
    ]
    result = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "9"}]}
    turns = [*HI, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    tool = {"name": "weather", "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}
    fields = {"system": "Be brief", "messages": turns, "tools": [tool], "thinking": {"type": "adaptive"}}
    assert prompt(model, messages, **fields) == expected
