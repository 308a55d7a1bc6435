"""A tile for processors whose adders would stand idle beside their multipliers, as Zen 5's do.

Winograd's identity trades a multiply for two additions:

    x1 * w1 + x2 * w2 = (x1 + w2) * (x2 + w1) - x1 * x2 - w1 * w2

The last two terms, here called crossings, belong to one row or one column, so they are worked out once. In integers
the identity is exact, and this tile gives the plain one's bits, so long as each x + w fits int16. Weights are kept
small enough for that. Inputs would lose accuracy, so the few that are too large are marked, and multiplied again.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from model_runner.cpu.emitter import I16, I32, I64
from model_runner.cpu.instructions import InstructionSet
from model_runner.cpu.jit import instruction
from model_runner.cpu.layout import FIELDS, SKIP, SPAN, STREAMS, Format
from model_runner.cpu.simd import call_llvm
from model_runner.cpu.strip_reader import StripReader
from model_runner.cpu.tile import Sums, Tile

# Of the words of two turns, each is coupled with the next of its stream: so inputs 0 to 5 with 8 to 13. Leaving one
# stream plain shares the work among adders and multipliers.
TURNS, ORDER = 2, ((0, 4), (3,), (1, 5), (7,), (2, 6))
COUPLES = [places for places in ORDER if len(places) == 2]
APART, COUPLED = 2 * STREAMS, 2 * len(COUPLES)  # in inputs
PEAK_LIMIT = 16383  # any two values within this can be added


@instruction
def crossing(typing: Any, values: Any) -> Any:
    """Of a row's int16. It may wrap around, as the sum that it is taken from does."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        wide = ir.VectorType(I32, APART)
        sums = cgutils.alloca_once_value(b, wide(None))
        for _, first, second in _halves(b, context.make_array(values)(context, b, arguments[0])):
            b.store(b.add(b.load(sums), b.mul(b.sext(first, wide), b.sext(second, wide))), sums)
        coupled = b.and_(b.load(sums), wide([-int(lane < COUPLED) for lane in range(APART)]))
        return call_llvm(b, f"llvm.vector.reduce.add.v{APART}i32", I32, coupled)

    return types.int32(values), emit


