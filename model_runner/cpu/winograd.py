"""A tile for processors whose adders would stand idle beside their multipliers, as Zen 5's do.

Winograd's identity trades a multiply for two additions:

    x1 * w1 + x2 * w2 = (x1 + w2) * (x2 + w1) - x1 * x2 - w1 * w2

The last two terms, with their signs, are here called crossings. Each belongs to one row or one column, so it is worked
out once, and sums start from them. In integers the identity is exact, and this tile gives the plain one's bits, so long
as each x + w fits int16. Weights are kept small enough for that. Inputs would lose accuracy, so the few that are too
large are marked, and multiplied again.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from model_runner.cpu.emitter import I16, I32, I64, filled
from model_runner.cpu.jit import instruction
from model_runner.cpu.layout import FIELDS, STREAMS
from model_runner.cpu.simd import LANES, WORDS, call_llvm
from model_runner.cpu.tile import Sums, Tile

# Of the words of two turns, each is coupled with the next of its stream: so inputs 0 to 5 with 8 to 13. Leaving one
# stream plain shares the work among adders and multipliers.
TURNS, ORDER = 2, ((0, 4), (3,), (1, 5), (7,), (2, 6))
COUPLES = [places for places in ORDER if len(places) == 2]
APART = 2 * STREAMS  # in inputs
COUPLED = WORDS([-int(word % STREAMS < len(COUPLES)) for word in range(LANES)])
PEAK_LIMIT = 16383  # any two values within this can be added


@instruction
def crossing(typing: Any, values: Any) -> Any:
    """Of a row's or a column's int16. It may wrap around, as the sum that starts from it does."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        sums = cgutils.alloca_once_value(b, WORDS(None))
        for _, *both in _couples(b, context.make_array(values)(context, b, arguments[0])):
            for half in (0, 1):
                picks = WORDS(list(range(half, 2 * LANES, 2)))
                factors = (b.sext(b.shuffle_vector(side, side, picks), WORDS) for side in both)
                b.store(b.sub(b.load(sums), b.mul(*factors)), sums)
        return call_llvm(b, f"llvm.vector.reduce.add.v{LANES}i32", I32, b.and_(b.load(sums), COUPLED))

    return types.int32(values), emit


@instruction
def outliers(typing: Any, values: Any) -> Any:
    """A bit for each couple that holds a value past PEAK_LIMIT, at [pair of turns, stream]."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        bits = cgutils.alloca_once_value(b, I64(0))
        for index, *both in _couples(b, context.make_array(values)(context, b, arguments[0])):
            # Adding this sets the top bit of just those values.
            shifted = b.or_(*(b.add(side, filled(side, PEAK_LIMIT + 1)) for side in both))
            tops = b.and_(b.bitcast(shifted, WORDS), b.and_(COUPLED, WORDS([0x80008000] * LANES)))
            found = b.zext(b.bitcast(b.icmp_unsigned("!=", tops, WORDS(None)), ir.IntType(LANES)), I64)
            b.store(b.or_(b.load(bits), b.shl(found, b.mul(index, I64(LANES)))), bits)
        return b.load(bits)

    return types.int64(values), emit


def _couples(b: Any, array: Any) -> Iterator[tuple[Any, Any, Any]]:
    """A loop over whole 64s of values. Gives the count so far, the values of the even turns, and those of the odd."""
    kind = ir.VectorType(I16, 4 * LANES)
    picks = [ir.VectorType(I32, 2 * LANES)([i for i in range(kind.count) if i & APART == odd]) for odd in (0, APART)]
    with cgutils.for_range(b, b.udiv(array.nitems, I64(kind.count))) as loop:
        values = b.load(b.gep(b.bitcast(array.data, kind.as_pointer()), [loop.index]), align=2)
        yield loop.index, *(b.shuffle_vector(values, values, pick) for pick in picks)


class WinogradTile(Tile):
    """For int16, from the start of one piece. Its groups are the columns' crossings."""

    turns = TURNS

    def _new_sum(self, row: int, vector: int) -> Any:
        b, lanes, parts = self.b, self.lanes, self.instructions.sums_per_word
        of_columns = self.load(self.integers, b.load(self.groups), 4 * lanes * vector)
        crossings = b.add(of_columns, self._of_row(row, I32, self.pieces, FIELDS["crossing"]))
        firsts = [lanes if part else lane for lane in range(lanes) for part in range(parts)]
        return self.variable(b.shuffle_vector(crossings, self.integers(None), ir.VectorType(I32, len(firsts))(firsts)))

    def _piece_sums(self, piece: Any, values: Any, count: Any) -> Iterator[Any]:
        strip, sums = self.b.load(self.strip), self._sum(values, count)
        for row in range(self.rows):
            self._repair(sums, row, piece, strip)
        return (self.b.sitofp(self._total(sums, *cell), self.floats) for cell in self.cells)

    def _repair(self, sums: Sums, row: int, piece: Any, strip: Any) -> None:
        """Takes away what a marked couple gave, and adds the four products that it should have."""
        b, add, multiply_add = self.b, self.instructions.add, self.instructions.multiply_add
        for bit in self.set_bits(self.load(I64, piece, self.row_starts[row], FIELDS["outliers"])):
            turn, stream = b.mul(b.udiv(bit, I64(STREAMS)), I64(TURNS)), b.urem(bit, I64(STREAMS))
            values = b.add(piece, b.shl(b.add(b.mul(turn, I64(STREAMS)), stream), I64(2)))
            words = b.add(strip, b.add(b.mul(turn, I64(self.turn_bytes)), b.mul(stream, self.streams[1])))
            x1, x2 = (b.bitcast(self._of_row(row, I32, values, 4 * place), self.pairs) for place in COUPLES[0])
            for vector, (w1, w2) in enumerate(self._words_at(words, COUPLES[0])):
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
            words = list(self._words_at(self.advance(self.strip, 0), places))
            for row in range(self.rows):
                x = [b.bitcast(self._of_row(row, I32, values, 4 * place), self.pairs) for place in places]
                for vector, w in enumerate(words):
                    factors = (add(b, x[0], w[1]), add(b, x[1], w[0])) if len(places) == 2 else (x[0], w[0])
                    cell = sums[row, vector, 0]
                    b.store(self.instructions.multiply_add(b, b.load(cell), *factors), cell)
        self.advance(self.strip, self.turns * self.turn_bytes)

    def _words_at(self, turn: Any, places: tuple[int, ...]) -> Iterator[list[Any]]:
        """Loads one vector's words at a time."""
        for vector in range(0, self.turn_bytes, 4 * self.lanes):
            offsets = ((self.streams[p % STREAMS], p // STREAMS * self.turn_bytes + vector) for p in places)
            yield [self.load(self.pairs, turn, *offset) for offset in offsets]
