"""What responses and messages share on the way out: a reply is a row of blocks of thinking, text or one call."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from server.errors import ApiError
from server.events import Arguments, Call, Event, Finish, Reasoning, Text, Usage

Kind = type[Text | Reasoning | Arguments]


@dataclass(slots=True)
class Block:
    kind: Kind
    position: int
    call: Call | None = None
    pieces: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    def __init__(self, streamed: bool) -> None:
        self.streamed = streamed
        self.blocks: list[Block] = []
        self.finish: Finish | None = None
        self._kind: Kind | None = None  # of the open block
        self._pieces: list[str] = []

    @abstractmethod
    def start(self, block: Block) -> bytes: ...

    @abstractmethod
    def delta(self, text: str) -> bytes:
        """More of the latest block. This runs for every token."""

    @abstractmethod
    def stop(self, block: Block) -> bytes: ...

    @abstractmethod
    def body(self, usage: Usage) -> dict[str, Any]:
        """The finished reply."""

    @abstractmethod
    def failure(self, error: ApiError) -> bytes: ...

    def events(self, events: list[Event], usage_of: Callable[[int], Usage]) -> bytes:
        return b"".join(map(self.event, events))

    def event(self, event: Event) -> bytes:
        if type(event) is self._kind:
            self._pieces.append(event.text)
            return self.delta(event.text)
        if isinstance(event, Finish):
            self.finish = event
            empty = b"" if self.blocks else self._open(Block(Text, 0))
            return empty + self.stop(self.blocks[-1])
        if isinstance(event, Call):
            return self._open(Block(Arguments, len(self.blocks), event))
        return self._open(Block(type(event), len(self.blocks))) + self.event(event)

    def _open(self, block: Block) -> bytes:
        ending = self.stop(self.blocks[-1]) if self.blocks else b""
        self.blocks.append(block)
        self._kind, self._pieces = block.kind, block.pieces
        return ending + self.start(block)

    def whole(self, events: list[Event], usage: Usage) -> dict[str, Any]:
        for event in events:
            if type(event) is self._kind:
                self._pieces.append(event.text)
            else:
                self.event(event)
        return self.body(usage)
