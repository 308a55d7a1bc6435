"""Threads for work that spends its time in torch or in compiled code, outside the GIL."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch


@cache
def thread_pool(threads: int) -> ThreadPoolExecutor:
    """In each of them torch starts no threads of its own, which would crowd the cores and reorder its sums."""
    return ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))


def in_parallel[Result](
    function: Callable[..., Result], calls: Iterable[tuple[Any, ...]], threads: int
) -> list[Result]:
    return list(thread_pool(threads).map(lambda arguments: function(*arguments), calls))
