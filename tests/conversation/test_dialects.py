"""Each dialect's replies, through the SDKs with strict validation, from a model whose words are known."""

import json
from itertools import groupby

import anthropic
import httpx2
import openai
import pytest

from server.dialects import messages, responses
from server.errors import ApiError
from server.events import Usage
from tests.conversation.samples import CLOCK, HI, TWO_CALLS, WEATHER, named_events, tools
from tests.server.calls import CHAT, both_ways, chunks, refusal
from tests.server.test_conformance import check  # noqa: F401 (a fixture)

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
FLAT_TOOLS = [{"type": "function", **function} for function in (WEATHER, CLOCK)]
CLAUDE_TOOLS = [{"name": "weather", "input_schema": WEATHER["parameters"]}, {"name": "clock", "input_schema": {}}]
CALLS = [("weather", '{"city": "Zürich"}'), ("clock", "{}")]
THINKING = {"type": "enabled", "budget_tokens": 1024}


def test_c23_c27_chat(actor):
    fields = {"model": "actor", "messages": HI, "tools": tools(WEATHER, CLOCK), "n": 2, **actor.says(TWO_CALLS)}
    whole = actor.client.chat.completions.create(**fields)
    with actor.client.chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion()
    for choice in whole.choices + streamed.choices:
        message = choice.message
        assert (message.content, choice.finish_reason) == ("One moment.", "tool_calls")
        assert message.reasoning == message.reasoning_content == "I need both."
        assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == CALLS
    assert len({call.id for choice in whole.choices for call in choice.message.tool_calls}) == 4
    assert whole.usage.completion_tokens_details.reasoning_tokens == 2 * (1 + len("\nI need both.\n"))


def test_logprobs_cover_thinking_and_calls(actor):
    fields = {"messages": HI, "tools": tools(WEATHER, CLOCK), "logprobs": True, **actor.says(TWO_CALLS)}
    entries = both_ways(actor, CHAT, **fields)["choices"][0]["logprobs"]["content"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == TWO_CALLS


@pytest.mark.parametrize(
    "fields, names, reason",
    [
        ({"tool_choice": "none"}, [], "stop"),
        ({"parallel_tool_calls": False}, ["weather"], "tool_calls"),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": tools(CLOCK)}}}, ["clock"], "tool_calls"),
        ({"max_tokens": 70}, ["weather"], "length"),
    ],
)
def test_fewer_calls(actor, fields, names, reason):
    [choice] = actor.post(CHAT, messages=HI, tools=tools(WEATHER, CLOCK), **actor.says(TWO_CALLS), **fields)["choices"]
    assert [call["function"]["name"] for call in choice["message"].get("tool_calls", [])] == names
    assert choice["finish_reason"] == reason


def test_c32_the_events_of_a_response(actor):
    events = named_events(actor, RESPONSES, input="Hi", **actor.says('Ho%s"'))
    order = "created in_progress output_item.added content_part.added output_text.delta output_text.done"
    order += " content_part.done output_item.done completed"
    assert [name.removeprefix("response.") for name, _ in groupby(event["type"] for event in events)] == order.split()
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    [item] = events[-1]["response"]["output"]
    assert all(event["output_index"] == 0 for event in events[2:-1])
    assert all((event["content_index"], event["item_id"]) == (0, item["id"]) for event in events[3:-2])
    assert "".join(event.get("delta", "") for event in events) == item["content"][0]["text"] == 'Ho%s"'


def test_responses(actor):
    fields = {"model": "actor", "input": "Hi", "tools": FLAT_TOOLS, "extra_body": actor.says(TWO_CALLS)}
    with actor.client.responses.stream(**fields) as stream:
        fragments = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        streamed = stream.get_final_response()
    assert "".join(fragments) == CALLS[0][1] + CALLS[1][1]
    for response in (streamed, actor.client.responses.create(**fields)):
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text) == ("I need both.", "One moment.")
        assert [(call.name, call.arguments) for call in calls] == CALLS
    cut = actor.client.responses.create(**fields, max_output_tokens=5)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert named_events(actor, RESPONSES, input="Hi", max_output_tokens=1)[-1]["type"] == "response.incomplete"


def test_replies_agree_with_openais_document(actor, check):  # noqa: F811
    chat = {"messages": HI, "tools": tools(WEATHER, CLOCK), **actor.says(TWO_CALLS)}
    check("CreateChatCompletionResponse", actor.post(CHAT, **chat))
    for chunk in {json.dumps(list(each["choices"][0]["delta"])): each for each in chunks(actor, CHAT, **chat)}.values():
        check("CreateChatCompletionStreamResponse", chunk)
    events = named_events(actor, RESPONSES, input="Hi", tools=FLAT_TOOLS, **actor.says(TWO_CALLS))
    for _, alike in groupby(events, lambda event: event["type"]):
        check("ResponseStreamEvent", next(alike))


