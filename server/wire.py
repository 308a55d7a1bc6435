"""The pipe between the two processes: each message is MessagePack, after four bytes that give its length.

The server sends RunnerSettings once and then lists of commands. The engine answers Loaded or LoadFailed once and
then a Report a step.
"""

from itertools import pairwise
from typing import Any

from msgspec import Struct, msgpack
from msgspec.structs import replace

from model_runner.settings import RunnerInfo, RunnerSettings
from scheduler.messages import Abort, Report, Submit

HEADER_BYTES = 4


class Loaded(Struct, frozen=True, tag=True):
    info: RunnerInfo


class LoadFailed(Struct, frozen=True, tag=True):
    reason: str


class Again(Struct, frozen=True, tag=True):
    """Another choice of the Submit before it, so that a prompt crosses the pipe once."""

    id: int
    choice: int


Command = Submit | Again | Abort
ToEngine = RunnerSettings | list[Command]
FromEngine = Loaded | LoadFailed | Report


def abridged(commands: list[Submit | Abort]) -> list[Command]:
    short: list[Command] = [*commands[:1]]
    for before, command in pairwise(commands):
        if isinstance(command, Submit) and isinstance(before, Submit) and _are_alike(before, command):
            short.append(Again(command.id, command.choice))
        else:
            short.append(command)
    return short


def _are_alike(first: Submit, second: Submit) -> bool:
    return first.prompt is second.prompt and replace(first, id=second.id, choice=second.choice) == second


def in_full(commands: list[Command]) -> list[Submit | Abort]:
    full: list[Submit | Abort] = []
    for command in commands:
        full.append(replace(full[-1], id=command.id, choice=command.choice) if isinstance(command, Again) else command)
    return full


def frame(message: ToEngine | FromEngine) -> bytes:
    body = msgpack.encode(message)
    return len(body).to_bytes(HEADER_BYTES) + body


class FrameReader:
    """Turns bytes, however they were cut, back into messages."""

    def __init__(self, message_type: Any) -> None:
        self._decoder = msgpack.Decoder(message_type)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        buffer = self._buffer
        buffer += data
        messages = []
        while len(buffer) >= (end := HEADER_BYTES + int.from_bytes(buffer[:HEADER_BYTES])):
            messages.append(self._decoder.decode(buffer[HEADER_BYTES:end]))
            del buffer[:end]
        return messages
