"""A tile for processors whose adders would stand idle beside their multipliers, as Zen 5's do.

Winograd's identity trades a multiply for two additions:

    x1 * w1 + x2 * w2 = (x1 + w2) * (x2 + w1) - x1 * x2 - w1 * w2

The last two terms, here called crossings, belong to one row or one column, so they are worked out once. In integers
the identity is exact, and this tile gives the plain one's bits, so long as each x + w fits int16.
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


@instruction
def crossing(typing: Any, values: Any) -> Any:
    """Of a row's int16. It may wrap around, as the sum that it is taken from does."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        array, wide = context.make_array(values)(context, b, arguments[0]), ir.VectorType(I32, APART)
        runs = b.bitcast(array.data, ir.VectorType(I16, APART).as_pointer())
        sums = cgutils.alloca_once_value(b, wide(None))
        with cgutils.for_range_slice(b, I64(0), b.udiv(array.nitems, I64(APART)), I64(2)) as (run, _):
            first, second = (b.sext(b.load(b.gep(runs, [at]), align=2), wide) for at in (run, b.add(run, I64(1))))
            b.store(b.add(b.load(sums), b.mul(first, second)), sums)
        coupled = b.and_(b.load(sums), wide([-int(lane < COUPLED) for lane in range(APART)]))
        return call_llvm(b, f"llvm.vector.reduce.add.v{APART}i32", I32, coupled)

    return types.int32(values), emit


class WinogradTile(Tile):
    """For at most one piece of int16. Its groups are the columns' crossings."""

    turns = TURNS

    def _piece_sums(self, piece: Any, values: Any, count: Any) -> Iterator[Any]:
        b, sums = self.b, self._sum(values, count)
        of_rows = b.add(piece, b.udiv(b.urem(self.skipped, I64(SPAN)), I64(SKIP // 4)))
        for row, vector in self.cells:
            of_column = self.load(self.integers, b.load(self.groups), 4 * self.lanes * vector)
            crossings = b.add(of_column, self._of_row(row, I32, of_rows, FIELDS["crossings"]))
            yield b.sitofp(b.sub(self._total(sums, row, vector), crossings), self.floats)

    def _turn(self, sums: Sums, values: Any) -> None:
        b, add = self.b, self.instructions.add
        ahead = self.advance(self.fetched, b.mul(self.fetch_step, I64(self.turns)))
        for index, places in enumerate(ORDER):
            if index < STREAMS:  # there are at least two passes, so each fetches at most half as much as it reads
                self.fetch_turn(ahead, self.fetched_streams[index])
            words = _words_at(self, places)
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
                for cell, w in zip(sums, _words_at(self, places), strict=True):
                    b.store(self.instructions.multiply_add(b, b.load(cell), *w), cell)
            self.advance(self.strip, TURNS * self.turn_bytes)
        for vector, cell in enumerate(sums):
            self.store(self.by_word(b.load(cell)), b.load(self.groups), 4 * self.lanes * vector)
        b.ret_void()


def _words_at(reader: StripReader, places: tuple[int, ...]) -> list[tuple[Any, ...]]:
    """At [vector, place]."""
    b, turn = reader.b, reader.advance(reader.strip, 0)
    by_place = (reader.words(b.add(turn, I64(p // STREAMS * reader.turn_bytes)), p % STREAMS) for p in places)
    return list(zip(*by_place, strict=True))
