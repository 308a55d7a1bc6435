"""Rounds groups of weights to codes, for every back end. Like all these kernels, it gives the same bits on any host."""

import math

import numpy as np

from model_runner.cpu.jit import Array, native, standalone
from model_runner.cpu.machine import from_half, half_bits
from model_runner.cpu.products import STEP_MARGIN, safe_unit
from model_runner.cpu.simd import LANES, ROUNDER, Vector, fma, largest, load, maximum, minimum, splat, store, total

SMALLEST_HALF = 2.0**-24
PULL = 1e-3  # towards the last scale, which settles a group whose codes are all alike


@standalone
def fit_groups(
    weights: Array,
    shares: Array,
    top: int,
    coverage: float,
    refits: int,
    codes: Array,
    scales: Array,
    zeros: Array,
    units: Array,
) -> None:
    """Alternates between rounding, and fitting a group's scale and zero by least squares weighted by `shares`.

    Weights and codes are [output, input], and shares [group, input]. Each group's shares sum to one.
    `units` is empty, or gets one for each output, of which its scales are then whole numbers.
    """
    for output in range(len(weights)):
        # Each stage takes all the groups, so that the processor can overlap their long chains of dependent steps.
        row, scale, zero, size = weights[output], scales[output], zeros[output], shares.shape[1]
        for group in range(len(shares)):
            scale[group], zero[group] = _span(row[group * size :][:size], top, coverage)
        for _ in range(refits):
            for group in range(len(shares)):
                scale[group], zero[group] = _refit(
                    row[group * size :][:size], shares[group], top, scale[group], zero[group]
                )
        if len(units):
            units[output] = _to_whole_steps(row, top, scale, zero)
        for group in range(len(shares)):
            for i in range(group * size, (group + 1) * size, LANES):
                store(codes[output], i, _codes(load(row, i), top, scale[group], zero[group]))


@native
def _span(w: Array, top: int, coverage: float) -> tuple[float, float]:
    highs = lows = splat(0)
    for i in range(0, len(w), LANES):
        highs, lows = maximum(highs, load(w, i)), maximum(lows, 0 - load(w, i))
    high, low = largest(highs), -largest(lows)
    scale = _as_half((high - low) * coverage / top + SMALLEST_HALF)  # float16's smallest numbers are far apart
    return scale, _as_half(top / 2 - (high + low) / 2 / scale)


@native
def _refit(w: Array, shares: Array, top: int, scale: float, zero: float) -> tuple[float, float]:
    code_sums = sums = products = squares = splat(0)
    for i in range(0, len(w), LANES):
        value, share = load(w, i), load(shares, i)
        code = _codes(value, top, scale, zero)
        code_sums, sums = fma(share, code, code_sums), fma(share, value, sums)
        products, squares = fma(share * code, value, products), fma(share * code, code, squares)
    code_mean, mean = total(code_sums), total(sums)
    covariance, variance = total(products) - code_mean * mean, total(squares) - code_mean * code_mean
    scale = max(_as_half((covariance + PULL * scale) / (variance + PULL)), SMALLEST_HALF)
    return scale, _as_half(code_mean - mean / scale)


@native
def _to_whole_steps(w: Array, top: int, scales: Array, zeros: Array) -> float:
    """A unit is a power of two, so that float16 still holds the scales. They grow by 1%, or more beside an outlier."""
    unit = math.ldexp(1.0, math.frexp(max(float(safe_unit(w)) * STEP_MARGIN, SMALLEST_HALF / 2))[1])
    for group in range(len(scales)):
        scale = np.ceil(scales[group] / unit) * unit
        scales[group], zeros[group] = scale, np.rint(top / 2 + (zeros[group] - top / 2) * scales[group] / scale)
    return unit


@native
def _as_half(value: float) -> float:
    return float(from_half(half_bits(value)))


@native
def _codes(values: Vector, top: int, scale: float, zero: float) -> Vector:
    return minimum(maximum(fma(values, 1 / scale, zero), 0), top) + ROUNDER - ROUNDER
