"""Integer products: how floats become int16, how strips are laid out, and how tiles cover a product."""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from model_runner.cpu.jit import Array, instruction, native
from model_runner.cpu.layout import COPY_STREAM_STRIDE, COPY_WEIGHTS, RESULT_WIDTH, RUN, SPAN, STREAMS
from model_runner.cpu.machine import address_of, call, int32_pointer, prefetch_all
from model_runner.cpu.simd import (
    HALVES,
    LANES,
    WORDS,
    absolute,
    broadcast,
    fma,
    largest,
    load,
    maximum,
    sixteen_vectors,
    splat,
    store,
    total,
    total_of_each,
)
from model_runner.cpu.winograd import PEAK_LIMIT, crossing, outliers

INT16_LIMIT = 32767
# A dot product is at most the product of the two lengths, so vectors no longer than this cannot overflow int32.
# Scaling by length instead of by the largest value leaves about 13 bits for a typical value, and more for an outlier.
LENGTH_LIMIT = 46300
SMALLEST_SCALE = 1e-30
STEP_MARGIN = 1.04  # on a unit: rounding to codes, or their steps to integers, lengthens a vector by less than this
PASSES_A_PIECE = 3  # for each so many passes over it, a restored part is one piece longer

Right = tuple[int, int, int]  # a strip's address, its stream stride, and its groups
Fetch = tuple[int, int, int]  # an address, its stream stride, and how much of each stream goes with one turn


@native
def safe_scale(x: Array, peak_limit: int) -> np.float32:
    peak = squares = splat(0)
    for i in range(0, len(x), LANES):
        value = load(x, i)
        peak, squares = maximum(peak, absolute(value)), fma(value, value, squares)
    by_peak = largest(peak) * np.float32(1 / peak_limit)
    by_length = np.sqrt(total(squares)) * np.float32(1 / LENGTH_LIMIT)
    return np.float32(max(by_peak, by_length, np.float32(SMALLEST_SCALE)))


@native
def safe_unit(weights: Array) -> np.float32:
    """One scale for a whole column of weights."""
    unit = np.float32(0)
    for start in range(0, len(weights), SPAN):
        unit = max(unit, safe_scale(weights[start : start + SPAN], PEAK_LIMIT))
    return unit


