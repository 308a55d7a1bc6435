"""Measures Llama-3.1-8B's shapes on random weights, offline: python -m benchmarks.gpu [SECTION ...]"""

import argparse
import multiprocessing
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
# `make gpu-check` has 8 minutes, and its tests take about 3. A section that was not named must start by then.
LAST_START_SECONDS = 240


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; default: all")
    named, started, failed = parser.parse_args().sections, time.monotonic(), False
    if unknown := set(named) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        shapes.write_model(Path(folder), shapes.LLAMA_8B)
        for name in named or SECTIONS:
            if not named and time.monotonic() - started > LAST_START_SECONDS:
                print(f"{name}: no time left; run python -m benchmarks.gpu {name}", flush=True)
            elif name == "transformers":
                _succeeds(name, folder, PEER_SECONDS)  # its failure is shown, but is not ours
            else:
                failed |= not _succeeds(name, folder)
    return int(failed)


def _succeeds(name: str, folder: str, seconds: float | None = None) -> bool:
    """A section has a process, and so the whole card, to itself. It is forked after the slow imports."""
    process = multiprocessing.get_context("fork").Process(target=SECTIONS[name], args=(folder,))
    process.start()
    process.join(seconds)
    if process.exitcode is None:
        print(f"{name}: stopped after {seconds} s", flush=True)
        process.kill()
        process.join()
    return process.exitcode == 0


if __name__ == "__main__":
    sys.exit(main())
