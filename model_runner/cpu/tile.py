"""Generates the innermost loop of every product, with all its sums in registers.

A tile multiplies a few rows of int16 by one strip: a few columns, stored as 32-bit words that each hold two
neighbours along the inner dimension, which is what x86's pair instructions read. Integer sums are exact, and they
become floats at fixed places, so a row's bits depend on neither the tile's height nor the instruction set.
"""

from functools import cache, reduce
from itertools import product
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from model_runner.cpu.emitter import F16, F32, I16, I32, I64, Emitter
from model_runner.cpu.instructions import InstructionSet
from model_runner.cpu.jit import FOLDER, Array
from model_runner.cpu.layout import FIELDS, PIECE, RESULT_WIDTH, RUN, SPAN, STREAMS, Format
from model_runner.cpu.machine import CACHE_LINE, emit_prefetch
from model_runner.cpu.simd import broadcast, call_llvm
from model_runner.disk_cache import kept

Sums = dict[tuple[int, int, int], Any]  # registers, by row, vector and shift


def tile_addresses(instructions: InstructionSet, form: Format) -> Array:
    """Entry r - 1 is the tile of r rows. `products.multiply` is its only caller."""
    address = _engine(instructions, form).get_function_address
    return np.array([address(f"tile{rows}") for rows in _heights(instructions, form)], np.int64)


def _heights(instructions: InstructionSet, form: Format) -> range:
    return range(1, instructions.rows[form.bits < 16] + 1)


@cache  # the engine owns the machine code
def _engine(instructions: InstructionSet, form: Format) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    processor, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(processor, features, opt=3, jit=True)
    causes = llvm.llvm_version_info, processor, features, instructions.name, form
    code = kept(FOLDER, causes, lambda: machine.emit_object(tile_module(instructions, form, machine)))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def tile_module(instructions: InstructionSet, form: Format, machine: Any) -> Any:
    source = ir.Module()
    source.triple = machine.triple
    for rows in _heights(instructions, form):
        _Tile(source, instructions, form, rows).emit()
    module = llvm.parse_assembly(str(source))
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()  # variables become registers; the loops are already as they should be
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


