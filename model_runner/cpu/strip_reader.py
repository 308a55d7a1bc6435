"""What generated code needs to walk along one strip: its streams, its codes and its groups."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from model_runner.cpu.emitter import I16, I32, I64, Emitter, filled
from model_runner.cpu.instructions import InstructionSet
from model_runner.cpu.layout import FLOAT_BITS, STREAMS, Format
from model_runner.cpu.machine import CACHE_LINE, emit_prefetch


class StripReader(Emitter):
    """The function's first arguments are the strip, its stream stride and its groups."""

    def __init__(self, module: Any, name: str, arguments: int, instructions: InstructionSet, form: Format) -> None:
        super().__init__(module, name, 3 + arguments)
        self.instructions, self.form, self.lanes = instructions, form, instructions.lanes
        self.vectors, self.turn_bytes = instructions.columns // self.lanes, 4 * instructions.columns
        self.pairs, self.integers = ir.VectorType(I16, 2 * self.lanes), ir.VectorType(I32, self.lanes)
        strip, stream_stride, groups, *self.own_arguments = self.arguments
        self.strip, self.groups = self.variable(strip), self.variable(groups)
        self.streams = self.multiples(stream_stride, STREAMS)

    def multiples(self, stride: Any, count: int) -> list[Any]:
        return [self.b.mul(stride, I64(index)) for index in range(count)]

    def words(self, turn: Any, stream: int, index: int = 0) -> Iterator[Any]:
        places = range(index * self.turn_bytes, (index + 1) * self.turn_bytes, 4 * self.lanes)
        return (self.load(self.pairs, turn, self.streams[stream], place) for place in places)

    def weights(self, turn: Any, stream: int, field: int, shift: int = 0) -> list[Any]:
        """One field's int16 or codes, by vector. Codes are still shifted left by `shift`."""
        if self.form.bits != FLOAT_BITS:
            return [self._codes(halves, field, shift) for halves in self.words(turn, stream)]
        b, (word, byte), weights = self.b, divmod(field, 2), []
        for factors, significands in zip(self.words(turn, stream), self.words(turn, stream, 1 + word), strict=True):
            lowered = b.lshr(factors, filled(factors, 4)) if word else factors
            weights.append(self.instructions.unpack(b, significands, lowered, byte))
        return weights

    def _codes(self, halves: Any, field: int, shift: int) -> Any:
        b, bits = self.b, self.form.bits
        if bits * field > shift:
            halves = b.lshr(halves, filled(halves, bits * field))
        mask = filled(halves, 2**bits - 1 << shift)
        return b.and_(halves, mask) if bits * (field + 1) < 16 else halves

    def next_group(self, fetch_ahead: int) -> Any:
        at = self.advance(self.groups, self.turn_bytes)
        self.fetch_turn(at, fetch_ahead * self.turn_bytes)
        return at

    def steps_and_offsets(self, group: Any, vector: int) -> list[Any]:
        places = (2 * self.lanes * index for index in (vector, self.vectors + vector))
        return [self.load(ir.VectorType(I16, self.lanes), group, place) for place in places]

    def fetch_turn(self, *address: Any) -> None:
        for line in range(0, self.turn_bytes, CACHE_LINE):
            emit_prefetch(self.b, self.pointer(I64, *address, line), self.instructions.fetch_into)