def test_messages(actor, claude):
    fields = {"model": "actor", "messages": HI, "tools": CLAUDE_TOOLS, "thinking": THINKING}
    sent = fields | {"max_tokens": 2000, "extra_body": actor.says(TWO_CALLS)}
    client = claude(actor)
    with client.messages.stream(**sent) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, client.messages.create(**sent)):
        thought, text, *calls = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("I need both.", "One moment.", "tool_use")
        assert [(call.name, call.input) for call in calls] == [("weather", {"city": "Zürich"}), ("clock", {})]
        size = message.usage.input_tokens + message.usage.cache_read_input_tokens
        assert size == client.messages.count_tokens(**fields).input_tokens


@pytest.mark.parametrize(
    "fields, text, reason, sequence",
    [
        ({}, "a, b", "end_turn", None),
        ({"stop_sequences": ["x", ", "]}, "a", "stop_sequence", ", "),
        ({"stop_sequences": ["a"]}, "", "stop_sequence", "a"),
        ({"max_tokens": 1}, "a", "max_tokens", None),
        ({"max_tokens": 32_000}, "a, b", "end_turn", None),
    ],
)
def test_how_a_message_ends(actor, fields, text, reason, sequence):
    fields = {"messages": HI, "max_tokens": 9} | actor.says("a, b") | fields
    message, ending = actor.post(MESSAGES, **fields), named_events(actor, MESSAGES, **fields)[-2]["delta"]
    assert message["content"] == [{"type": "text", "text": text}]
    assert ending == {"stop_reason": reason, "stop_sequence": sequence} == {key: message[key] for key in ending}


def test_thinking_that_was_not_asked_for_is_left_out(actor):
    turns = [*HI, {"role": "assistant", "content": "<think>"}]
    assert actor.post(MESSAGES, messages=turns, **actor.says("Hm</think>a"))["content"] == [
        {"type": "text", "text": "a"}
    ]


def test_c33_the_billing_block_does_not_defeat_the_cache(actor):
    def usage(stamp, inline="In French"):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={stamp};"}, {"text": "Be brief. " * 30}]
        turns = [*HI, {"role": "system", "content": inline}]
        return named_events(actor, MESSAGES, system=system, messages=turns, max_tokens=1)[0]["message"]["usage"]

    first, second, longer = usage(1), usage(22), usage(3, "In French!")
    assert first["cache_read_input_tokens"] < 64 < len("Be brief. " * 30) < second["cache_read_input_tokens"]
    assert sum(longer.values()) == sum(second.values()) + 1


def test_the_sdks_raise_when_a_stream_fails(load):
    def failing(dialect):
        _, writer = dialect.translate(json.dumps({"input": "Hi", "messages": HI}).encode(), load("qwen3"))
        stream = writer.opening(Usage(1, 0, 0, 0)) + writer.failure(ApiError("The engine died.", status=503))
        client = httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, content=stream)))
        return {"base_url": "http://127.0.0.1", "api_key": "unused", "http_client": client}

    with pytest.raises(openai.APIError, match="engine died"):
        list(openai.OpenAI(**failing(responses)).responses.create(model="m", input="Hi", stream=True))
    with pytest.raises(anthropic.APIError, match="engine died"):
        list(
            anthropic.Anthropic(**failing(messages)).messages.create(model="m", messages=HI, max_tokens=1, stream=True)
        )


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    "fields, words",
    [
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "`image` is not supported"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result", "content": [IMAGE]}]}]}, "`image`"),
        ({"messages": [{"role": "user", "content": " dog" * 2000}]}, "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "`web_search_20250305`"),
        ({"tool_choice": {"type": "tool", "name": "f"}}, "names `f`"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_anthropics_errors(actor, claude, fields, words):
    with pytest.raises(anthropic.BadRequestError) as raised:
        claude(actor).messages.create(**{"model": "actor", "messages": HI, "max_tokens": 1, "stream": True} | fields)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "invalid_request_error")
    assert words in raised.value.body["error"]["message"]


@pytest.mark.parametrize(
    "path, fields, param",
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]"),
        (RESPONSES, {"input": [{"type": "function_call_output"}]}, "input[0].output"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {"type": "cat"}}}}, "text.format"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": tools(CLOCK, CLOCK)}, "tools"),
        (CHAT, {"tools": tools({"name": "<|im_end|>"})}, "tools[0].function.name"),  # C21
        (CHAT, {"tools": tools(CLOCK, parameters={"type": "string"})}, "tools[0].function"),
        (CHAT, {"tools": tools(CLOCK, parameters={"$ref": "#/nowhere"}, strict=True)}, "tools"),
        (CHAT, {"tools": tools(CLOCK, description="a" * 2_000_000)}, "messages"),
        (CHAT, {"reasoning_effort": "heroic"}, "reasoning_effort"),
        ("/v1/completions", {"prompt": "a", "tools": tools(CLOCK)}, "tools"),
    ],
)
def test_refusals_name_the_field(actor, path, fields, param):
    assert refusal(actor, path, **{"input": "Hi", "messages": HI, "stream": True} | fields)["param"] == param
