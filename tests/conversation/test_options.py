"""On every path, an option that would change the reply is honoured or refused by name."""

import asyncio
import json

import pytest

from scheduler.messages import Output, Report, Stats, Submit
from server.dialects import chat, completions, messages, responses
from server.dispatcher import Dispatcher
from server.errors import ApiError
from server.generation import Generation
from server.metrics import Metrics
from tests.conversation.samples import END, HI, named_events, prompt, summary, translate

MESSAGES = "/v1/messages"
GIVEN = {"messages": HI, "input": "Hi"}
EVERY = chat, completions, responses, messages
SCHEMA = {"type": "json_schema", "schema": {"const": 7}}


def ask(model, dialect, fields):
    return translate(model, dialect, **({"prompt": "Hi"} if dialect is completions else GIVEN) | fields)


@pytest.mark.parametrize(
    "dialects, fields, words",
    [
        (EVERY, {"bad_words": ["a"]}, "`bad_words` is not supported"),
        (EVERY, {"mirostat": 2}, "`mirostat`"),
        (EVERY, {"prompt_logprobs": 0}, "`prompt_logprobs`"),
        (EVERY, {"enable_thinking": True}, "`enable_thinking`"),
        (EVERY, {"guided_json": {"type": "object"}, "structured_outputs": {}}, "Use `structured_outputs`"),
        ([chat, completions, responses], {"stop_sequences": ["a"], "stop": []}, "Use `stop`"),
        (EVERY, {"guided_json": {"type": "object"}}, "Use `structured_outputs`"),
        (EVERY, {"repeat_penalty": 1.1}, "Use `repetition_penalty`"),
        ([chat, completions, messages], {"max_output_tokens": 5}, "Use `max_tokens`"),
        ([responses], {"max_tokens": 5}, "Use `max_output_tokens`"),
        ([chat, completions, responses], {"stop_sequences": ["a"]}, "Use `stop`"),
        ([messages], {"stop": "a"}, "Use `stop_sequences`"),
        ([chat, completions, responses], {"system": "Be brief"}, "`system`"),
        ([chat], {"reasoning": {"effort": "low"}}, "Use `reasoning_effort`"),
        ([responses, messages], {"reasoning_effort": "low"}, "`reasoning_effort`"),
        ([responses, messages], {"logprobs": True}, "`logprobs`"),
        ([responses, messages], {"n": 2}, "`n`"),
        ([chat, responses, messages], {"echo": True}, "`echo`"),
        ([responses], {"reasoning": {"mode": "pro"}}, "`reasoning.mode`"),
        ([responses], {"text": {"format": SCHEMA}, "response_format": SCHEMA}, "cannot both"),
        ([messages], {"output_config": {"format": SCHEMA}, "structured_outputs": {"regex": "a"}}, "cannot both"),
        ([messages], {"output_config": {"task_budget": {"total": 9}}}, "task_budget"),
        ([messages], {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
    ],
)
def test_what_a_path_lacks_is_refused(load, dialects, fields, words):
    for dialect in dialects:
        with pytest.raises(ApiError, match=words):
            ask(load("qwen3"), dialect, fields)


def test_neutral_values_and_second_spellings_pass(load):
    fields = {"mirostat": 0, "typical_p": 1, "top_n_sigma": -1, "repeat_penalty": 1, "grammar": "", "bad_words": []}
    fields |= {"max_tokens": 5, "max_output_tokens": 5, "n_predict": 5, "stop": ["a"], "stop_sequences": ["a"]}
    for dialect in EVERY:
        request = ask(load("qwen3"), dialect, fields)
        assert (request.prompts[0].max_tokens, request.stop_strings) == (5, ("a",))
    ask(
        load("qwen3"), messages, {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
    )


@pytest.mark.parametrize("name", ["think", "thinking", "reasoning", "enable_thinking"])
def test_false_turns_thinking_off_under_any_name(load, name):
    model = load("qwen3")
    off = prompt(model, messages=HI, reasoning_effort="none")
    assert [prompt(model, dialect, **GIVEN, **{name: False}) for dialect in (chat, responses, messages)] == [off] * 3
    assert prompt(model, messages=HI, reasoning_effort="low", **{name: False}) == prompt(model, messages=HI) != off


def test_a_tool_s_examples_reach_the_prompt(load):
    tool = {"name": "weather", "input_examples": [{"city": "Oslo"}]}
    assert "Oslo" in prompt(load("qwen3"), messages, messages=HI, tools=[tool])


def test_omitted_thinking_is_left_out(actor):
    fields = {"messages": HI, "thinking": {"type": "adaptive", "display": "omitted"}}
    assert actor.post(MESSAGES, **fields, **actor.says("<think>Hm</think>a"))["content"] == [
        {"type": "text", "text": "a"}
    ]


@pytest.mark.parametrize("format, answer", [(None, "Yes"), (SCHEMA, "7")])
def test_thinking_ends_at_its_budget(actor, format, answer):
    # The actor starts its script again from the longer prompt.
    script = actor.says("Yes" + END + "x" * 20)
    turns = [*HI, {"role": "assistant", "content": "<think>"}]
    fields = {
        "messages": turns,
        "thinking": {"type": "enabled", "budget_tokens": 2},
        "output_config": {"format": format},
    }
    message = actor.post(MESSAGES, **fields, **script)
    thought, text = message["content"]
    assert (thought["thinking"], text["text"], message["stop_reason"]) == ("Ye", answer, "end_turn")
    size = actor.post(f"{MESSAGES}/count_tokens", **fields)["input_tokens"]
    assert message["usage"]["input_tokens"] + message["usage"]["cache_read_input_tokens"] == size
    deltas = [event.get("delta", {}) for event in named_events(actor, MESSAGES, **fields, **script)]
    assert "".join(delta.get("thinking", "") + delta.get("text", "") for delta in deltas) == "Ye" + answer


@pytest.mark.parametrize("group", [1, 2, 3, 100])
@pytest.mark.parametrize("budget", range(1, 12))
def test_a_budget_is_kept_however_tokens_are_grouped(load, budget, group):
    model, commands = load("qwen3"), []
    body = {"messages": HI, "max_tokens": 50, "thinking": {"type": "enabled", "budget_tokens": budget}}
    request, _ = messages.translate(json.dumps(body).encode(), model)
    dispatcher, generation = Dispatcher(commands.extend, Metrics()), Generation(request, model.prompter.vocabulary)

    async def run():
        dispatcher.start(generation)
        for text in ("<think>abcd</think>Yes", "No"):
            id, tokens = commands[-1].id, model.prompter.encode(text + END, False)
            for start in range(0, len(tokens), group):
                output = Output(id, tokens[start : start + group], "stop" if start + group >= len(tokens) else None)
                dispatcher.on_report(Report([], [output], Stats(0, 0, 0, 0, 0, 0), 0))

    asyncio.run(run())
    cut = budget < 6
    assert summary(generation.events) == ("abcd"[: budget - 1], "No" if cut else "Yes", [])
    first, *later = [command for command in commands if isinstance(command, Submit)]
    added = [model.prompter.decode(submit.prompt[len(first.prompt) :]) for submit in later]
    assert added == [f"<think>{'abcd'[: budget - 1]}\n</think>\n\n"] * cut
    assert all(len(submit.prompt) + submit.max_tokens == len(first.prompt) + 50 for submit in later)
    assert generation.ended.is_set()
