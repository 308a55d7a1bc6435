"""The child process: a scheduler and a runner, driven over the socket that it inherits."""

import ctypes
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from model_runner.settings import RunnerSettings, StartupError
from scheduler.engine import Engine
from scheduler.messages import Abort, Report
from server.collector import calm_collector, defer_collector
from server.grammar.matcher import Matchers
from server.wire import FrameReader, Loaded, LoadFailed, ToEngine, frame, in_full
lazy from model_runner.load import load_runner  # takes seconds, during which the server finds the model

READ_BYTES = 1 << 16
PR_SET_PDEATHSIG = 1


class Channel:
    """Sending may block, but never for good: the server always reads, and buffers what it writes."""

    def __init__(self) -> None:
        self._socket = socket.socket(fileno=int(sys.argv[1]))
        self._reader = FrameReader(ToEngine)
        # The server alone decides when to stop, though a terminal or a supervisor signals both processes.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if sys.platform == "linux":  # ends even an engine that is frozen, and cannot run the thread below
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        threading.Thread(target=self._exit_with_server, daemon=True).start()

    @staticmethod
    def _exit_with_server() -> None:
        select.select([sys.stdin], [], [])  # nothing is written there, so this returns when the server is gone
        os._exit(0)

    def receive(self, wait: bool) -> list[Any]:
        """All the messages that have arrived; with `wait`, at least one."""
        messages: list[Any] = []
        with suppress(BlockingIOError):
            while data := self._socket.recv(READ_BYTES, 0 if wait and not messages else socket.MSG_DONTWAIT):
                messages += self._reader.feed(data)
            raise ConnectionResetError
        return messages

    def send(self, message: Loaded | LoadFailed | Report) -> None:
        self._socket.sendall(frame(message))


def run(channel: Channel, load: Callable[[RunnerSettings, Callable[[str], None]], Any]) -> None:
    with suppress(ConnectionError):
        [settings] = channel.receive(wait=True)
        try:
            runner = load(settings, lambda line: print(line, file=sys.stderr))
        except StartupError as error:
            channel.send(LoadFailed(str(error)))
            return
        matchers = Matchers(Path(settings.folder), runner.info.vocabulary)
        engine = Engine(runner, runner.speculation, matchers.start)
        calm_collector()
        channel.send(Loaded(runner.info))
        matchers.prepare()
        while True:
            for commands in channel.receive(wait=not engine.busy):
                for command in in_full(commands):
                    if isinstance(command, Abort):
                        engine.abort(command.id)
                    else:
                        engine.submit(command)
            # When aborts leave nothing to do, the server still needs to hear that their pages are free.
            channel.send(engine.step() if engine.busy else Report([], [], engine.stats(), 0.0))


def main() -> None:
    channel = Channel()
    defer_collector()
    run(channel, load_runner)


if __name__ == "__main__":
    main()
