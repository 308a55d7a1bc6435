"""Reads text that is still arriving. Each method is a generator that yields while it needs more.

So a parser built on it reads from top to bottom, and cannot depend on where the text was cut.
"""

import re
from collections.abc import Callable, Generator
from functools import cache

type Waits[Result] = Generator[None, None, Result]
Sink = Callable[[str], None]


@cache
def _mark_or_its_start(marks: tuple[str, ...]) -> re.Pattern[str]:
    starts = (re.escape(mark[:size]) + r"\Z" for mark in marks for size in range(1, len(mark)))
    return re.compile("|".join([*map(re.escape, marks), *starts]))


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # not yet read
        self.ended = False
        self.tape: list[str] | None = None  # while set, keeps what is read

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        if self.tape is not None:
            self.tape.append(taken)
        return taken

    def space(self) -> Waits[str]:
        """Reads whitespace. Afterwards there is a character to look at, unless the text has ended."""
        read = []
        while True:
            read.append(self.take(len(self.text) - len(self.text.lstrip())))
            if self.text or self.ended:
                return "".join(read)
            yield

    def accept(self, mark: str) -> Waits[bool]:
        """Reads the mark if it comes next."""
        while len(self.text) < len(mark) and mark.startswith(self.text) and not self.ended:
            yield
        return self.text.startswith(mark) and bool(self.take(len(mark)))

    def expect(self, mark: str) -> Waits[bool]:
        """Reads whitespace, and then the mark if it comes next."""
        yield from self.space()
        return (yield from self.accept(mark))

    def until(self, marks: tuple[str, ...], sink: Sink) -> Waits[bool]:
        """Passes on all that comes before the first of the marks, reads that too, and says whether it came."""
        search = _mark_or_its_start(marks).search
        while True:
            match = search(self.text)
            if match and match[0] in marks:
                sink(self.take(match.start()))
                self.take(len(match[0]))
                return True
            sink(self.take(match.start() if match and not self.ended else len(self.text)))
            if self.ended:
                return False
            yield

    def gather(self, *marks: str) -> Waits[str | None]:
        """All that comes before the first of the marks, or None if none comes."""
        read: list[str] = []
        return "".join(read) if (yield from self.until(marks, read.append)) else None

    def json_value(self, sink: Sink) -> Waits[bool]:
        """Passes on one value and says whether it was whole. A raw line break in a string gets its escape."""
        depth, in_string, escaped = 0, False, False
        while True:
            read: list[str] = []
            whole = None
            for character in self.text:
                if in_string:
                    in_string = escaped or character != '"'
                    if character < " " and not escaped:
                        character = f"\\u{ord(character):04x}"
                    escaped = not escaped and character == "\\"
                elif character == "<" or (not depth and character in ",}]"):  # a tag, or the end of a scalar
                    whole = not depth
                    break
                else:
                    in_string = character == '"'
                    depth += (character in "{[") - (character in "}]")
                read.append(character)
                if not depth and not in_string and character in '"}]':
                    whole = True
                    break
            self.take(len(read))
            sink("".join(read))
            if whole is not None or self.ended:
                return bool(whole)
            yield
