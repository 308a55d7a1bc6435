"""Names what an answer's bits depend on."""

import hashlib
from importlib.metadata import version
from pathlib import Path


def fingerprint(*causes: object) -> str:
    """Changes with the causes, with torch, and with the runner's own source."""
    digest = hashlib.sha256(repr((*causes, version("torch"))).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]
