"""Generates the innermost loop of every product, with all its sums in registers.

A tile multiplies a few rows of int16 by one strip: a few columns, stored as 32-bit words that each hold two
neighbours along the inner dimension, which is what x86's pair instructions read. Integer sums are exact, and they
become floats at fixed places, so a row's bits depend on neither the tile's height nor the instruction set.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from model_runner.cpu.jit import Array
from model_runner.cpu.machine import emit_prefetch
from model_runner.cpu.simd import broadcast, call_llvm

GROUP = 256  # inputs that share a scale; their products are summed in int32
STREAMS = 4  # words of a column for each turn of the loop. Memory is faster when they come from places far apart.
UNROLL = 2 * STREAMS  # inputs for each turn; the inner dimension is a multiple
CACHE_LINE = 64
I16, I32, I64, F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


@dataclass(frozen=True)
class InstructionSet:
    name: str
    needs: tuple[str, ...]  # LLVM's names for the processor's features
    lanes: int  # words in a register
    rows: int  # the tallest tile that the registers hold
    columns: int  # in a strip
    multiply_add: Callable[[Any, Any, Any, Any], Any]  # (builder, sums, int16 pairs, int16 pairs) -> sums
    sums_per_word: int = 1


def _fused(name: str) -> Callable[..., Any]:
    return lambda b, sums, x, w: call_llvm(b, name, sums.type, sums, x, w)


def _multiply_then_add(name: str) -> Callable[..., Any]:
    def emit(b: Any, sums: Any, x: Any, w: Any) -> Any:
        added = b.add(sums, call_llvm(b, name, sums.type, x, w))
        # An empty instruction. Without it LLVM regroups the unrolled additions, and runs out of registers.
        return b.asm(ir.FunctionType(sums.type, [sums.type]), "", "=v,0", [added], side_effect=True)

    return emit


def _widening(b: Any, sums: Any, x: Any, w: Any) -> Any:
    return b.add(sums, b.mul(b.sext(x, sums.type), b.sext(w, sums.type)))


INSTRUCTION_SETS = (  # the fastest first
    InstructionSet("avx512-vnni", ("avx512bw", "avx512vnni"), 16, 6, 64, _fused("llvm.x86.avx512.vpdpwssd.512")),
    InstructionSet("avx512", ("avx512bw",), 16, 6, 64, _multiply_then_add("llvm.x86.avx512.pmaddw.d.512")),
    InstructionSet("avx-vnni", ("avxvnni", "fma"), 8, 6, 16, _fused("llvm.x86.avx512.vpdpwssd.256")),
    InstructionSet("avx2", ("avx2", "fma"), 8, 6, 16, _multiply_then_add("llvm.x86.avx2.pmadd.wd")),
    InstructionSet("portable", (), 4, 3, 16, _widening, sums_per_word=2),
)


def host_instruction_sets() -> list[InstructionSet]:
    features = llvm.get_host_cpu_features()
    return [candidate for candidate in INSTRUCTION_SETS if all(features.get(need) for need in candidate.needs)]


def tile_addresses(instructions: InstructionSet) -> Array:
    """Entry r - 1 is the tile of r rows. `products.multiply` is its only caller, and names its arguments."""
    engine = _compile(instructions)
    return np.array([engine.get_function_address(f"tile{rows + 1}") for rows in range(instructions.rows)], np.int64)


@cache  # the engine owns the machine code
def _compile(instructions: InstructionSet) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=3, jit=True
    )
    engine = llvm.create_mcjit_compiler(tile_module(instructions, machine), machine)
    engine.finalize_object()
    return engine


def tile_module(instructions: InstructionSet, machine: Any) -> Any:
    source = ir.Module()
    source.triple = machine.triple
    for rows in range(1, instructions.rows + 1):
        _Tile(ir.Function(source, ir.FunctionType(ir.VoidType(), [I64] * 13), f"tile{rows}"), instructions, rows).emit()
    module = llvm.parse_assembly(str(source))
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()  # variables become registers; the loops are already as they should be
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


class _Tile:
    def __init__(self, function: Any, instructions: InstructionSet, rows: int) -> None:
        self.b = ir.IRBuilder(function.append_basic_block())
        self.instructions, self.rows, self.lanes = instructions, rows, instructions.lanes
        self.vectors = instructions.columns // self.lanes
        self.x, self.x_stride, self.scales, self.scales_stride, *rest = function.args
        strip, self.turn_stride, self.stream_stride, self.inputs, *rest = rest
        self.out, self.out_stride, self.accumulate, prefetch, self.prefetch_step = rest
        self.strip, self.prefetch = (cgutils.alloca_once_value(self.b, start) for start in (strip, prefetch))

    def emit(self) -> None:
        b = self.b
        zero = ir.VectorType(I32, self.lanes * self.instructions.sums_per_word)(None)
        with cgutils.for_range_slice(b, I64(0), self.inputs, I64(GROUP)) as (first, group):
            sums = [[cgutils.alloca_once_value(b, zero) for _ in range(self.vectors)] for _ in range(self.rows)]
            last = call_llvm(b, "llvm.smin.i64", I64, b.add(first, I64(GROUP)), self.inputs)
            with cgutils.for_range_slice(b, b.shl(first, I64(1)), b.shl(last, I64(1)), I64(2 * UNROLL)) as (offset, _):
                self._multiply(sums, offset)
            with b.if_else(b.icmp_signed("!=", b.or_(first, self.accumulate), I64(0))) as (adding, starting):
                with adding:
                    self._scale_out(sums, group, add=True)
                with starting:
                    self._scale_out(sums, group, add=False)
        b.ret_void()

    def _multiply(self, sums: list[list[Any]], offset: Any) -> None:
        b, pairs = self.b, ir.VectorType(I16, 2 * self.lanes)
        strip, ahead = self._advance(self.strip, self.turn_stride), self._advance(self.prefetch, self.prefetch_step)
        for pair in range(STREAMS):
            stream = b.mul(self.stream_stride, I64(pair))
            for line in range(0, 4 * self.instructions.columns, CACHE_LINE):
                emit_prefetch(b, b.add(b.add(ahead, stream), I64(line)))
            weights = [self._load(pairs, strip, stream, I64(4 * self.lanes * v)) for v in range(self.vectors)]
            for row in range(self.rows):
                word = self._load(I32, self.x, b.mul(self.x_stride, I64(row)), offset, I64(4 * pair))
                x = b.bitcast(broadcast(b, word, self.lanes), pairs)
                for cell, w in zip(sums[row], weights, strict=True):
                    b.store(self.instructions.multiply_add(b, b.load(cell), x, w), cell)

    def _scale_out(self, sums: list[list[Any]], group: Any, add: bool) -> None:
        b, floats = self.b, ir.VectorType(F32, self.lanes)
        for row in range(self.rows):
            scale = self._load(F32, self.scales, b.mul(self.scales_stride, I64(row)), b.shl(group, I64(2)))
            scale = broadcast(b, scale, self.lanes)
            for vector, cell in enumerate(sums[row]):
                out = self._pointer(floats, self.out, b.mul(self.out_stride, I64(row)), I64(vector * self.lanes * 4))
                value = b.sitofp(self._sum_by_word(b.load(cell)), floats)
                before = b.load(out, align=4) if add else floats(None)
                b.store(call_llvm(b, f"llvm.fma.v{self.lanes}f32", floats, value, scale, before), out, align=4)

    def _sum_by_word(self, sums: Any) -> Any:
        if self.instructions.sums_per_word == 1:
            return sums
        picks = (ir.VectorType(I32, self.lanes)(list(range(half, 2 * self.lanes, 2))) for half in (0, 1))
        return self.b.add(*(self.b.shuffle_vector(sums, sums, pick) for pick in picks))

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
