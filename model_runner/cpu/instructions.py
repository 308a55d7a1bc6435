"""What differs from one processor to the next: the multiply instruction, and the tile that its registers hold."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir

from model_runner.cpu.emitter import filled
from model_runner.cpu.layout import BLOCK_ROWS, FACTORS, NEGATIVE

MultiplyAdd = Callable[[Any, Any, Any, Any], Any]  # (builder, sums, int16 pairs, int16 pairs) -> sums
Unpack = Callable[[Any, Any, Any, int], Any]  # (builder, significands, factors, which byte of each half) -> int16


def _look_up(b: Any, significands: Any, factors: Any, byte: int) -> Any:
    table = ir.VectorType(ir.IntType(8), 2 * factors.type.count)(list(FACTORS) * (factors.type.count // 8))
    found = _in_order("vpshufb")(b, b.bitcast(table, factors.type), b.and_(factors, filled(factors, 15 << 8 * byte)))
    return _in_order("vpmaddubsw")(b, significands, found)


def _shift(b: Any, significands: Any, factors: Any, byte: int) -> Any:
    def field(halves: Any, mask: int) -> Any:
        return b.and_(b.lshr(halves, filled(halves, 8 * byte)), filled(halves, mask))

    size = b.lshr(b.shl(field(significands, 255), field(factors, NEGATIVE - 1)), filled(factors, 1))
    return b.select(b.icmp_unsigned("!=", field(factors, NEGATIVE), factors.type(None)), b.neg(size), size)


class Heights(NamedTuple):
    """Rows of the tallest tile for each kind of weight. Widening takes registers."""

    int16: int
    floats: int
    codes: int


@dataclass(frozen=True)
class InstructionSet:
    name: str
    needs: tuple[str, ...]  # LLVM's names for the processor's features
    multiply_add: MultiplyAdd
    lanes: int  # words in a register
    columns: int  # in a strip
    rows: Heights
    block_rows: int = 96  # that share one read of the weights; wide strips read the inputs less often, and allow more
    sums_per_word: int = 1
    fetch_into: int = 2  # the level of cache, for weights; Zen 5 does better with the first
    winograd_rows: int = 0  # of the tallest tile of winograd.py, where that pays
    add: Callable[[Any, Any, Any], Any] = ir.IRBuilder.add  # of int16 pairs, for that tile
    unpack: Unpack = _look_up  # 12-bit weights


# These are written as assembly because LLVM improves on its own intrinsics for the worse: it regroups the additions
# until registers run out, and for Intel's cores it splits the fused instruction in two, at half the speed.


def _fused(instruction: str, register: str) -> MultiplyAdd:
    def emit(b: Any, sums: Any, x: Any, w: Any) -> Any:
        signature = ir.FunctionType(sums.type, [sums.type, x.type, w.type])
        return b.asm(signature, f"{instruction} $3, $2, $0", f"={register},0,{register},{register}", [sums, x, w], True)

    return emit


def _multiply_then_add(b: Any, sums: Any, x: Any, w: Any) -> Any:
    signature = ir.FunctionType(ir.LiteralStructType([sums.type] * 2), [sums.type, x.type, w.type])
    both = b.asm(signature, "vpmaddwd $4, $3, $1; vpaddd $1, $0, $0", "=v,=v,0,v,v", [sums, x, w], True)
    return b.extract_value(both, 0)


def _in_order(instruction: str) -> Callable[[Any, Any, Any], Any]:
    def emit(b: Any, x: Any, y: Any) -> Any:
        return b.asm(ir.FunctionType(x.type, [x.type, y.type]), f"{instruction} $2, $1, $0", "=v,v,v", [x, y], True)

    return emit


def _widening(b: Any, sums: Any, x: Any, w: Any) -> Any:
    return b.add(sums, b.mul(b.sext(x, sums.type), b.sext(w, sums.type)))


_VNNI = InstructionSet(
    "avx512-vnni", ("avx512bw", "avx512vnni"), _fused("vpdpwssd", "v"), 16, 64, Heights(6, 6, 6), BLOCK_ROWS
)
_ZEN_NEEDS = (*_VNNI.needs, "sse4a")  # only AMD's processors have SSE4a
INSTRUCTION_SETS = (  # the fastest first
    replace(_VNNI, name="avx512-zen", needs=_ZEN_NEEDS, fetch_into=1, winograd_rows=5, add=_in_order("vpaddw")),
    _VNNI,
    InstructionSet("avx512", ("avx512bw",), _multiply_then_add, 16, 64, Heights(6, 5, 6), BLOCK_ROWS),
    InstructionSet("avx-vnni", ("avxvnni", "fma"), _fused("{vex} vpdpwssd", "x"), 8, 16, Heights(6, 5, 6)),
    InstructionSet("avx2", ("avx2", "fma"), _multiply_then_add, 8, 16, Heights(6, 4, 5)),
    InstructionSet("portable", (), _widening, 4, 16, Heights(3, 2, 2), sums_per_word=2, unpack=_shift),
)


def host_instruction_sets() -> list[InstructionSet]:
    features = llvm.get_host_cpu_features()
    return [candidate for candidate in INSTRUCTION_SETS if all(features.get(need) for need in candidate.needs)]
