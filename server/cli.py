"""The `tokenmill` command."""

import os
import resource
import signal
import socket
import sys
from contextlib import suppress

from pydantic import ValidationError

from model_runner.settings import StartupError
from server.collector import defer_collector
from server.engine_client import EngineClient
from server.settings import Settings
lazy from server.lifecycle import serve  # so that the engine starts first, and its imports run beside ours

USAGE = "usage: tokenmill serve MODEL [flags]\n\n`tokenmill serve --help` lists the flags."


def main(engine_module: str = "server.engine_process") -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    defer_collector()
    status = 0
    try:
        settings = parse_arguments(sys.argv[1:])
        allow_many_connections()
        with listen(settings.host, settings.port) as listener, EngineClient(engine_module) as engine:
            serve(settings, listener, engine)
    except StartupError as error:
        print("tokenmill: error:", *str(error).split(), file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        pass
    sys.stderr.flush()
    os._exit(status)  # a normal exit would wait for threads that are still downloading or tokenizing


def parse_arguments(arguments: list[str]) -> Settings:
    if arguments[:1] != ["serve"]:
        print(USAGE)
        sys.exit(0 if arguments in (["-h"], ["--help"]) else 2)
    try:
        return Settings(_cli_parse_args=arguments[1:])  # type: ignore[call-arg]
    except ValidationError as error:
        first = error.errors()[0]
        flag = str(first["loc"][0]).replace("_", "-")
        raise StartupError(f"--{flag} {first['input']}: {first['msg']}") from error


def allow_many_connections() -> None:
    """Many systems start a process with room for only 1,024 open files."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS refuses its own unlimited maximum
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise StartupError(f"cannot listen on {host}:{port}; choose another --host or --port. {error}") from error
