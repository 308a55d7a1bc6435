"""Fits a conversation to a chat template. What the template can do is found by trying it, so there is no flag."""

import json
from collections.abc import Callable
from functools import cached_property
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from server.conversation.markup import CALL_FORMATS, HERMES, THINKING_TAGS, CallFormat, Markup
from server.conversation.parser import ReplyParser
from server.conversation.turns import EFFORTS, Conversation, Function, PastCall, Turn, arguments_object, join_turns
from server.errors import ApiError
from server.events import Arguments, Call, Event

Render = Callable[..., str]  # takes the messages and the template's variables, and raises ApiError

INSTRUCTIONS = """You can call these functions:
<tools>
{functions}
</tools>

To call one, write its name and arguments as JSON between these tags:
<tool_call>
{{"name": "function_name", "arguments": {{"parameter": "value"}}}}
</tool_call>
Its result comes back between <tool_response> tags. If you need no function, answer in plain words."""

QUESTION = Turn("user", "Probe-question")
PROBE = Function("probe", "Probe-description", {"type": "object", "properties": {"word": {"type": "string"}}})
PROBE_CALL = PastCall("1", "probe", {"word": "it's", "more": {"on": True}})


class ChatTemplate:
    def __init__(self, source: str, render: Render) -> None:
        self._render = render
        self._wants_string = False  # for a past call's arguments
        self.thinking = next((tags for tags in THINKING_TAGS if tags.open in source or tags.close in source), None)
        self._knows_developer = "'developer'" in source or '"developer"' in source
        system, answer = Turn("system", "Probe-system"), Turn("assistant", "Probe-answer")
        self._knows_system = system.text in self._try([system, QUESTION])
        # Older Mistral templates write it into the last turn, and only if that is the user's.
        self._keeps_system = system.text in self._try([system, QUESTION, answer])
        self._knows_later_system = system.text in self._try([Turn("system", "-"), QUESTION, answer, system, QUESTION])
        self._knows_repeats = bool(self._try([QUESTION, QUESTION, answer, answer, QUESTION]))
        self.own_format = self._format_of_probe()
        if not self.own_format:
            self._wants_string = True
            self.own_format = self._format_of_probe()
        self._knows_parallel = bool(self._try([QUESTION, Turn("assistant", calls=[PROBE_CALL] * 2)]))

    def _try(self, turns: list[Turn], **variables: Any) -> str:
        try:
            return self._render(self._messages(turns), **variables)
        except ApiError:
            return ""

    def _format_of_probe(self) -> CallFormat | None:
        """The format in which a call that the template writes reads back as the same call."""
        tools = [_tool(PROBE)]
        if PROBE.description not in self._try([QUESTION], tools=tools):
            return None
        written = self._try([QUESTION, Turn("assistant", calls=[PROBE_CALL])], tools=tools)
        reply = written.rpartition(QUESTION.text)[2]
        header = self._try([QUESTION], tools=tools, add_generation_prompt=True).rpartition(QUESTION.text)[2]
        for format in CALL_FORMATS:
            events: list[Event] = []
            parser = ReplyParser(0, Markup(format=format, functions={PROBE.name: PROBE}))
            parser.end(reply.removeprefix(header), events)
            arguments = "".join(event.text for event in events if isinstance(event, Arguments))
            listed = format.open + "[" in reply.replace(" ", "")
            fits = any(isinstance(event, Call) for event in events) and listed == format.listed
            # The parser forgives arguments that are written inside a string, but a prompt must not have them.
            if fits and arguments_object(arguments) == PROBE_CALL.arguments and '\\"' not in reply:
                return format
        return None

    @cached_property
    def _efforts(self) -> list[str]:
        return [effort for effort in EFFORTS if self._try([QUESTION], reasoning_effort=effort)] or list(EFFORTS)

    def render(self, conversation: Conversation) -> str:
        turns, functions = _results_in_order(conversation.turns), conversation.tools.described
        if not self._knows_developer:
            turns = [replace(turn, role="system") if turn.role == "developer" else turn for turn in turns]
        if not self._knows_repeats:
            turns = join_turns(turns)
        if not self.own_format:
            turns = _functions_as_text(turns, functions)
        elif not self._knows_parallel:
            turns = _one_call_a_turn(turns)
        variables = dict(conversation.variables)
        if conversation.effort:
            asked = EFFORTS.index(conversation.effort)
            nearest = min(reversed(self._efforts), key=lambda effort: abs(EFFORTS.index(effort) - asked))
            variables = {"enable_thinking": conversation.effort != "none", "reasoning_effort": nearest} | variables
        return self._render(
            self._messages(self._place_system_text(turns)),
            tools=list(map(_tool, functions)) if functions and self.own_format else None,
            add_generation_prompt=conversation.add_generation_prompt and not conversation.continue_final,
            continue_final_message=conversation.continue_final,
            **variables,
        )

    def markup(self, conversation: Conversation, prompt: str) -> Markup:
        tags, starts_thinking = self.thinking, False
        if tags and conversation.continue_final:
            begun = conversation.turns[-1].text.lstrip()
            starts_thinking = begun.startswith(tags.open) and tags.close not in begun
            tags = tags if starts_thinking else None
        elif tags:
            end = prompt[-100:].rstrip()
            starts_thinking = end.endswith(tags.open)
            tags = None if end.endswith(tags.close) else tags
        tools = conversation.tools
        return Markup(tags, starts_thinking, self.own_format or HERMES, tools.callable, tools.parallel)

    def _place_system_text(self, turns: list[Turn]) -> list[Turn]:
        """Where the template would refuse or drop a system message, the user says it."""
        may_lead = self._knows_system and (self._keeps_system or turns[-1].role == "user")
        if self._knows_later_system or not any(turn.role == "system" for turn in turns[may_lead:]):
            return turns
        first, *rest = join_turns(turns)
        kept, moved = ([first], rest) if may_lead else ([], [first, *rest])
        return join_turns(kept + [replace(turn, role="user") if turn.role == "system" else turn for turn in moved])

    def _messages(self, turns: list[Turn]) -> list[dict[str, Any]]:
        messages = []
        count = 0
        known: dict[str, tuple[str, str]] = {}
        for turn in turns:
            message: dict[str, Any] = {"role": turn.role, "content": turn.text}
            name = turn.name
            if turn.reasoning:
                message["reasoning_content"] = message["reasoning"] = turn.reasoning
            for call in turn.calls:
                count += 1
                id = f"call{count:05}"  # Mistral wants nine letters or digits, and a random id would change the reply
                known[call.id] = id, call.name
                arguments = _json(call.arguments) if self._wants_string else call.arguments
                function = {"name": call.name, "arguments": arguments}
                message.setdefault("tool_calls", []).append({"id": id, "type": "function", "function": function})
            if turn.role == "tool":
                message["tool_call_id"], name = known.get(turn.call_id, ("call00000", name))
            if name:
                message["name"] = name
            messages.append(message)
        return messages


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _tool(function: Function) -> dict[str, Any]:
    fields = {"name": function.name, "description": function.description, "parameters": function.parameters}
    return {"type": "function", "function": fields}


