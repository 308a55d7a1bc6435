"""Kernels for a mixture of experts. Rows are sorted by expert, so each chosen expert's weights are read once."""

import math
from typing import NamedTuple

import numpy as np

from model_runner.cpu.jit import Array, native
from model_runner.cpu.linear import PANEL, Matrix, ProductScratch, multiply_block
from model_runner.cpu.memory import zeros
from model_runner.cpu.simd import LANES, fma, load, store

EXPERT_ROWS = 96  # the most in one item of work; fewer than a dense product's, as these are not cut again for threads


class Experts(NamedTuple):
    router: Matrix
    gate_up: Matrix  # all the experts, side by side
    down: Matrix


class Routes(NamedTuple):
    experts: Array  # [row, rank]
    weights: Array
    places: Array  # where each choice lies among the sorted rows
    next_place: Array  # by expert
    blocks: Array  # (first place, last place, expert)
    block_count: Array  # one number
    place_count: Array  # one number

    @staticmethod
    def allocate(rows: int, experts: int, chosen: int) -> Routes:
        shapes = [rows, chosen], [rows, chosen], [experts], [rows * chosen, 3], [1], [1]
        first, *rest = (zeros(*shape, dtype=np.int64) for shape in shapes)
        return Routes(first, zeros(rows, chosen), *rest)


@native
def route(row: int, thread: int, logits: Array, renormalize: int, routes: Routes) -> None:
    scores, weights = logits[row, : len(routes.next_place)], routes.weights[row]
    peak = scores[0]
    for score in scores:
        peak = max(peak, score)
    chosen = others = 0.0
    for rank in range(len(weights)):
        best = 0
        for expert in range(len(scores)):
            best = expert if scores[expert] > scores[best] else best
        routes.experts[row, rank], weights[rank], scores[best] = best, math.exp(scores[best] - peak), -np.inf
        chosen += weights[rank]
    for expert in range(0 if renormalize else len(scores)):
        others += math.exp(scores[expert] - peak)
    for rank in range(len(weights)):
        weights[rank] /= chosen + others


@native
def sort(item: int, thread: int, rows: Array, routes: Routes) -> None:
    next_place, chosen = routes.next_place, routes.experts.shape[1]
    for expert in range(len(next_place)):
        next_place[expert] = 0
    for row in range(rows[0]):
        for expert in routes.experts[row]:
            next_place[expert] += 1
    place = block = 0
    for expert in range(len(next_place)):
        end, next_place[expert] = place + next_place[expert], place
        for first in range(place, end, EXPERT_ROWS):
            routes.blocks[block, 0], routes.blocks[block, 1] = first, min(first + EXPERT_ROWS, end)
            routes.blocks[block, 2] = expert
            block += 1
        place = end
    routes.block_count[0], routes.place_count[0] = block, place
    for row in range(rows[0]):
        for rank in range(chosen):
            routes.places[row, rank] = next_place[routes.experts[row, rank]]
            next_place[routes.experts[row, rank]] += 1


@native
def scatter(row: int, thread: int, x: Array, routes: Routes, out: Array) -> None:
    """Copies pieces, which are given as float32: Numba compiles the copying of a record very slowly."""
    for place in routes.places[row]:
        for i in range(0, x.shape[1], LANES):
            store(out[place], i, load(x[row], i))


@native
def linear(
    item: int, thread: int, x: Array, routes: Routes, matrix: Matrix, finish: int, scratch: ProductScratch, out: Array
) -> None:
    columns = len(matrix.scales) // len(routes.next_place)
    block, panel = divmod(item, columns // PANEL)
    first, last, expert = routes.blocks[block]
    column = panel * PANEL
    multiply_block(x, (first, last), matrix, expert * columns + column, PANEL, finish, scratch, thread, out, column)


@native
def combine(row: int, thread: int, products: Array, routes: Routes, residual: Array) -> None:
    for rank in range(routes.places.shape[1]):
        product, weight = products[routes.places[row, rank]], routes.weights[row, rank]
        for i in range(0, len(product), LANES):
            store(residual[row], i, fma(load(product, i), weight, load(residual[row], i)))
