"""Generates the innermost loop of every product, with all its sums in registers.

A tile multiplies a few rows of int16 by one strip: a few columns, stored as 32-bit words that each hold two
neighbours along the inner dimension, which is what x86's pair instructions read. Integer sums are exact, and they
become floats at fixed places, so a row's bits depend on neither the tile's height nor the instruction set.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce
from itertools import product
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from model_runner.cpu.jit import Array, kept
from model_runner.cpu.machine import emit_prefetch
from model_runner.cpu.simd import broadcast, call_llvm

GROUP = 256  # inputs that share a scale; their products are summed in int32
RUN = 32  # the left side gives its scale, and the sum of its values, for each run of this many inputs
STREAMS = 4  # words of a column for each turn of the loop. Memory is faster when they come from places far apart.
CACHE_LINE = 64
I16, I32, I64, F16, F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.HalfType(), ir.FloatType()
Sums = dict[tuple[int, int, int], Any]  # registers, by row, vector and shift


@dataclass(frozen=True)
class Format:
    """Each half of a word holds one int16, or several unsigned codes for successive pairs, lowest bits first."""

    bits: int
    group: int | None = None  # inputs of a column that share a float16 scale and zero, kept in one more stream

    @property
    def inputs_per_turn(self) -> int:
        return STREAMS * 32 // self.bits


@dataclass(frozen=True)
class InstructionSet:
    name: str
    needs: tuple[str, ...]  # LLVM's names for the processor's features
    lanes: int  # words in a register
    rows: tuple[int, int]  # the tallest tile that the registers hold: for int16, and for codes that it must widen
    columns: int  # in a strip
    multiply_add: Callable[[Any, Any, Any, Any], Any]  # (builder, sums, int16 pairs, int16 pairs) -> sums
    sums_per_word: int = 1

    def heights(self, form: Format) -> range:
        return range(1, self.rows[form.bits < 16] + 1)


def _fused(name: str) -> Callable[..., Any]:
    return lambda b, sums, x, w: _in_order(b, call_llvm(b, name, sums.type, sums, x, w))


def _multiply_then_add(name: str) -> Callable[..., Any]:
    return lambda b, sums, x, w: _in_order(b, b.add(sums, call_llvm(b, name, sums.type, x, w)))


def _in_order(b: Any, sums: Any) -> Any:
    """An empty instruction. Without it LLVM regroups the unrolled additions, and runs out of registers."""
    return b.asm(ir.FunctionType(sums.type, [sums.type]), "", "=v,0", [sums], side_effect=True)


def _widening(b: Any, sums: Any, x: Any, w: Any) -> Any:
    return b.add(sums, b.mul(b.sext(x, sums.type), b.sext(w, sums.type)))


INSTRUCTION_SETS = (  # the fastest first
    InstructionSet("avx512-vnni", ("avx512bw", "avx512vnni"), 16, (6, 4), 64, _fused("llvm.x86.avx512.vpdpwssd.512")),
    InstructionSet("avx512", ("avx512bw",), 16, (4, 4), 64, _multiply_then_add("llvm.x86.avx512.pmaddw.d.512")),
    InstructionSet("avx-vnni", ("avxvnni", "fma"), 8, (6, 4), 16, _fused("llvm.x86.avx512.vpdpwssd.256")),
    InstructionSet("avx2", ("avx2", "fma"), 8, (6, 4), 16, _multiply_then_add("llvm.x86.avx2.pmadd.wd")),
    InstructionSet("portable", (), 4, (3, 2), 16, _widening, sums_per_word=2),
)


def host_instruction_sets() -> list[InstructionSet]:
    features = llvm.get_host_cpu_features()
    return [candidate for candidate in INSTRUCTION_SETS if all(features.get(need) for need in candidate.needs)]


def tile_addresses(instructions: InstructionSet, form: Format) -> Array:
    """Entry r - 1 is the tile of r rows. `products.multiply` is its only caller, and names its arguments."""
    engine = _compile(instructions, form)
    return np.array([engine.get_function_address(f"tile{rows}") for rows in instructions.heights(form)], np.int64)


@cache  # the engine owns the machine code
def _compile(instructions: InstructionSet, form: Format) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    processor, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(processor, features, opt=3, jit=True)
    causes = llvm.llvm_version_info, processor, features, instructions.name, form
    name = f"tiles-{hashlib.sha256(repr(causes).encode()).hexdigest()[:16]}.o"
    code = kept(name, lambda: machine.emit_object(tile_module(instructions, form, machine)))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def tile_module(instructions: InstructionSet, form: Format, machine: Any) -> Any:
    source = ir.Module()
    source.triple = machine.triple
    for rows in instructions.heights(form):
        _Tile(
            ir.Function(source, ir.FunctionType(ir.VoidType(), [I64] * 14), f"tile{rows}"), instructions, form, rows
        ).emit()
    module = llvm.parse_assembly(str(source))
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()  # variables become registers; the loops are already as they should be
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


class _Tile:
    def __init__(self, function: Any, instructions: InstructionSet, form: Format, rows: int) -> None:
        self.b = ir.IRBuilder(function.append_basic_block())
        self.instructions, self.form, self.rows, self.lanes = instructions, form, rows, instructions.lanes
        self.vectors = instructions.columns // self.lanes
        # For one row, widening is half of the work. So the middle codes stay in place, and their sums are shifted.
        self.shifts = [0, 4, 8, 0] if (rows, form.bits) == (1, 4) else [0] * (16 // form.bits)
        self.x, self.x_stride, self.scales, self.scales_stride, *rest = function.args
        strip, self.turn_stride, self.stream_stride, groups, self.inputs, *rest = rest
        self.out, self.out_stride, add, prefetch, self.prefetch_step = rest
        # What a group's products are added to: `out`, except that the first group may start from a row of zeros.
        adding, zeros = self.b.icmp_signed("!=", add, I64(0)), ir.VectorType(F32, instructions.columns)(None)
        zeros = self.b.ptrtoint(cgutils.global_constant(self.b, f"zeros{rows}", zeros), I64)
        self.before = cgutils.alloca_once_value(self.b, self.b.select(adding, self.out, zeros))
        self.before_stride = cgutils.alloca_once_value(self.b, self.b.select(adding, self.out_stride, I64(0)))
        self.strip, self.groups, self.prefetch = (
            cgutils.alloca_once_value(self.b, a) for a in (strip, groups, prefetch)
        )

    def emit(self) -> None:
        b, group = self.b, I64(self.form.group or GROUP)
        zero = ir.VectorType(I32, self.lanes * self.instructions.sums_per_word)(None)
        with cgutils.for_range_slice(b, I64(0), self.inputs, group) as (first, _):
            cells = product(range(self.rows), range(self.vectors), set(self.shifts))
            sums = {cell: cgutils.alloca_once_value(b, zero) for cell in cells}
            last = call_llvm(b, "llvm.smin.i64", I64, b.add(first, group), self.inputs)
            if self.form.group == self.form.inputs_per_turn:
                self._multiply(sums, b.shl(first, I64(1)))
            else:
                turn_bytes = I64(2 * self.form.inputs_per_turn)
                with cgutils.for_range_slice(b, b.shl(first, I64(1)), b.shl(last, I64(1)), turn_bytes) as (offset, _):
                    self._multiply(sums, offset)
            self._scale_out(sums, first)
            b.store(self.out, self.before)
            b.store(self.out_stride, self.before_stride)
        b.ret_void()

    def _multiply(self, sums: Sums, offset: Any) -> None:
        b, pairs, fields = self.b, ir.VectorType(I16, 2 * self.lanes), 16 // self.form.bits
        strip, ahead = self._advance(self.strip, self.turn_stride), self._advance(self.prefetch, self.prefetch_step)
        for pair in range(STREAMS * fields):
            stream, field = b.mul(self.stream_stride, I64(pair // fields)), pair % fields
            if field == 0:
                self._fetch_words(b.add(ahead, stream))
                words = [self._load(pairs, strip, stream, I64(4 * self.lanes * v)) for v in range(self.vectors)]
            weights = [self._widen(word, field) for word in words]
            for row in range(self.rows):
                word = self._load(I32, self.x, b.mul(self.x_stride, I64(row)), offset, I64(4 * pair))
                x = b.bitcast(broadcast(b, word, self.lanes), pairs)
                for vector, w in enumerate(weights):
                    cell = sums[row, vector, self.shifts[field]]
                    b.store(self.instructions.multiply_add(b, b.load(cell), x, w), cell)

    def _fetch_words(self, address: Any) -> None:
        for line in range(0, 4 * self.instructions.columns, CACHE_LINE):
            emit_prefetch(self.b, self.b.add(address, I64(line)))

    def _widen(self, halves: Any, field: int) -> Any:
        """One field's codes, still shifted left by `self.shifts[field]`."""
        bits, count, kept = self.form.bits, halves.type.count, self.shifts[field]
        if bits * field > kept:
            halves = self.b.lshr(halves, halves.type([bits * field] * count))
        return self.b.and_(halves, halves.type([2**bits - 1 << kept] * count)) if bits * (field + 1) < 16 else halves

    def _scale_out(self, sums: Sums, first: Any) -> None:
        b, floats = self.b, ir.VectorType(F32, self.lanes)

        def fma(*operands: Any) -> Any:
            return call_llvm(b, f"llvm.fma.v{self.lanes}f32", floats, *operands)

        if self.form.group:
            at, halves = self._advance(self.groups, I64(4 * self.instructions.columns)), ir.VectorType(F16, self.lanes)
            self._fetch_words(b.add(at, I64(16 * self.instructions.columns)))
        for vector in range(self.vectors):
            if self.form.group:
                places = (I64(2 * (vector * self.lanes + part)) for part in (0, self.instructions.columns))
                group_scale, group_zero = (b.fpext(self._load(halves, at, place), floats) for place in places)
            for row in range(self.rows):
                run = b.add(b.add(self.scales, b.mul(self.scales_stride, I64(row))), b.udiv(first, I64(RUN // 8)))
                scale = broadcast(b, self._load(F32, run), self.lanes)
                value = b.sitofp(self._total(sums, row, vector), floats)
                if self.form.group:
                    x_sum = reduce(
                        b.fadd, (self._load(F32, run, I64(8 * i + 4)) for i in range(self.form.group // RUN))
                    )
                    value = fma(b.fneg(group_zero), broadcast(b, x_sum, self.lanes), b.fmul(value, scale))
                    scale = group_scale
                column = I64(vector * self.lanes * 4)
                before = self._load(floats, b.load(self.before), b.mul(b.load(self.before_stride), I64(row)), column)
                out = self._pointer(floats, self.out, b.mul(self.out_stride, I64(row)), column)
                b.store(fma(value, scale, before), out, align=4)

    def _total(self, sums: Sums, row: int, vector: int) -> Any:
        b, parts = self.b, {shift: self.b.load(sums[row, vector, shift]) for shift in self.shifts}
        total = reduce(b.add, (b.ashr(part, part.type([shift] * part.type.count)) for shift, part in parts.items()))
        if self.instructions.sums_per_word == 1:
            return total
        picks = (ir.VectorType(I32, self.lanes)(list(range(half, 2 * self.lanes, 2))) for half in (0, 1))
        return b.add(*(b.shuffle_vector(total, total, pick) for pick in picks))

    def _advance(self, cursor: Any, step: Any) -> Any:
        before = self.b.load(cursor)
        self.b.store(self.b.add(before, step), cursor)
        return before

    def _pointer(self, kind: Any, address: Any, *offsets: Any) -> Any:
        for offset in offsets:
            address = self.b.add(address, offset)
        return self.b.inttoptr(address, kind.as_pointer())

    def _load(self, kind: Any, address: Any, *offsets: Any) -> Any:
        return self.b.load(self._pointer(kind, address, *offsets), align=4)
