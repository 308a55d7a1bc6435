"""Compiles kernels with Numba, and keeps them on disk."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic, register_jitable
from numpy.typing import NDArray

from model_runner.disk_cache import cache_folder
from scheduler.plan import PAGE_TOKENS

Array = NDArray[Any]

# Kernels allocate nothing, so they need no reference counts. No fast-math either: sums run in the order written.
OPTIONS = {"_nrt": False, "error_model": "numpy"}


# Numba keys its cache by processor, but would miss a change to a function that a kernel calls from another file.
# With no folder of ours it would fail, or keep kernels where a change to the sources does not replace them.
FOLDER = cache_folder(Path(__file__).parent, PAGE_TOKENS)
numba.config.CACHE_DIR, CACHED = str(FOLDER or ""), FOLDER is not None


def native[Function: Callable[..., Any]](function: Function) -> Function:
    """Lets compiled code call the function."""
    return cast(Function, register_jitable(**OPTIONS, forceinline=True)(function))


def standalone[Function: Callable[..., Any]](function: Function) -> Function:
    """Compiles a function for Python to call. It releases the GIL."""
    return cast(Function, numba.njit(**OPTIONS, nogil=True, cache=CACHED)(function))


def instruction(define: Callable[..., Any]) -> Callable[..., Any]:
    """A Numba intrinsic: `define` takes the arguments' types, and returns a signature and what emits the IR."""
    return cast(Callable[..., Any], intrinsic(define))


def bind(kernel: Callable[..., None], arguments: tuple[Any, ...]) -> tuple[int, Array]:
    """The address of `entry(item, thread, record)`, and the record that makes it call `kernel` with `arguments`.

    The record points into the arguments' arrays, and does not keep them alive.
    """
    entry, save = _compile(kernel, numba.typeof(arguments))
    record = np.empty(256, np.int64)
    save(record, arguments)
    return entry.address, record


@cache
def _compile(kernel: Callable[..., None], record_type: Any) -> tuple[Any, Any]:
    def entry(item: int, thread: int, record: Any) -> None:
        kernel(item, thread, *record[0])

    def save(record: Array, arguments: Any) -> None:
        _store_record(record, arguments)

    # One cache file for each, so that servers which start together cannot mix up each other's entries.
    name = f"{kernel.__name__}_{hashlib.sha256(str(record_type).encode()).hexdigest()[:8]}"
    entry.__qualname__, save.__qualname__ = name, f"{name}_save"
    signature = types.void(types.int64, types.int64, types.CPointer(record_type))
    # Called through its dispatcher, `save` would work out the arguments' types a second time.
    typed_save = cast(Any, standalone(save)).compile((types.int64[::1], record_type))
    return numba.cfunc(signature, **OPTIONS, cache=CACHED)(entry), typed_save


@instruction
def _store_record(typing: Any, record: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        layout = context.get_data_type(arguments)
        assert context.get_abi_sizeof(layout) <= 256 * 8
        data = context.make_array(record)(context, builder, values[0]).data
        context.pack_value(builder, arguments, values[1], builder.bitcast(data, layout.as_pointer()))

    return types.void(record, arguments), emit
