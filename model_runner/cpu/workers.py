"""Runs a recorded list of kernels on several threads, without returning to Python between them.

A kernel's work is a number of items. Each thread gets a run of them, and takes from the others' runs when its own
is done, so a thread that loses its core to the HTTP process delays nobody by more than one item.
"""

import atexit
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from model_runner.cpu.jit import Array, bind, native, standalone
from model_runner.cpu.machine import address_of, atomic_add, atomic_load, atomic_store, call, read, sched_yield, write

# The threads share a board of counters, each on a cache line of its own. These are their byte offsets.
LINE = 128
OPERATION, ITEMS = 0, 8  # what is being run; it cannot change while any item is out
ROUND, DONE, SLEEPERS, RUNNING, ALARM, LEFT = (LINE * n for n in range(1, 7))  # LEFT: one line for each thread
POLLS_PER_YIELD = 2000
IDLE_YIELDS = 1000  # about a millisecond, which spans the Python between two steps


class Items(NamedTuple):
    """ceil(units[0] / per) * times, with `units` read each time that the program runs."""

    units: Array
    per: int = 1
    times: int = 1


class Program:
    def __init__(self) -> None:
        self.operations = np.empty((0, 5), np.int64)
        self._kept_alive: list[Any] = []

    def add(self, kernel: Callable[..., None], items: Items, *arguments: Any) -> None:
        """Later, call `kernel(item, thread, *arguments)` for each item, once all earlier kernels have ended."""
        entry, record = bind(kernel, arguments)
        self._kept_alive.append((record, items, arguments))
        operation = [entry, record.ctypes.data, items.units.ctypes.data, items.per, items.times]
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
        self._board[RUNNING // 8] = 0
        for helper in self._helpers:
            helper.join()


shared_workers = cache(Workers)


@standalone
def _lead(counters: Array, operations: Array, threads: int, wake: int) -> None:
    board = address_of(counters)
    atomic_store(board + RUNNING, 1)
    for index in range(len(operations)):
        entry, record, count, per, times = operations[index]
        items = (atomic_load(count) + per - 1) // per * times
        sleepers = atomic_load(board + SLEEPERS)
        if sleepers:
            atomic_add(board + SLEEPERS, -sleepers)
            write(wake, board + ALARM, sleepers)
        if items == 1:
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
            done = _poll(board + DONE, done)
    atomic_store(board + RUNNING, 0)


@standalone
def _serve(counters: Array, thread: int, threads: int, sleep: int) -> None:
    board, seen, idle = address_of(counters), 0, 0
    while True:
        latest = _poll(board + ROUND, seen)
        if latest != seen:
            seen, idle = latest, 0
            _work(board, thread, threads)
        elif idle < IDLE_YIELDS:
            idle += 1 - atomic_load(board + RUNNING)
        else:
            atomic_add(board + SLEEPERS, 1)
            if read(sleep, board + ALARM, 1) == 0:
                return
            idle = 0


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


@native
def _poll(counter: int, seen: int) -> int:
    """Wait briefly for a new value. If none comes, offer the core to whoever else wants it."""
    for _ in range(POLLS_PER_YIELD):
        value: int = atomic_load(counter)
        if value != seen:
            return value
    sched_yield()
    return seen
