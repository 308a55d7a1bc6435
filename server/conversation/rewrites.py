"""Ways to rewrite a conversation into one that a chat template can render."""

import json
from collections import defaultdict
from itertools import count, groupby, product
from typing import Any

from msgspec.structs import replace

from server.conversation.markup import ThinkingTags
from server.conversation.turns import Function, PastCall, Turn, join_turns

INSTRUCTIONS = """You can call these functions:
<tools>
{functions}
</tools>

To call one, write its name and arguments as JSON between these tags:
<tool_call>
{{"name": "function_name", "arguments": {{"parameter": "value"}}}}
</tool_call>
Its result comes back between <tool_response> tags. If you need no function, answer in plain words."""


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def as_tool(function: Function) -> dict[str, Any]:
    fields = {"name": function.name, "description": function.description, "parameters": function.parameters}
    return {"type": "function", "function": fields}


def number_calls(turns: list[Turn]) -> list[Turn]:
    """Gives each call a new id, and each result the id and name of its call.

    Mistral wants nine letters or digits, and a random id would change the reply. Where ids are missing or equal, a
    result answers the first open call that fits the id and the name that it has.
    """
    numbered, numbers, answered = [], count(1), set()
    fitting: dict[tuple[str, str], list[PastCall]] = {}  # last first
    for turn in turns:
        if turn.calls:
            calls = [replace(call, id=f"call{next(numbers):05}") for call in turn.calls]
            latest = defaultdict[tuple[str, str], list[PastCall]](list)
            for given, call in zip(turn.calls[::-1], calls[::-1], strict=True):
                for key in product({given.id, ""}, (given.name, "")):
                    latest[key].append(call)
            fitting |= latest
            turn = replace(turn, calls=calls)
        elif turn.role == "tool":
            if queue := fitting.get((turn.call_id, turn.name or "")) or fitting.get((turn.call_id, "")):
                while len(queue) > 1 and queue[-1].id in answered:
                    queue.pop()
                answered.add(queue[-1].id)
                turn = replace(turn, call_id=queue[-1].id, name=queue[-1].name)
            else:
                turn = replace(turn, call_id="call00000")
        numbered.append(turn)
    return numbered


def results_in_order(turns: list[Turn]) -> list[Turn]:
    """Most templates show no ids, so only its place tells the model which call a result answers."""
    ordered: list[Turn] = []
    for are_results, group in groupby(turns, lambda turn: turn.role == "tool"):
        run = list(group)
        if are_results and ordered:
            places = {call.id: place for place, call in enumerate(ordered[-1].calls)}
            run.sort(key=lambda turn: places.get(turn.call_id, len(places)))
        ordered += run
    return ordered


def one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    split: list[Turn] = []
    waiting: list[PastCall] = []  # last first
    for turn in turns:
        if turn.role != "tool":
            split += [Turn("assistant", calls=[call]) for call in reversed(waiting)]
            waiting = turn.calls[:0:-1]
            turn = replace(turn, calls=turn.calls[:1])
        elif waiting and split[-1].role == "tool":
            split.append(Turn("assistant", calls=[waiting.pop()]))
        split.append(turn)
    return split + [Turn("assistant", calls=[call]) for call in reversed(waiting)]


def functions_as_text(turns: list[Turn], functions: list[Function]) -> list[Turn]:
    """For a template that knows no functions, writes them into the messages in the Hermes format."""
    if not functions and not any(turn.calls or turn.role == "tool" for turn in turns):
        return turns
    written = []
    for turn in turns:
        if turn.role == "tool":
            turn = Turn("user", f"<tool_response>\n{turn.text}\n</tool_response>")
        elif turn.calls:
            calls = [as_json({"name": call.name, "arguments": call.arguments}) for call in turn.calls]
            parts = [turn.text, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            turn = replace(turn, text="\n".join(filter(None, parts)), calls=[])
        written.append(turn)
    if functions:
        listing = "\n".join(as_json(as_tool(function)["function"]) for function in functions)
        written.insert(written[0].role == "system", Turn("system", INSTRUCTIONS.format(functions=listing)))
    return join_turns(written)


def thinking_apart(turn: Turn, tags: ThinkingTags) -> Turn:
    """Some clients keep a reply's thinking in its text. Templates look for its tags there, but would get plain text."""
    if turn.role != "assistant" or not turn.text.lstrip().startswith(tags.open):
        return turn
    thought, closed, answer = turn.text.partition(tags.open)[2].partition(tags.close)
    return replace(turn, text=answer.lstrip(), reasoning=thought.strip() or turn.reasoning) if closed else turn
