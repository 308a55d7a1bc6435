"""The pipe between the two processes: each message is MessagePack, after four bytes that give its length.

The server sends RunnerSettings once and then lists of commands. The engine answers Loaded or LoadFailed once and
then a Report a step.
"""

from typing import Any

from msgspec import Struct, msgpack

from model_runner.settings import RunnerInfo, RunnerSettings
from scheduler.messages import Abort, Report, Submit

HEADER_BYTES = 4


class Loaded(Struct, frozen=True, tag=True):
    info: RunnerInfo


class LoadFailed(Struct, frozen=True, tag=True):
    reason: str


ToEngine = RunnerSettings | list[Submit | Abort]
FromEngine = Loaded | LoadFailed | Report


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
