"""Splits what a model writes into thinking, text and function calls, as it arrives."""

import secrets
from typing import Any

from msgspec import json

from server.conversation.markup import AFTER_NAME, AFTER_THINKING, Markup, ThinkingTags
from server.conversation.scanner import Scanner, Waits
from server.conversation.xml_values import Parameter
from server.events import Arguments, Call, Event, Reasoning, Text

ARGUMENT_KEYS = ("arguments", "parameters")
VALUE_ENDS = ("\n</parameter>", "</parameter>")


class ReplyParser:
    """Whitespace around thinking and calls is markup too. What only looks like a call stays text, exactly."""

    def __init__(self, index: int, markup: Markup) -> None:
        self.thinking = markup.starts_thinking
        self.reasoning_tokens = 0
        self.calls = 0  # that have begun
        self.called = False  # the latest call is whole
        self._index = index
        self._markup = markup
        self._before_answer = False
        self._has_text = False
        self._space: list[str] = []  # held, since a tag may follow it
        self._events: list[Event] = []
        self._scanner = Scanner()
        self._reader = self._reply()

    def feed(self, text: str, events: list[Event]) -> None:
        """Takes one token's text."""
        self._events = events
        self._scanner.text += text
        next(self._reader)
        self.reasoning_tokens += self.thinking

    def end(self, text: str, events: list[Event]) -> None:
        self._events = events
        self._scanner.text += text
        self._scanner.ended = True
        next(self._reader, None)

    def may_stop_at(self, piece: bytes) -> bool:
        """Stop strings are meant for the answer."""
        return not self.thinking and not (self._before_answer and piece.isspace())

    def _reply(self) -> Waits[None]:
        scanner, markup = self._scanner, self._markup
        if markup.thinking:
            yield from self._thought(markup.thinking)
        if markup.functions and markup.format.open:
            while (yield from scanner.until((markup.format.open,), self._say)):
                yield from self._calls_after(markup.format.open)
        elif markup.functions:
            yield from self._calls_after("")
        while True:
            if text := scanner.take(len(scanner.text)):
                self._say(text)
            if scanner.ended:
                break
            yield
        if self._space and not self.calls:
            self._events.append(Text(self._index, "".join(self._space)))

    def _thought(self, tags: ThinkingTags) -> Waits[None]:
        scanner = self._scanner
        space = yield from scanner.space()
        if not (yield from scanner.accept(tags.open)) and not self.thinking:
            scanner.text = space + scanner.text
            return
        self.thinking = True
        yield from scanner.space()
        yield from scanner.until((tags.close,), self._think)
        self.thinking, self._before_answer, self._space = False, True, []
        if self._markup.exact_answer:
            yield from scanner.accept(AFTER_THINKING)
        else:
            yield from scanner.space()
        self._before_answer = False

    def _think(self, text: str) -> None:
        if text := self._hold_space(text):
            self._events.append(Reasoning(self._index, text))

    def _say(self, text: str) -> None:
        if text := self._hold_space(text):
            self._has_text = True
            self._events.append(Text(self._index, text))

    def _hold_space(self, text: str) -> str:
        shown = text.rstrip()
        tail = text[len(shown) :]
        if shown and self._space:
            shown, self._space = "".join(self._space) + shown, []
        if tail:
            self._space.append(tail)
        return shown

    def _calls_after(self, opening: str) -> Waits[None]:
        scanner, format = self._scanner, self._markup.format
        scanner.tape = [opening]  # until a function's name shows that this is a call
        read = {"json": self._json_calls, "xml": self._xml_call, "named": self._named_call}[format.body]
        yield from read()
        if scanner.tape is None:
            yield from scanner.expect(format.close)
            yield from scanner.space()
        else:
            text, scanner.tape = "".join(scanner.tape), None
            self._say(text)

    def _start_call(self, name: str) -> None:
        self._scanner.tape = None
        self._space = ["\n"] if self._has_text else []  # parts the text before calls from any after them
        self.calls += 1
        if self._wanted:
            self.called = False
            self._events.append(Call(self._index, self.calls - 1, "call_" + secrets.token_hex(12), name))

    @property
    def _wanted(self) -> bool:
        return self._markup.parallel or self.calls == 1

    def _argue(self, text: str) -> None:
        if text and self._wanted:
            self._events.append(Arguments(self._index, self.calls - 1, text))

    def _arguments(self) -> Waits[None]:
        yield from self._scanner.space()
        if self._scanner.text.startswith("{"):
            self.called |= yield from self._scanner.json_value(self._argue)
        else:
            self._whole_arguments((yield from self._raw_value()))

    def _whole_arguments(self, raw: str | None) -> None:
        if raw is not None:
            value = _decode(raw)  # some models write the object inside a string
            self._argue("{}" if raw.strip() in ("", '""', "null") else value if isinstance(value, str) else raw)
            self.called = True

    def _raw_value(self) -> Waits[str | None]:
        read: list[str] = []
        yield from self._scanner.space()
        return "".join(read) if (yield from self._scanner.json_value(read.append)) else None

    def _json_calls(self) -> Waits[None]:
        scanner = self._scanner
        listed = yield from scanner.expect("[")
        while (yield from self._json_call()):
            for separator in (",", ";", "]") if listed else (",", ";"):
                yield from scanner.expect(separator)
            yield from scanner.space()
            if not scanner.text.startswith("{"):
                return
            scanner.tape = []

    def _json_call(self) -> Waits[bool]:
        scanner = self._scanner
        if not (yield from scanner.expect("{")):
            return False
        name, early_arguments, started = "", None, False
        while (yield from scanner.expect('"')):
            key = yield from scanner.gather('"')
            if not (started or key in ("name", "type", "id", *ARGUMENT_KEYS)) or not (yield from scanner.expect(":")):
                return started
            if key in ARGUMENT_KEYS and name and not started:
                started = True
                self._start_call(name)
                yield from self._arguments()
            elif (raw := (yield from self._raw_value())) is None:
                return started
            elif key in ARGUMENT_KEYS:
                early_arguments = raw
            elif key == "name" and not started:
                name = _decode(raw)
                if not isinstance(name, str) or name not in self._markup.functions:
                    return False
            if not (yield from scanner.expect(",")):
                break
        closed = yield from scanner.expect("}")
        # With no tag before it, an object that has only a name is more likely an answer.
        if closed and name and not started and (early_arguments or self._markup.format.open):
            started = True
            self._start_call(name)
            self._whole_arguments(early_arguments or "{}")
        return started

    def _named_call(self) -> Waits[None]:
        name = ((yield from self._scanner.gather(AFTER_NAME)) or "").strip()
        if name in self._markup.functions:
            self._start_call(name)
            yield from self._arguments()

    def _xml_call(self) -> Waits[None]:
        scanner = self._scanner
        if not (yield from scanner.expect("<function=")):
            return
        function = self._markup.functions.get((yield from scanner.gather(">")) or "")
        if not function:
            return
        self._start_call(function.name)
        yield from scanner.space()
        if scanner.text.startswith("{"):
            yield from self._arguments()
            yield from scanner.expect("</function>")
            return
        self._argue("{")
        comma = ""
        while (yield from scanner.expect("<parameter=")) and (name := (yield from scanner.gather(">"))) is not None:
            self._argue(f"{comma}{_encode(name)}: ")
            comma = ", "
            yield from scanner.accept("\n")
            if not (yield from self._xml_value(Parameter(function.parameters, name))):
                return
        if (yield from scanner.expect("</function>")) or (yield from scanner.accept(self._markup.format.close)):
            self._argue("}")
            self.called = True

    def _xml_value(self, parameter: Parameter) -> Waits[bool]:
        scanner = self._scanner
        if parameter.is_free_text and "null" not in parameter.types:
            self._argue('"')
            whole = yield from scanner.until(VALUE_ENDS, lambda text: self._argue(_encode(text)[1:-1]))
            self._argue('"' * whole)
            return whole
        tape: list[str] = []
        scanner.tape = tape
        yield from scanner.space()
        if not parameter.is_free_text and scanner.text.startswith(("{", "[", '"')):
            yield from scanner.json_value(lambda _: None)  # its strings may quote the closing tag
        whole = yield from scanner.until(VALUE_ENDS, lambda _: None)
        scanner.tape = None
        if whole:
            text = "".join(tape).removesuffix("</parameter>").removesuffix("\n")
            self._argue(_encode(parameter.read(text)))
        return whole


def _encode(value: Any) -> str:
    return json.format(json.encode(value), indent=0).decode()


def _decode(text: str) -> Any:
    try:
        return json.decode(text)
    except ValueError, RecursionError:
        return None
