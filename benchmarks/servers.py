"""Starts a server, watches its processes, and always stops them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from benchmarks.client import Figures, ServerFailure

START_LIMIT_SECONDS = 900
STOP_LIMIT_SECONDS = 10
IDLE_SECONDS = 3.0


@dataclass(frozen=True)
class Server:
    """One that is already running at `url`, or one that `command` starts when given a port as its last argument."""

    name: str
    url: str = ""
    command: tuple[str, ...] = ()
    ready_path: str = "/ready"
    is_peer: bool = False
    only: tuple[str, ...] = ()  # the workloads that it is fit for, if not all


def tokenmill_command(model: str, *flags: str) -> tuple[str, ...]:
    return sys.executable, "-m", "server", "serve", model, *flags, "--port"


def answers(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(url, timeout=5):
            return True
    except OSError:
        return False


@contextlib.contextmanager
def launch(server: Server) -> Iterator[tuple[str, psutil.Process]]:
    """Gives the server's address and process once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_LIMIT_SECONDS
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = psutil.Popen(
            [*server.command, str(port)], stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        try:
            while not answers(url + server.ready_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise ServerFailure(f"never became ready: {log.read()[-300:]}")
                time.sleep(0.05)
            yield url, process
        finally:
            stop(process)


def stop(process: psutil.Popen) -> None:
    members = tree(process)  # a child may have left the process group
    try:
        with contextlib.suppress(ProcessLookupError, psutil.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(STOP_LIMIT_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for member in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def tree(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def resting_cost(process: psutil.Process) -> Figures:
    """Resident memory, and the share of one core used with nothing to do, over the whole process tree."""
    time.sleep(IDLE_SECONDS / 3)  # worker threads spin for a moment after a request
    members = tree(process)
    try:
        for member in members:
            member.cpu_percent()  # starts the interval that the next call ends
        time.sleep(IDLE_SECONDS)
        return {
            "idle": sum(member.cpu_percent() for member in members),
            "resident": sum(member.memory_info().rss for member in members) / 1e9,
        }
    except psutil.NoSuchProcess as error:
        raise ServerFailure(f"a process ended while idle: {error}") from None
