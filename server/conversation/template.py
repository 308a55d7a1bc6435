"""Fits a conversation to a chat template. What the template can do is found by trying it, so there is no flag."""

from functools import cached_property
from typing import Any

from msgspec.structs import replace

from server.conversation.markup import CALL_FORMATS, HERMES, THINKING_TAGS, CallFormat, Markup, ThinkingTags
from server.conversation.parser import ReplyParser
from server.conversation.renderer import Renderer
from server.conversation.rewrites import (
    as_json,
    as_tool,
    functions_as_text,
    number_calls,
    one_call_a_turn,
    results_in_order,
    thinking_apart,
)
from server.conversation.turns import EFFORTS, Conversation, Function, PastCall, Turn, arguments_object, join_turns
from server.errors import ApiError, unsupported
from server.events import Arguments, Call, Event

# Templates' own switches for the thinking of earlier exchanges.
KEEP_THINKING = {"preserve_thinking": True, "keep_past_thinking": True}
KEEP_THINKING |= {"clear_thinking": False, "drop_thinking": False, "truncate_history_thinking": False}

QUESTION = Turn("user", "Probe-question")
PROBE = Function("probe", "Probe-description", {"type": "object", "properties": {"word": {"type": "string"}}})
PROBE_CALL = PastCall("1", "probe", {"word": "it's", "more": {"on": True}})


class ChatTemplate:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer, source = renderer, renderer.source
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

    def _try(self, turns: list[Turn], /, **variables: Any) -> str:
        try:
            return self._renderer.render(self._messages(number_calls(turns)), **variables)
        except ApiError:
            return ""

    def _format_of_probe(self) -> CallFormat | None:
        """The format in which a call that the template writes reads back as the same call."""
        tools = [as_tool(PROBE)]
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

    def render(self, conversation: Conversation) -> tuple[str, Markup]:
        """The prompt, and the markup to expect in the reply."""
        tags, (*earlier, last), tools = self.thinking, conversation.turns, conversation.tools
        begun = last.text.lstrip() if conversation.continue_final else ""
        if tags and begun.startswith(tags.open) and last.role == "assistant" and earlier and not last.calls:
            header = self._text(replace(conversation, turns=earlier, add_generation_prompt=True, continue_final=False))
            text = self._with_thinking_begun(header, begun, tags)
            starts_thinking = tags.close not in begun
            may_think = starts_thinking
        else:
            text = self._text(conversation)
            end = text[-100:].rstrip()
            starts_thinking = bool(tags and not begun and end.endswith(tags.open))
            may_think = bool(tags and not begun and not end.endswith(tags.close))
        format = self.own_format or HERMES
        return text, Markup(tags if may_think else None, starts_thinking, format, tools.callable, tools.parallel)

    def _with_thinking_begun(self, header: str, begun: str, tags: ThinkingTags) -> str:
        """The caller's tags take the place of any that the template wrote. They alone are control tokens."""
        for tag in (tags.close, tags.open):
            if header.rstrip().endswith(tag):
                header = header.rstrip().removesuffix(tag)
        parts = begun.removeprefix(tags.open).split(tags.close, 1)
        return header + tags.open + tags.close.join(self._renderer.as_text(parts))

    def _text(self, conversation: Conversation) -> str:
        turns, functions = results_in_order(number_calls(conversation.turns)), conversation.tools.described
        variables = self._variables(conversation)
        if self.thinking:
            whole = len(turns) - conversation.continue_final
            turns[:whole] = [thinking_apart(turn, self.thinking) for turn in turns[:whole]]
        if conversation.past_thinking is not None:
            self._choose_past_thinking(turns, conversation.past_thinking, variables)
        if not self._knows_developer:
            turns = [replace(turn, role="system") if turn.role == "developer" else turn for turn in turns]
        if not self._knows_repeats:
            turns = join_turns(turns)
        if not self.own_format:
            turns = functions_as_text(turns, functions)
        elif not self._knows_parallel:
            turns = one_call_a_turn(turns)
        return self._renderer.render(
            self._messages(self._place_system_text(turns)),
            tools=list(map(as_tool, functions)) if functions and self.own_format else None,
            add_generation_prompt=conversation.add_generation_prompt and not conversation.continue_final,
            continue_final_message=conversation.continue_final,
            **variables,
        )

    def _choose_past_thinking(self, turns: list[Turn], keep: bool, variables: dict[str, Any]) -> None:
        past = max((place for place, turn in enumerate(turns) if turn.role == "user"), default=0)
        if not keep:
            turns[:past] = [replace(turn, reasoning="") for turn in turns[:past]]
            return
        probe = [QUESTION, Turn("assistant", "Probe-answer", "Probe-thought"), QUESTION]
        if any(turn.reasoning for turn in turns[:past]) and "Probe-thought" not in self._try(probe, **variables):
            what = "This model's chat template drops earlier thinking, so a `reasoning.context` of `all_turns`"
            raise unsupported("reasoning.context", what, instead="auto")

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        if taken := conversation.variables.keys() & self._renderer.reserved:
            raise ApiError(f"`chat_template_kwargs` cannot set `{min(taken)}`.", "chat_template_kwargs")
        variables: dict[str, Any] = dict(KEEP_THINKING) if conversation.past_thinking else {}
        if conversation.effort:
            asked = EFFORTS.index(conversation.effort)
            nearest = min(reversed(self._efforts), key=lambda effort: abs(EFFORTS.index(effort) - asked))
            variables |= {"enable_thinking": conversation.effort != "none", "reasoning_effort": nearest}
        return variables | conversation.variables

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
        for turn in turns:
            message: dict[str, Any] = {"role": turn.role, "content": turn.text}
            if turn.reasoning:
                message["reasoning_content"] = message["reasoning"] = turn.reasoning
            for call in turn.calls:
                arguments = as_json(call.arguments) if self._wants_string else call.arguments
                function = {"name": call.name, "arguments": arguments}
                message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
            if turn.role == "tool":
                message["tool_call_id"] = turn.call_id
            if turn.name:
                message["name"] = turn.name
            messages.append(message)
        return messages
