"""Generates the innermost loop of every product, with all its sums in registers.

A tile multiplies a few rows of int16 by one strip: a few columns, stored as 32-bit words that each hold two
neighbours along the inner dimension, which is what x86's pair instructions read. Integer sums are exact, and they
become floats at fixed places, so a row's bits depend on neither the tile's height nor the instruction set.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import product
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from model_runner.cpu.emitter import F16, F32, I32, I64, emit_stack_room, filled
from model_runner.cpu.instructions import InstructionSet
from model_runner.cpu.layout import FIELDS, PIECE, RESULT_WIDTH, RUN, SPAN, STREAMS, Format
from model_runner.cpu.simd import broadcast, call_llvm
from model_runner.cpu.strip_reader import StripReader

Sums = dict[tuple[int, int, int], Any]  # registers, by row, vector and shift


class Tile(StripReader):
    turns = 1  # that the innermost loop takes at once

    def __init__(self, module: Any, instructions: InstructionSet, form: Format, rows: int) -> None:
        super().__init__(module, f"tile{rows}", 8, instructions, form)
        self.rows, self.cells = rows, [(row, vector) for vector in range(self.vectors) for row in range(rows)]
        self.floats = ir.VectorType(F32, self.lanes)
        # For one row, widening is half of the work. So the middle codes stay in place, and their sums are shifted.
        self.shifts = [0, 4, 8, 0] if (rows, form.bits) == (1, 4) else [0] * form.fields
        self.pieces, row_stride, self.skipped, self.inputs, self.out, *fetching = self.own_arguments
        fetched, fetched_stride, self.fetch_step = fetching
        self.x, self.fetched = self.variable(self.pieces), self.variable(fetched)
        self.row_starts = self.multiples(row_stride, rows)
        # Only a tile of int16 can be reading a copy while it fetches the original.
        self.fetched_streams = self.multiples(fetched_stride, STREAMS) if form.bits == 16 else self.streams
        # What a sum is added to: `out`, except that a product's first sum starts from zeros.
        zeros = cgutils.global_constant(self.b, f"zeros{rows}", ir.ArrayType(F32, rows * RESULT_WIDTH)(None))
        self.zeros, continuing = self.b.ptrtoint(zeros, I64), self.b.icmp_signed("!=", self.skipped, I64(0))
        self.before = self.variable(self.b.select(continuing, self.out, self.zeros))

    def emit(self) -> None:
        b = self.b
        with self.repeat(self.inputs, SPAN) as left:
            piece, count = self.advance(self.x, PIECE.itemsize), call_llvm(b, "llvm.smin.i64", I64, left, I64(SPAN))
            values = self.variable(b.add(piece, b.shl(b.urem(self.skipped, I64(SPAN)), I64(1))))
            if not self.form.group:
                self._add_out(piece, self._piece_sums(piece, values, count))
            elif self.form.stepped:
                self._add_out(piece, self._stepped_sums(piece, values, count))
            else:
                for sums, run, group in self._groups(piece, values, count):
                    self._add_out(piece, self._scaled_sums(sums, run, group))
        b.ret_void()

    def _piece_sums(self, piece: Any, values: Any, count: Any) -> Iterator[Any]:
        sums = self._sum(values, count)
        return (self.b.sitofp(self._total(sums, *cell), self.floats) for cell in self.cells)

    def _stepped_sums(self, piece: Any, values: Any, count: Any) -> Iterator[Any]:
        """Exactly those that the restored weights would give. Parts may wrap around, but the whole fits."""
        b, totals, so_far = self.b, emit_stack_room(self.b, len(self.cells) * 4 * self.lanes), self.variable(self.zeros)
        places = range(0, len(self.cells) * 4 * self.lanes, 4 * self.lanes)
        for sums, run, group in self._groups(piece, values, count):
            for (row, vector), place in zip(self.cells, places, strict=True):
                if row == 0:
                    step, offset = (b.sext(v, self.integers) for v in self.steps_and_offsets(group, vector))
                total = b.sub(b.mul(self._total(sums, row, vector), step), b.mul(self._x_sum(row, run), offset))
                self.store(b.add(total, self.load(self.integers, b.load(so_far), place)), totals, place)
            b.store(totals, so_far)
        return (b.sitofp(self.load(self.integers, totals, place), self.floats) for place in places)

    def _scaled_sums(self, sums: Sums, run: Any, group: Any) -> Iterator[Any]:
        b = self.b
        for row, vector in self.cells:
            if row == 0:
                scale, zero = self.steps_and_offsets(group, vector)
                scale = b.fpext(b.bitcast(scale, ir.VectorType(F16, self.lanes)), self.floats)
            total = b.sub(self._total(sums, row, vector), b.mul(self._x_sum(row, run), b.sext(zero, self.integers)))
            yield b.fmul(b.sitofp(total, self.floats), scale)

    def _groups(self, piece: Any, values: Any, count: Any) -> Iterator[tuple[Sums, Any, Any]]:
        """A loop. Gives the sums of a group's codes, `piece` moved on to that group's run, and the group's address."""
        assert self.form.group
        runs = self.variable(piece)
        with self.repeat(count, self.form.group):
            sums = self._sum(values, I64(self.form.group))
            yield sums, self.advance(runs, 4 * self.form.group // RUN), self.next_group(fetch_ahead=4)

    def _sum(self, values: Any, count: Any) -> Sums:
        cells = product(range(self.rows), range(self.vectors), set(self.shifts))
        sums, step = {cell: self._new_sum(*cell[:2]) for cell in cells}, self.turns * self.form.inputs_per_turn
        with self.repeat(count, step):
            self._turn(sums, self.advance(values, 2 * step))
        return sums

    def _new_sum(self, row: int, vector: int) -> Any:
        return self.variable(ir.VectorType(I32, self.lanes * self.instructions.sums_per_word)(None))

    def _turn(self, sums: Sums, values: Any) -> None:
        b, words, turn = self.b, self.form.words, self.advance(self.strip, 0)
        ahead = self.advance(self.fetched, b.mul(self.fetch_step, I64(words)))
        for pair, (stream, field) in enumerate(product(range(STREAMS), range(self.form.fields))):
            if field < words:
                self.fetch_turn(ahead, self.fetched_streams[stream], field * self.turn_bytes)
            weights = self.weights(turn, stream, field, self.shifts[field])
            for row in range(self.rows):
                x = b.bitcast(self._of_row(row, I32, values, 4 * pair), self.pairs)
                for vector, w in enumerate(weights):
                    cell = sums[row, vector, self.shifts[field]]
                    b.store(self.instructions.multiply_add(b, b.load(cell), x, w), cell)
        self.advance(self.strip, words * self.turn_bytes)

    def _add_out(self, piece: Any, floats: Iterator[Any]) -> None:
        b = self.b
        for (row, vector), value in zip(self.cells, floats, strict=True):
            scale = self._of_row(row, F32, piece, FIELDS["scale"])
            place = 4 * (row * RESULT_WIDTH + vector * self.lanes)
            before = self.load(self.floats, b.load(self.before), place)
            self.store(call_llvm(b, f"llvm.fma.v{self.lanes}f32", self.floats, value, scale, before), self.out, place)
        b.store(self.out, self.before)

    def _of_row(self, row: int, kind: Any, at: Any, place: int) -> Any:
        return broadcast(self.b, self.load(kind, at, self.row_starts[row], place), self.lanes)

    def _x_sum(self, row: int, run: Any) -> Any:
        return self._of_row(row, I32, run, FIELDS["sums"] + (0 if self.form.group == RUN else 4 * SPAN // RUN))

    def _total(self, sums: Sums, row: int, vector: int) -> Any:
        b, parts = self.b, {shift: self.b.load(sums[row, vector, shift]) for shift in self.shifts}
        total = reduce(b.add, (b.ashr(part, filled(part, shift)) for shift, part in parts.items()))
        if self.instructions.sums_per_word == 1:
            return total
        picks = (self.integers(list(range(half, 2 * self.lanes, 2))) for half in (0, 1))
        return b.add(*(b.shuffle_vector(total, total, pick) for pick in picks))
