"""Runs a recorded list of kernels on several threads, without returning to Python between them.

A kernel's work is a number of items. Each thread gets a run of them, and takes from the others' runs when its own
is done, so a thread that loses its core to the HTTP process delays nobody by more than one item.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from model_runner.cpu.jit import Array, bind, native, standalone
from model_runner.cpu.machine import (
    address_of,
    atomic_add,
    atomic_load,
    atomic_store,
    call,
    clock_gettime,
    read,
    usleep,
    write,
)

# The threads share a board of counters, each on a cache line of its own. These are their byte offsets.
LINE = 128
OPERATION, ITEMS = 0, 8  # what is being run; it cannot change while any item is out
ROUND, DONE, SLEEPERS, ALARM, LEFT = (LINE * n for n in range(1, 6))  # LEFT: one line for each thread
CLOCK = 64  # within a thread's line: where it reads the time
# A waiting thread spins this long, which outlasts an item and the Python between two steps, and then sleeps.
SPIN_NANOSECONDS = 400_000
NAP_MICROSECONDS = 50
MONOTONIC = time.CLOCK_MONOTONIC


class Items(NamedTuple):
    """units[0] * times, with `units` read each time that the program runs."""

    units: Array
    times: int = 1


class Program:
    def __init__(self) -> None:
        self.operations = np.empty((0, 4), np.int64)
        self._kept_alive: list[Any] = []

    def add(self, kernel: Callable[..., None], items: Items, *arguments: Any) -> None:
        """Later, call `kernel(item, thread, *arguments)` for each item, once all earlier kernels have ended."""
        entry, record = bind(kernel, arguments)
        self._kept_alive.append((record, items, arguments))
        operation = [entry, record.ctypes.data, items.units.ctypes.data, items.times]
        self.operations = np.vstack([self.operations, operation])


class Workers:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._board = np.zeros((LEFT + threads * LINE) // 8, np.int64)
        sleep, self._wake = os.pipe()
        self._helpers = [
            threading.Thread(target=_serve, args=(self._board, thread, threads, sleep), daemon=True)
            for thread in range(1, threads)
        ]
        for helper in self._helpers:
            helper.start()
        atexit.register(self._stop)

    def run(self, program: Program) -> None:
        _lead(self._board, program.operations, self.threads, self._wake)

    def _stop(self) -> None:
        os.close(self._wake)
        for helper in self._helpers:
            helper.join()


shared_workers = cache(Workers)


@standalone
def _lead(counters: Array, operations: Array, threads: int, wake: int) -> None:
    board = address_of(counters)
    for index in range(len(operations)):
        entry, record, count, times = operations[index]
        items = atomic_load(count) * times
        sleepers = atomic_load(board + SLEEPERS)
        if sleepers:
            atomic_add(board + SLEEPERS, -sleepers)
            write(wake, board + ALARM, sleepers)
        if items <= 1:
            if items:
                call(entry, (0, 0, record))
            continue
        atomic_store(board + OPERATION, address_of(operations[index]))
        atomic_store(board + ITEMS, items)
        atomic_store(board + DONE, 0)
        for thread in range(threads):
            atomic_store(board + LEFT + thread * LINE, items * (thread + 1) // threads - items * thread // threads)
        atomic_add(board + ROUND, 1)
        _work(board, 0, threads)
        done = 0
        while done < items:
            if not _changes(board + DONE, done, board + LEFT + CLOCK):
                usleep(NAP_MICROSECONDS)  # frees this core for the thread that is behind
            done = atomic_load(board + DONE)


@standalone
def _serve(counters: Array, thread: int, threads: int, sleep: int) -> None:
    board, seen = address_of(counters), 0
    while True:
        if _changes(board + ROUND, seen, board + LEFT + thread * LINE + CLOCK):
            seen = atomic_load(board + ROUND)
            _work(board, thread, threads)
        else:
            atomic_add(board + SLEEPERS, 1)
            if read(sleep, board + ALARM, 1) == 0:
                return


@native
def _work(board: int, thread: int, threads: int) -> None:
    for offset in range(threads):
        owner = (thread + offset) % threads
        counter, finished = board + LEFT + owner * LINE, 0
        while atomic_load(counter) > 0:
            left = atomic_add(counter, -1)
            if left <= 0:
                break
            operation, items = atomic_load(board + OPERATION), atomic_load(board + ITEMS)
            call(atomic_load(operation), (items * (owner + 1) // threads - left, thread, atomic_load(operation + 8)))
            finished += 1
        if finished:
            atomic_add(board + DONE, finished)
        if atomic_load(board + DONE) == atomic_load(board + ITEMS):
            return  # with many threads, looking at every run would take longer than a small kernel


@native
def _changes(counter: int, seen: int, clock: int) -> bool:
    deadline = _nanoseconds(clock) + SPIN_NANOSECONDS
    while atomic_load(counter) == seen:
        if _nanoseconds(clock) > deadline:
            return False
    return True


@native
def _nanoseconds(clock: int) -> int:
    clock_gettime(MONOTONIC, clock)
    return int(atomic_load(clock) * 10**9 + atomic_load(clock + 8))