class _Tile(Emitter):
    def __init__(self, module: Any, instructions: InstructionSet, form: Format, rows: int) -> None:
        super().__init__(module, f"tile{rows}", arguments=10)
        self.instructions, self.form, self.rows, self.lanes = instructions, form, rows, instructions.lanes
        self.vectors, self.turn_bytes = instructions.columns // self.lanes, 4 * instructions.columns
        # For one row, widening is half of the work. So the middle codes stay in place, and their sums are shifted.
        self.shifts = [0, 4, 8, 0] if (rows, form.bits) == (1, 4) else [0] * (16 // form.bits)
        x, row_stride, self.skipped, self.inputs, strip, stream_stride, groups, *rest = self.arguments
        self.out, fetched, self.fetch_step = rest
        self.x, self.strip, self.groups, self.fetched = map(self.variable, (x, strip, groups, fetched))
        self.streams = [self.b.mul(stream_stride, I64(stream)) for stream in range(STREAMS)]
        self.row_starts = [self.b.mul(row_stride, I64(row)) for row in range(rows)]
        # What a sum is added to: `out`, except that a product's first sum starts from zeros.
        zeros = cgutils.global_constant(self.b, f"zeros{rows}", ir.ArrayType(F32, rows * RESULT_WIDTH)(None))
        continuing = self.b.icmp_signed("!=", self.skipped, I64(0))
        self.before = self.variable(self.b.select(continuing, self.out, self.b.ptrtoint(zeros, I64)))

    def emit(self) -> None:
        b, group = self.b, self.form.group
        with self.repeat(self.inputs, SPAN) as left:
            piece, count = self.advance(self.x, PIECE.itemsize), call_llvm(b, "llvm.smin.i64", I64, left, I64(SPAN))
            values = self.variable(b.add(piece, b.shl(self.skipped, I64(1))))
            if group:
                runs = self.variable(piece)
                with self.repeat(count, group):
                    self._scale_out(self._sum(values, I64(group)), piece, self.advance(runs, 4 * group // RUN))
            else:
                self._scale_out(self._sum(values, count), piece)
        b.ret_void()

    def _sum(self, values: Any, count: Any) -> Sums:
        zero = ir.VectorType(I32, self.lanes * self.instructions.sums_per_word)(None)
        cells = product(range(self.rows), range(self.vectors), set(self.shifts))
        sums, step = {cell: self.variable(zero) for cell in cells}, self.form.inputs_per_turn
        with self.repeat(count, step):
            self._turn(sums, self.advance(values, 2 * step))
        return sums

    def _turn(self, sums: Sums, values: Any) -> None:
        b, pairs, ahead = self.b, ir.VectorType(I16, 2 * self.lanes), self.advance(self.fetched, self.fetch_step)
        for pair, (stream, field) in enumerate(product(self.streams, range(len(self.shifts)))):
            if field == 0:
                self._fetch_turn(ahead, stream)
            # A tall tile has no registers to keep the words in, so it loads them again for each field.
            if field == 0 or self.rows > 4:
                strip = self.advance(self.strip, 0)  # hides from LLVM that it has loaded them before
                words = [self.load(pairs, strip, stream, 4 * self.lanes * vector) for vector in range(self.vectors)]
            weights = [self._widen(word, field) for word in words]
            for row in range(self.rows):
                x = b.bitcast(broadcast(b, self.load(I32, values, self.row_starts[row], 4 * pair), self.lanes), pairs)
                for vector, w in enumerate(weights):
                    cell = sums[row, vector, self.shifts[field]]
                    b.store(self.instructions.multiply_add(b, b.load(cell), x, w), cell)
        self.advance(self.strip, self.turn_bytes)

    def _fetch_turn(self, *address: Any) -> None:
        for line in range(0, self.turn_bytes, CACHE_LINE):
            emit_prefetch(self.b, self.pointer(I64, *address, line))

    def _widen(self, halves: Any, field: int) -> Any:
        """One field's codes, still shifted left by `self.shifts[field]`."""
        bits, count, shift = self.form.bits, halves.type.count, self.shifts[field]
        if bits * field > shift:
            halves = self.b.lshr(halves, halves.type([bits * field] * count))
        return self.b.and_(halves, halves.type([2**bits - 1 << shift] * count)) if bits * (field + 1) < 16 else halves

    def _scale_out(self, sums: Sums, piece: Any, run: Any = None) -> None:
        """`run` is `piece`, moved on by a float for each run before the group."""
        b, floats = self.b, ir.VectorType(F32, self.lanes)

        def fma(*operands: Any) -> Any:
            return call_llvm(b, f"llvm.fma.v{self.lanes}f32", floats, *operands)

        def of_row(row: int, at: Any, name: str) -> Any:
            return broadcast(b, self.load(F32, at, self.row_starts[row], FIELDS[name]), self.lanes)

        if self.form.group:
            at, halves = self.advance(self.groups, self.turn_bytes), ir.VectorType(F16, self.lanes)
            self._fetch_turn(at, 4 * self.turn_bytes)
        for vector in range(self.vectors):
            if self.form.group:
                places = (2 * self.lanes * index for index in (vector, self.vectors + vector))
                group_scale, group_zero = (b.fpext(self.load(halves, at, place), floats) for place in places)
            for row in range(self.rows):
                value, scale = b.sitofp(self._total(sums, row, vector), floats), of_row(row, piece, "scale")
                if self.form.group:
                    x_sum = of_row(row, run, "sums" if self.form.group == RUN else "double_sums")
                    value, scale = fma(b.fneg(group_zero), x_sum, b.fmul(value, scale)), group_scale
                place = 4 * (row * RESULT_WIDTH + vector * self.lanes)
                self.store(fma(value, scale, self.load(floats, b.load(self.before), place)), self.out, place)
        b.store(self.out, self.before)

    def _total(self, sums: Sums, row: int, vector: int) -> Any:
        b, parts = self.b, {shift: self.b.load(sums[row, vector, shift]) for shift in self.shifts}
        total = reduce(b.add, (b.ashr(part, part.type([shift] * part.type.count)) for shift, part in parts.items()))
        if self.instructions.sums_per_word == 1:
            return total
        picks = (ir.VectorType(I32, self.lanes)(list(range(half, 2 * self.lanes, 2))) for half in (0, 1))
        return b.add(*(b.shuffle_vector(total, total, pick) for pick in picks))