@native
def round_to(out: Array, x: Array, scale: np.float32) -> None:
    inverse = splat(np.float32(1) / scale)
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
        piece, count = out[row, first // SPAN], min(SPAN, len(x) - first)
        piece.crossing, piece.outliers = crossing(piece.values[:count]), outliers(piece.values[:count])
        _sum_runs(piece.values, piece.sums)


@native
def _sum_runs(values: Array, sums: Array) -> None:
    """After rounding, so that a zero point takes away exactly what it added to the product."""
    lanes = sixteen_vectors()
    for run in range(SPAN // RUN):
        store(lanes, run * LANES, load(values, run * RUN) + load(values, run * RUN + LANES))
    for run in range(SPAN // RUN):
        store(lanes, (SPAN // RUN + run) * LANES, load(lanes, run * LANES) + load(lanes, (run ^ 1) * LANES))
    store(sums, 0, total_of_each(lanes))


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
    """What multiplies many rows by the same weights."""

    tiles: Array  # of int16; Winograd's, where that pays
    restorer: int


def strips_of(words: Array, bits: int, groups: Array | None = None) -> Strips:
    """From int32 [stream, strip, turn, column]. The caller keeps the arrays alive."""
    stream_stride, strip_stride = words.strides[:2]
    grouping = (0, 0) if groups is None else (groups.ctypes.data, groups.strides[0])
    return Strips(words.ctypes.data, words.shape[3], bits, strip_stride, stream_stride, *grouping)


@native
def shifted(strips: Strips, offset: int, groups_offset: int) -> Strips:
    return Strips(strips.address + offset, *strips[1:5], strips.groups + groups_offset, strips.groups_stride)


@native
def word_address(strips: Strips, strip: int, turn: int, stream: int) -> int:
    """Of one word of each of a strip's columns."""
    return strips.address + strip * strips.strip_stride + turn * 4 * strips.width + stream * strips.stream_stride


@native
def _place(strips: Strips, index: int) -> tuple[int, int, int]:
    """An input's turn, its stream, and its lowest bit in the word."""
    word, shift = divmod(index // 2 * strips.bits, 16)
    return word // STREAMS, word % STREAMS, index % 2 * 16 + shift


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
    for turn in range(len(values) // (2 * fields * STREAMS)):
        for stream in range(STREAMS):
            part, word = values[2 * fields * (turn * STREAMS + stream) :], np.uint64(0)
            for i in range(2 * fields):
                word |= np.uint64(np.uint16(part[i])) << np.uint64(i % 2 * 16 + i // 2 * bits)
            int32_pointer(word_address(strips, strip, turn, stream))[lane] = word


@native
def get_column(strips: Strips, column: int, out: Array) -> None:
    strip, lane = divmod(column, strips.width)
    for i in range(len(out)):
        turn, stream, shift = _place(strips, i)
        field = int32_pointer(word_address(strips, strip, turn, stream))[lane] >> shift
        out[i] = np.int16(field) if strips.bits == 16 else field & (1 << strips.bits) - 1


@native
def put_input(strips: Strips, index: int, values: Array) -> None:
    turn, stream, shift = _place(strips, index)
    for strip in range(len(values) // strips.width):
        words, source = word_address(strips, strip, turn, stream), values[strip * strips.width :]
        for lane in range(0, strips.width, LANES):
            _put_fields(words + 4 * lane, address_of(source[lane:]), shift, (1 << strips.bits) - 1 << shift)


@instruction
def _put_fields(typing: Any, words: Any, values: Any, shift: Any, mask: Any) -> Any:
    """Sixteen int16 replace the masked bits of sixteen words."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        at, source = (b.inttoptr(arguments[0], WORDS.as_pointer()), b.inttoptr(arguments[1], HALVES.as_pointer()))
        shifts, masks = (broadcast(b, b.trunc(number, WORDS.element)) for number in arguments[2:])
        fields = b.and_(b.shl(b.zext(b.load(source, align=2), WORDS), shifts), masks)
        b.store(b.or_(b.and_(b.load(at, align=4), b.not_(masks)), fields), at, align=4)

    return types.void(*[types.int64] * 4), emit


@native
def multiply(
    tiles: Array, x: Array, skipped: int, strips: Strips, inputs: int, columns: int, out: Array, upcoming: int
) -> None:
    """out = x @ strips[:inputs, :columns], meanwhile fetching strips of that shape at `upcoming`.

    If some inputs of x are `skipped`, this continues their product, and adds to `out`.
    Inputs are rounded up to whole turns, and columns to whole strips.
    """
    column, offset, groups = 0, 0, strips.groups
    while column < columns:
        right = strips.address + offset, strips.stream_stride, groups
        fetch = upcoming + offset, strips.stream_stride, 4 * strips.width
        _cover(tiles, x, skipped, right, inputs, strips.bits, address_of(out) + 4 * column, fetch)
        column, offset, groups = column + strips.width, offset + strips.strip_stride, groups + strips.groups_stride


@native
def multiply_in_parts(
    code: SharedCode, x: Array, strips: Strips, crossings: Array, inputs: int, copy: Array, out: Array
) -> None:
    """The bits of `multiply`, for many rows. All use a part of a strip while it is in the first cache, as int16.

    `crossings` are at [strip, piece, column]. They have no pieces unless the tiles are Winograd's.
    """
    passes = -(-len(x) // len(code.tiles))
    # A short part is restored faster, since it leaves room in the cache. A long one takes fewer calls in each pass.
    most = SPAN if crossings.size else min(COPY_WEIGHTS // strips.width, SPAN * -(-passes // PASSES_A_PIECE))
    group_bytes = strips.groups_stride * SPAN // inputs
    turn_bytes = strips.width * strips.bits // 4  # of each stream, for a turn of int16
    # Fetching a whole part ahead is further than memory likes, so it is held back by half of one pass's share.
    share = min(most, inputs) // (2 * STREAMS) * turn_bytes // passes
    lag = share // 2 if strips.bits == 16 else 0  # the restorer reads its part all at once
    words = strips.address  # strips lie end to end
    for strip in range(len(crossings)):
        for first in range(0, inputs, most):
            crossed = address_of(crossings[strip, first // SPAN])
            count, right = min(most, inputs - first), (words, strips.stream_stride, crossed)
            if strips.bits < 16:
                groups = strips.groups + strip * strips.groups_stride + first // SPAN * group_bytes
                call(code.restorer, (words, strips.stream_stride, groups, count, address_of(copy)))
                right = address_of(copy), COPY_STREAM_STRIDE, crossed
            words += count // (2 * STREAMS) * turn_bytes
            if crossings.size:
                prefetch_all(crossings[strip, first // SPAN + 1])  # past a strip's last lies the next strip's first
            fetch = words - lag, strips.stream_stride, turn_bytes
            _cover(code.tiles, x, first, right, count, 16, address_of(out) + 4 * strip * strips.width, fetch)


@native
def _cover(tiles: Array, x: Array, skipped: int, right: Right, inputs: int, bits: int, out: int, fetch: Fetch) -> None:
    """One strip, in as few passes as the tiles allow."""
    rows, tallest, turns = len(x), len(tiles), (inputs * bits + STREAMS * 32 - 1) // (STREAMS * 32)
    passes = 1 if rows <= tallest else (rows + tallest - 1) // tallest
    height, taller = (rows, 0) if passes == 1 else divmod(rows, passes)
    upcoming, upcoming_stride, step = fetch
    # The passes share the fetching, so that memory is busy during all of them.
    step = step if passes == 1 else step // passes + 1
    pieces = address_of(x) + skipped // SPAN * x.itemsize
    for index in range(passes):
        count = height + (index < taller)
        left = pieces, x.strides[0], skipped, inputs
        fetched = upcoming + index * step * turns, upcoming_stride, step
        call(tiles[count - 1], right + left + (out,) + fetched)
        pieces, out = pieces + count * x.strides[0], out + 4 * count * RESULT_WIDTH
