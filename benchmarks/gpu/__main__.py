"""Measures Llama-3.1-8B's shapes on random weights, offline: python -m benchmarks.gpu [SECTION ...]"""

import argparse
import multiprocessing
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.gpu import engine, peer, shapes
from benchmarks.gpu.loads import PEER_LOADS

# In this order the server's start is a second start: the engine has left its kernels in Triton's cache.
SECTIONS: dict[str, Callable[[str], None]] = {
    "engine": engine.alone,
    "http": engine.over_http,
    "transformers": partial(peer.compare, device="cuda", loads=PEER_LOADS),
    **{scheme: partial(engine.alone, scheme=scheme) for scheme in ("int8", "fp8", "int4")},
}
PEER_SECONDS = 110  # in case transformers stalls outside a load's own time limit
UNWINDING_SECONDS = 15  # for a section to stop its server


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--seconds", type=float, default=86400, help="stop after this long, and name what is left")
    arguments, failed = parser.parse_args(), False
    deadline = time.monotonic() + arguments.seconds
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        shapes.write_model(Path(folder), shapes.LLAMA_8B)
        for name in arguments.sections or SECTIONS:
            ours, left = name != "transformers", deadline - time.monotonic()
            status = _exit_status(name, folder, left if ours else min(left, PEER_SECONDS)) if left > 0 else None
            if status is None:
                print(f"{name}: out of time; run python -m benchmarks.gpu {name}", flush=True)
            failed |= ours and bool(status)
    return int(failed)


def _exit_status(name: str, folder: str, seconds: float) -> int | None:
    """A section has a process, and so the whole card, to itself. It is forked after the slow imports."""
    process = multiprocessing.get_context("fork").Process(target=_run, args=(name, folder))
    process.start()
    process.join(seconds)
    status = process.exitcode
    process.terminate()
    process.join(UNWINDING_SECONDS)
    process.kill()
    process.join()
    return status


def _run(name: str, folder: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    SECTIONS[name](folder)


if __name__ == "__main__":
    sys.exit(main())
