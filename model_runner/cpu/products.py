"""Integer products: how floats become int16, how strips are laid out, and how tiles cover a product."""

import math
from typing import Any, NamedTuple

import numpy as np

from model_runner.cpu.jit import Array, native
from model_runner.cpu.layout import COPY_STREAM_STRIDE, COPY_WEIGHTS, RESULT_WIDTH, RUN, SPAN, STREAMS, WIDEST_STRIP
from model_runner.cpu.machine import address_of, call, int16_pointer, prefetch_all, stack_room
from model_runner.cpu.simd import LANES, absolute, fma, largest, load, maximum, splat, store, total
from model_runner.cpu.winograd import PEAK_LIMIT, crossing, outliers

INT16_LIMIT = 32767
# A dot product is at most the product of the two lengths, so vectors no longer than this cannot overflow int32.
# Scaling by length instead of by the largest value leaves about 13 bits for a typical value, and more for an outlier.
LENGTH_LIMIT = 46300
SMALLEST_SCALE = 1e-30
STEP_MARGIN = 1.04  # on a unit: rounding to codes, or their steps to integers, lengthens a vector by less than this
NO_CROSSER = 0
CROSSINGS_BYTES = 4 * WIDEST_STRIP

Fetch = tuple[int, int, int]  # an address, its stream stride, and how much of each stream goes with one turn


@native
def safe_scale(x: Array, peak_limit: int) -> np.float32:
    peak = squares = splat(0)
    for i in range(0, len(x), LANES):
        value = load(x, i)
        peak, squares = maximum(peak, absolute(value)), fma(value, value, squares)
    return np.float32(max(largest(peak) / peak_limit, math.sqrt(total(squares)) / LENGTH_LIMIT, SMALLEST_SCALE))


@native
def safe_unit(weights: Array) -> np.float32:
    """One scale for a whole column of weights."""
    unit = np.float32(0)
    for start in range(0, len(weights), SPAN):
        unit = max(unit, safe_scale(weights[start : start + SPAN], PEAK_LIMIT))
    return unit


@native
def round_to(out: Array, x: Array, scale: np.float32) -> None:
    inverse = splat(1 / scale)
    for i in range(0, len(x), LANES):
        store(out, i, load(x, i) * inverse)


