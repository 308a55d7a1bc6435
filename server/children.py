"""Starts this package's child processes."""

import os
import subprocess
import sys
from typing import Any


def start_child(module: str, argument: object, **options: Any) -> subprocess.Popen[bytes]:
    """Its standard input is a pipe, whose closing tells it that the server is gone."""
    # -P and our own path, so that a `server.py` in the user's folder is not taken for this package.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", module, str(argument)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, **options)
