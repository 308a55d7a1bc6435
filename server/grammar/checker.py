"""Tries each new grammar in a child process before the engine sees it.

A compilation cannot be interrupted, and one that runs out of stack or memory takes its whole process with it.
"""

import asyncio
import hashlib
import os
import resource
import signal
import subprocess
import sys
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import json

from scheduler.constraint import ConstraintError
from server import limits
from server.children import start_child
from server.errors import ApiError, hung_up
from server.grammar import Grammar
lazy from server.grammar.compiler import Compiler

REMEMBERED_GRAMMARS = 1024
STACK_BYTES = 2 << 20  # well under what the engine's threads have
TOO_HARD = f"it is nested too deeply, or takes more than {limits.GRAMMAR_SECONDS} seconds or too much memory to compile"

IsGone = Callable[[], bool]  # whether a client has hung up


class GrammarChecker:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._idle: list[subprocess.Popen[bytes]] = []
        self._turns = asyncio.Semaphore(limits.GRAMMARS_AT_ONCE)
        # A key has only a few places in that line, so that its flood cannot keep another key's grammar waiting.
        self._places = defaultdict[int, asyncio.Semaphore](lambda: asyncio.Semaphore(limits.GRAMMARS_AT_ONCE))
        self._faults: OrderedDict[bytes, tuple[asyncio.Task[str], list[IsGone]]] = OrderedDict()  # and who awaits each

    def prepare(self) -> None:
        """A child takes a while to index the vocabulary, so one is started before the first grammar."""
        self._idle.append(self._take_child())

    async def check(self, grammar: Grammar, sequences: int, caller: int, is_gone: IsGone) -> None:
        try:
            await self._check(grammar, sequences, caller, is_gone)
        except ApiError:
            if grammar.answer:
                await self._check(grammar.answer, sequences, caller, is_gone)
            raise

    async def _check(self, grammar: Grammar, sequences: int, caller: int, is_gone: IsGone) -> None:
        text, param = grammar.lark.encode(), grammar.param
        if len(text) > limits.GRAMMAR_BYTES:
            raise ApiError(f"`{param}` is larger than {limits.GRAMMAR_BYTES >> 10} KiB.", param)
        if len(text) * sequences > limits.GRAMMAR_COPIES_BYTES:
            raise ApiError(f"`{param}` is too large for a request with {sequences} choices.", param)
        key = hashlib.sha256(caller.to_bytes(4) + text).digest()
        if key not in self._faults:
            clients: list[IsGone] = []
            self._faults[key] = asyncio.create_task(self._find_fault(key, grammar, caller, clients)), clients
        fault, clients = self._faults[key]
        self._faults.move_to_end(key)
        if len(self._faults) > REMEMBERED_GRAMMARS:
            self._faults.popitem(last=False)
        clients.append(is_gone)
        try:
            if reason := await asyncio.shield(fault):
                raise ApiError(f"`{param}` cannot be used: {reason}", param, "invalid_value")
        finally:
            clients.remove(is_gone)

    async def _find_fault(self, key: bytes, grammar: Grammar, caller: int, clients: list[IsGone]) -> str:
        try:
            async with self._places[caller], self._turns:
                if all(is_gone() for is_gone in clients):
                    raise hung_up()
                return await asyncio.to_thread(self._ask, grammar.lark)
        except OSError, ApiError:  # no verdict on the grammar, so none to remember
            self._faults.pop(key, None)
            raise

    def _ask(self, lark: str) -> str:
        child = self._take_child()
        assert child.stdin and child.stdout
        child.stdin.write(json.encode(lark) + b"\n")
        child.stdin.flush()
        if answer := child.stdout.readline():
            self._idle.append(child)
            return json.decode(answer, type=str)
        child.communicate()
        if -child.returncode not in (signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
            raise OSError(f"the grammar checker ended with status {child.returncode}")
        return TOO_HARD

    def _take_child(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            while (child := self._idle.pop()).poll() is not None:
                pass
            return child
        # In a group of its own, so that Ctrl-C does not reach it while it starts.
        return start_child(__name__, self._folder, stdout=subprocess.PIPE, process_group=0)


def _answer(folder: Path) -> None:
    """For each line with a grammar, a line with its fault or an empty string. Ends when the server does."""
    compiler = None
    with suppress(ConstraintError):  # each grammar is then told why
        compiler = Compiler(folder)
    for line in sys.stdin.buffer:
        reason = ""
        try:
            compiler = compiler or Compiler(folder)
            # Processor time, so that a busy machine refuses no more than an idle one. The signal ends the process.
            signal.setitimer(signal.ITIMER_PROF, limits.GRAMMAR_SECONDS)
            compiler.compile(json.decode(line, type=str))
        except ConstraintError as error:
            reason = str(error)
        os.write(sys.stdout.fileno(), json.encode(reason) + b"\n")


if __name__ == "__main__":
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for ignored in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ignored, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # a lower limit is in force already
        resource.setrlimit(resource.RLIMIT_DATA, (limits.GRAMMAR_MEMORY_BYTES, limits.GRAMMAR_MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_answer, args=[Path(sys.argv[1])]).start()
