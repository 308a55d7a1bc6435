"""The SDKs against the real server and model, whose template knows no functions."""

from typing import Literal

import openai
from pydantic import BaseModel

QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]


class Place(BaseModel):
    city: Literal["Paris", "Rome"]


class Weather(BaseModel):
    """Get the weather."""

    place: Place


def test_chat(server):
    fields = {"model": server.model, "temperature": 0, "tools": [openai.pydantic_function_tool(Weather)]}
    forced = fields | {"messages": QUESTION, "tool_choice": "required", "parallel_tool_calls": False}
    [choice] = server.client.chat.completions.parse(**forced).choices
    [call] = choice.message.tool_calls
    assert (type(call.function.parsed_arguments), choice.finish_reason) == (Weather, "tool_calls")  # C26
    with server.client.chat.completions.stream(**forced) as stream:
        assert stream.get_final_completion().choices[0].message.tool_calls[0].function == call.function

    turns = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    answer = server.client.chat.completions.parse(**fields, messages=turns, tool_choice="none", response_format=Place)
    assert isinstance(answer.choices[0].message.parsed, Place)


def test_responses(server):
    responses, fields = server.client.responses, {"model": server.model, "temperature": 0}
    with responses.stream(**fields, input=CAPITAL) as stream:
        assert "Paris" in stream.get_final_response().output_text

    fields["tools"] = [openai.pydantic_function_tool(Weather)]
    [call] = responses.parse(**fields, input=QUESTION, tool_choice={"type": "function", "name": "Weather"}).output
    assert isinstance(call.parsed_arguments, Weather)
    turns = [*QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}]
    assert isinstance(
        responses.parse(**fields, input=turns, tool_choice="none", text_format=Place).output_parsed, Place
    )


def test_messages(server, claude):
    messages, fields = claude(server).messages, {"model": server.model, "max_tokens": 80}
    fields["extra_body"] = {"temperature": 0}
    with messages.stream(**fields, messages=CAPITAL) as stream:
        assert "Paris" in stream.get_final_text()
    begun = [*CAPITAL, {"role": "assistant", "content": "The capital of France is"}]
    assert messages.create(**fields, messages=begun).content[0].text.startswith(" Paris")

    tools, choice = (
        [{"name": "weather", "input_schema": Weather.model_json_schema()}],
        {"type": "tool", "name": "weather"},
    )
    with messages.stream(**fields, messages=QUESTION, tools=tools, tool_choice=choice) as stream:
        message = stream.get_final_message()
    [call] = message.content
    Weather.model_validate(call.input)
    assert message.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
    turns = [*QUESTION, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    assert isinstance(messages.parse(**fields, messages=turns, output_format=Place).parsed_output, Place)