@instruction
def outliers(typing: Any, values: Any) -> Any:
    """A bit for each couple that holds a value past PEAK_LIMIT, at [pair of turns, stream]."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        bits = cgutils.alloca_once_value(b, I64(0))
        for index, *both in _halves(b, context.make_array(values)(context, b, arguments[0])):
            # Adding this sets the top bit of just those values.
            shifted = b.or_(*(b.add(half, half.type([PEAK_LIMIT + 1] * APART)) for half in both))
            tops = b.and_(b.bitcast(shifted, words := ir.VectorType(I32, STREAMS)), words([0x80008000] * STREAMS))
            found = b.zext(b.bitcast(b.icmp_unsigned("!=", tops, words(None)), ir.IntType(STREAMS)), I64)
            b.store(b.or_(b.load(bits), b.shl(found, b.mul(index, I64(STREAMS)))), bits)
        return b.and_(b.load(bits), I64(sum(1 << bit for bit in range(64) if bit % STREAMS < len(COUPLES))))

    return types.int64(values), emit


def _halves(b: Any, array: Any) -> Iterator[tuple[Any, Any, Any]]:
    """A loop over pairs of turns. Gives the pair's number, and each turn's values."""
    turns = b.bitcast(array.data, ir.VectorType(I16, APART).as_pointer())
    with cgutils.for_range_slice(b, I64(0), b.udiv(array.nitems, I64(APART)), I64(TURNS)) as (turn, index):
        yield index, *(b.load(b.gep(turns, [at]), align=2) for at in (turn, b.add(turn, I64(1))))


class WinogradTile(Tile):
    """For at most one piece of int16. Its groups are the columns' crossings."""

    turns = TURNS

    def _piece_sums(self, piece: Any, values: Any, count: Any) -> Iterator[Any]:
        b, strip = self.b, self.b.load(self.strip)
        sums = self._sum(values, count)
        for row in range(self.rows):
            self._repair(sums, row, piece, strip)
        of_rows = b.add(piece, b.udiv(b.urem(self.skipped, I64(SPAN)), I64(SKIP // 4)))
        for row, vector in self.cells:
            of_column = self.load(self.integers, b.load(self.groups), 4 * self.lanes * vector)
            crossings = b.add(of_column, self._of_row(row, I32, of_rows, FIELDS["crossings"]))
            yield b.sitofp(b.sub(self._total(sums, row, vector), crossings), self.floats)

    def _repair(self, sums: Sums, row: int, piece: Any, strip: Any) -> None:
        """Takes away what a marked couple gave, and adds the four products that it should have."""
        b, add, multiply_add = self.b, self.instructions.add, self.instructions.multiply_add
        for bit in self.set_bits(self.load(I64, piece, self.row_starts[row], FIELDS["outliers"])):
            turn, stream = b.mul(b.udiv(bit, I64(STREAMS)), I64(TURNS)), b.urem(bit, I64(STREAMS))
            values = b.add(piece, b.shl(b.add(b.mul(turn, I64(STREAMS)), stream), I64(2)))
            words = b.add(strip, b.add(b.mul(turn, I64(self.turn_bytes)), b.mul(stream, self.streams[1])))
            x1, x2 = (b.bitcast(self._of_row(row, I32, values, 4 * place), self.pairs) for place in COUPLES[0])
            for vector, (w1, w2) in enumerate(_words_at(self, words, COUPLES[0])):
                cell = sums[row, vector, 0]
                total = b.sub(b.load(cell), multiply_add(b, cell.type.pointee(None), add(b, x1, w2), add(b, x2, w1)))
                for factors in ((x1, w1), (x2, w2), (x1, x2), (w1, w2)):
                    total = multiply_add(b, total, *factors)
                b.store(total, cell)

    def _turn(self, sums: Sums, values: Any) -> None:
        b, add = self.b, self.instructions.add
        ahead = self.advance(self.fetched, b.mul(self.fetch_step, I64(self.turns)))
        for index, places in enumerate(ORDER):
            if index < STREAMS:  # there are at least two passes, so each fetches at most half as much as it reads
                self.fetch_turn(ahead, self.fetched_streams[index])
            words = list(_words_at(self, self.advance(self.strip, 0), places))
            for row in range(self.rows):
                x = [b.bitcast(self._of_row(row, I32, values, 4 * place), self.pairs) for place in places]
                for vector, w in enumerate(words):
                    factors = (add(b, x[0], w[1]), add(b, x[1], w[0])) if len(places) == 2 else (x[0], w[0])
                    cell = sums[row, vector, 0]
                    b.store(self.instructions.multiply_add(b, b.load(cell), *factors), cell)
        self.advance(self.strip, self.turns * self.turn_bytes)


class Crosser(StripReader):
    """Writes the crossings of a strip's columns, as its groups."""

    def __init__(self, module: Any, instructions: InstructionSet, form: Format) -> None:
        super().__init__(module, "cross", 1, instructions, form)

    def emit(self) -> None:
        b, sums = self.b, [self.new_sum() for _ in range(self.vectors)]
        with self.repeat(self.own_arguments[0], TURNS * self.form.inputs_per_turn):
            for places in COUPLES:
                for cell, w in zip(sums, _words_at(self, b.load(self.strip), places), strict=True):
                    b.store(self.instructions.multiply_add(b, b.load(cell), *w), cell)
            self.advance(self.strip, TURNS * self.turn_bytes)
        for vector, cell in enumerate(sums):
            self.store(self.by_word(b.load(cell)), b.load(self.groups), 4 * self.lanes * vector)
        b.ret_void()


def _words_at(reader: StripReader, turn: Any, places: tuple[int, ...]) -> Iterator[list[Any]]:
    """Loads one vector's words at a time."""
    for vector in range(0, reader.turn_bytes, 4 * reader.lanes):
        offsets = ((reader.streams[p % STREAMS], p // STREAMS * reader.turn_bytes + vector) for p in places)
        yield [reader.load(reader.pairs, turn, *offset) for offset in offsets]