def _results_in_order(turns: list[Turn]) -> list[Turn]:
    """Most templates show no ids, so only its place tells the model which call a result answers."""
    ordered: list[Turn] = []
    for are_results, group in groupby(turns, lambda turn: turn.role == "tool"):
        run = list(group)
        if are_results and ordered:
            places = {call.id: place for place, call in enumerate(ordered[-1].calls)}
            run.sort(key=lambda turn: places.get(turn.call_id, len(places)))
        ordered += run
    return ordered


def _one_call_a_turn(turns: list[Turn]) -> list[Turn]:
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


def _functions_as_text(turns: list[Turn], functions: list[Function]) -> list[Turn]:
    """For a template that knows no functions, writes them into the messages in the Hermes format."""
    if not functions and not any(turn.calls or turn.role == "tool" for turn in turns):
        return turns
    written = []
    for turn in turns:
        if turn.role == "tool":
            turn = Turn("user", f"<tool_response>\n{turn.text}\n</tool_response>")
        elif turn.calls:
            calls = [_json({"name": call.name, "arguments": call.arguments}) for call in turn.calls]
            parts = [turn.text, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            turn = replace(turn, text="\n".join(filter(None, parts)), calls=[])
        written.append(turn)
    if functions:
        listing = "\n".join(_json(_tool(function)["function"]) for function in functions)
        written.insert(written[0].role == "system", Turn("system", INSTRUCTIONS.format(functions=listing)))
    return join_turns(written)
