"""What one start leaves for the next. All of it can be deleted at any time."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def cache_folder(sources: Path, *constants: object) -> Path | None:
    """For what the code in one folder makes; a change to that code gives another. None if it cannot be written."""
    code = b"".join(path.read_bytes() for path in sorted(sources.glob("*.py"))) + repr(constants).encode()
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = home / "tokenmill" / f"{sources.name}-{_digest(code)}"
        folder.mkdir(parents=True, exist_ok=True)
    except OSError, RuntimeError:  # the second, for a user with no home
        return None
    return folder if os.access(folder, os.W_OK) else None


def kept(folder: Path | None, causes: object, make: Callable[[], bytes]) -> bytes:
    """What `make` returns, or returned before for the same causes."""
    if not folder:
        return make()
    path = folder / _digest(repr(causes).encode())
    with suppress(OSError):
        checksum, _, stored = path.read_bytes().partition(b"\n")
        if checksum == _digest(stored).encode():  # it may be damaged, or another server may be writing it
            return stored
    made = make()
    with suppress(OSError):
        path.write_bytes(_digest(made).encode() + b"\n" + made)
    return made


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
