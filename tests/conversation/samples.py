import json
from importlib.metadata import distribution
from pathlib import Path

from scheduler.messages import Output
from server.dialects import chat
from server.events import Arguments, Call, Reasoning, Text
from server.generation import Generation

TEMPLATES = Path(distribution("trl").locate_file("trl/chat_templates"))
END = "<|im_end|>"
HI = [{"role": "user", "content": "Hi"}]
WEATHER = {
    "name": "weather",
    "description": "Get the weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["city"],
    },
}
CLOCK = {"name": "clock", "description": "Tell the time."}
TWO_CALLS = (
    "<think>\nI need both.\n</think>\n\nOne moment.\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
)


def tools(*functions, **more):
    return [{"type": "function", "function": function | more} for function in functions]


def call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def translate(model, dialect=chat, **fields):
    return dialect.translate(json.dumps(fields).encode(), model)[0]


def prompt(model, dialect=chat, **fields):
    return model.prompter.decode(translate(model, dialect, **fields).prompts[0].tokens)


def summary(events):
    """The thinking, the text, and each call's name and arguments."""
    thought, text = ("".join(each.text for each in events if isinstance(each, kind)) for kind in (Reasoning, Text))
    calls = [
        (start.name, "".join(each.text for each in events if isinstance(each, Arguments) and each.number == number))
        for number, start in enumerate(each for each in events if isinstance(each, Call))
    ]
    return thought, text, calls


def reply(model, request, tokens, group=1):
    """The events, and the usage, of a model that says these tokens, `group` of them a step."""
    generation, events = Generation(request, model.prompter.vocabulary), []
    for start in range(0, len(tokens), group):
        output = Output(0, tokens[start : start + group], "stop" if start + group >= len(tokens) else None)
        if generation.choices[0].advance(output, events):
            break
    return events, generation.usage


def named_events(server, path, **body):
    response = server.http.post(path, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    lines = [event.split("\n") for event in response.text.removesuffix("\n\n").split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in lines]
    assert [name for name, _ in lines] == [f"event: {event['type']}" for event in events]
    return events
