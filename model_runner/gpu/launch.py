"""Kernel launches as values, so that a step can be compiled in parallel and captured as a CUDA graph."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


class Launch:
    """Keywords are the kernel's constants and Triton's options. A kernel given `OVERLAP` must call `await_inputs`."""

    def __init__(self, kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
        self.kernel, self._grid, self._arguments = kernel, (programs,), arguments
        # Left to itself the compiler fuses a multiply and an add in one variant of a kernel and not in another.
        self._constants = constants | {"enable_fp_fusion": False, "launch_pdl": constants.get("OVERLAP", False)}

    def __call__(self) -> None:
        self.kernel[self._grid](*self._arguments, **self._constants)

    def compile(self) -> Any:
        return self.kernel.warmup(*self._arguments, grid=self._grid, **self._constants)

    @property
    def variant(self) -> tuple[Any, ...]:
        """Launches of one variant share their machine code, unless their sizes are aligned differently."""
        return self.kernel, *self._constants.items(), *(getattr(value, "dtype", None) for value in self._arguments)


@triton.constexpr_function
def power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


@triton.jit
def release_next(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel start, and run as far as its `await_inputs`."""
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Wait for the kernels before this one. Until then, a kernel may read only what the whole step leaves alone.

    Even a program with no work must wait, or the kernel after it could overtake the one before.
    """
    if OVERLAP:
        gdc_wait()


def compile_all(launches: Iterable[Launch], threads: int | None) -> None:
    with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool):
        for launch in {launch.variant: launch for launch in launches}.values():
            launch.compile()


def in_order(launches: list[Launch]) -> Callable[[], None]:
    def run() -> None:
        for launch in launches:
            launch()

    return run


def capture(launches: list[Launch]) -> Callable[[], None]:
    """The step's inputs must be those of an empty step, since this runs the kernels once to load them."""
    run, graph = in_order(launches), torch.cuda.CUDAGraph()
    run()
    # torch.cuda.graph would also empty the allocator's caches each time. These launches allocate nothing.
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        graph.capture_begin(capture_error_mode="thread_local")
        run()
        graph.capture_end()

    def replay(_owners: list[Launch] = launches) -> None:  # a graph holds addresses, and keeps no tensor alive
        graph.replay()

    return replay