@native
def to_pieces(out: Array, row: int, x: Array) -> None:
    """In stages, so that the pieces' chains of dependent steps overlap."""
    prefetch_all(out[row])
    for first in range(0, len(x), SPAN):
        out[row, first // SPAN].scale = safe_scale(x[first : first + SPAN], INT16_LIMIT)
    for first in range(0, len(x), SPAN):
        piece = out[row, first // SPAN]
        round_to(piece.values, x[first : first + SPAN], piece.scale)
    for first in range(0, len(x), SPAN):
        piece, part = out[row, first // SPAN], x[first : first + SPAN]
        piece.crossings[0], piece.outliers = crossing(piece.values[: len(part)]), outliers(piece.values[: len(part)])
        for i in range(0, len(part), RUN):
            # Summed after rounding, so that a zero point takes away exactly what it added to the product.
            piece.sums[i // RUN] = total(load(piece.values, i) + load(piece.values, i + LANES))
        for run in range(0, len(part) // RUN, 2):
            piece.double_sums[run] = piece.sums[run] + piece.sums[run + 1]


class Strips(NamedTuple):
    """The right side of a product. Strides are in bytes."""

    address: int
    width: int  # columns in a strip
    bits: int
    strip_stride: int
    stream_stride: int
    groups: int  # the address of int16 [strip, group, step or offset, column], in formats that have them
    groups_stride: int


class SharedCode(NamedTuple):
    """What multiplies many rows by the same weights. An address is zero where its step is not needed."""

    tiles: Array  # of int16
    restorer: int
    crosser: int


def strips_of(words: Array, bits: int, groups: Array | None = None) -> Strips:
    """From int32 [stream, strip, turn, column]. The caller keeps the arrays alive."""
    stream_stride, strip_stride = words.strides[:2]
    grouping = (0, 0) if groups is None else (groups.ctypes.data, groups.strides[0])
    return Strips(words.ctypes.data, words.shape[3], bits, strip_stride, stream_stride, *grouping)


@native
def shifted(strips: Strips, offset: int, groups_offset: int) -> Strips:
    return Strips(strips.address + offset, *strips[1:5], strips.groups + groups_offset, strips.groups_stride)


@native
def _words(strips: Strips, strip: int, word: int) -> Any:
    """The two halves of one word of each of a strip's columns."""
    turn, stream = word // STREAMS, word % STREAMS
    at = strips.address + strip * strips.strip_stride + turn * 4 * strips.width + stream * strips.stream_stride
    return int16_pointer(at)


@native
def put_column(strips: Strips, column: int, values: Array) -> None:
    strip, lane = divmod(column, strips.width)
    if strips.bits == 16:  # a constant in each branch lets the compiler unroll
        _put_column(strips, strip, lane, values, 1, 16)
    elif strips.bits == 8:
        _put_column(strips, strip, lane, values, 2, 8)
    else:
        _put_column(strips, strip, lane, values, 4, 4)


@native
def _put_column(strips: Strips, strip: int, lane: int, values: Array, fields: int, bits: int) -> None:
    for word in range(len(values) // (2 * fields)):
        halves, even, odd = _words(strips, strip, word), 0, 0
        for field in range(fields):
            even |= values[2 * (word * fields + field)] << bits * field
            odd |= values[2 * (word * fields + field) + 1] << bits * field
        halves[2 * lane], halves[2 * lane + 1] = even, odd


@native
def get_column(strips: Strips, column: int, out: Array) -> None:
    strip, lane = divmod(column, strips.width)
    for i in range(len(out)):
        word, shift = i // 2 * strips.bits // 16, i // 2 * strips.bits % 16
        half = _words(strips, strip, word)[2 * lane + i % 2]
        out[i] = half if strips.bits == 16 else half >> shift & (1 << strips.bits) - 1


@native
def put_input(strips: Strips, index: int, values: Array) -> None:
    word, shift = index // 2 * strips.bits // 16, index // 2 * strips.bits % 16
    others = ~((1 << strips.bits) - 1 << shift)
    for strip in range(len(values) // strips.width):
        halves, source = _words(strips, strip, word), values[strip * strips.width :]
        for lane in range(strips.width):
            halves[2 * lane + index % 2] = halves[2 * lane + index % 2] & others | source[lane] << shift


@native
def multiply(
    tiles: Array,
    crosser: int,
    x: Array,
    skipped: int,
    strips: Strips,
    inputs: int,
    columns: int,
    out: Array,
    upcoming: int,
) -> None:
    """out = x @ strips[:inputs, :columns], meanwhile fetching strips of that shape at `upcoming`.

    If some inputs of x are `skipped`, this continues their product, and adds to `out`.
    Inputs are rounded up to whole turns, and columns to whole strips.
    """
    _cover(tiles, crosser, x, skipped, strips, inputs, columns, out, (upcoming, strips.stream_stride, 4 * strips.width))


@native
def multiply_in_parts(
    code: SharedCode, x: Array, strips: Strips, inputs: int, columns: int, copy: Array, out: Array
) -> None:
    """The bits of `multiply`, for many rows. All use a part of a strip while it is in the first cache, as int16."""
    most = SPAN if code.crosser else COPY_WEIGHTS // strips.width
    group_bytes = strips.groups_stride * SPAN // inputs
    turn_bytes = strips.width * strips.bits // 4  # of each stream, for a turn of int16
    words = strips.address  # strips lie end to end
    for strip in range(columns // strips.width):
        for first in range(0, inputs, most):
            count, address, stride = min(most, inputs - first), words, strips.stream_stride
            if strips.bits < 16:
                groups = strips.groups + strip * strips.groups_stride + first // SPAN * group_bytes
                address, stride = address_of(copy), COPY_STREAM_STRIDE
                call(code.restorer, (words, strips.stream_stride, groups, count, address))
            words += count // (2 * STREAMS) * turn_bytes
            part, fetch = Strips(address, strips.width, 16, 0, stride, 0, 0), (words, strips.stream_stride, turn_bytes)
            _cover(code.tiles, code.crosser, x, first, part, count, strips.width, out[0, strip * strips.width :], fetch)


@native
def _cover(
    tiles: Array,
    crosser: int,
    x: Array,
    skipped: int,
    strips: Strips,
    inputs: int,
    columns: int,
    out: Array,
    fetch: Fetch,
) -> None:
    rows, tallest, turns = len(x), len(tiles), (inputs * strips.bits + STREAMS * 32 - 1) // (STREAMS * 32)
    passes = 1 if rows <= tallest else (rows + tallest - 1) // tallest
    height, taller = (rows, 0) if passes == 1 else divmod(rows, passes)
    upcoming, upcoming_stride, step = fetch
    # The passes over a strip share the fetching, so that memory is busy during all of them.
    step = step if passes == 1 else step // passes + 1
    column, address, groups, pieces = 0, strips.address, strips.groups, address_of(x) + skipped // SPAN * x.itemsize
    crossings = stack_room(CROSSINGS_BYTES)
    while column < columns:
        if crosser:
            groups = crossings
            call(crosser, (address, strips.stream_stride, crossings, inputs))
        row = 0
        for index in range(passes):
            count = height + (index < taller)
            right = (address, strips.stream_stride, groups)
            left = (pieces + row * x.strides[0], x.strides[0], skipped, inputs)
            result = (address_of(out) + 4 * (row * RESULT_WIDTH + column),)
            fetched = (upcoming + address - strips.address + index * step * turns, upcoming_stride, step)
            call(tiles[count - 1], right + left + result + fetched)
            row += count
        column, address, groups = column + strips.width, address + strips.strip_stride, groups + strips.groups_stride
