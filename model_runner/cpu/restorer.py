"""Generates the loop that turns part of a strip of codes into int16 weights, for many rows to share."""

from itertools import product
from typing import Any

from llvmlite import ir

from model_runner.cpu.emitter import I32, I64
from model_runner.cpu.instructions import InstructionSet
from model_runner.cpu.layout import COPY_STREAM_STRIDE, COPY_WEIGHTS, STREAMS, Format
from model_runner.cpu.strip_reader import StripReader


class Restorer(StripReader):
    def __init__(self, module: Any, instructions: InstructionSet, form: Format) -> None:
        super().__init__(module, "restore", 2, instructions, form)

    def emit(self) -> None:
        b, group = self.b, self.form.group
        assert group
        inputs, copy = self.own_arguments[0], self.variable(self.own_arguments[1])
        both_halves = ir.VectorType(I32, self.pairs.count)([half // 2 for half in range(self.pairs.count)])
        with self.repeat(inputs, group):
            at = self.next_group(fetch_ahead=COPY_WEIGHTS // self.instructions.columns // group)
            by_vector = (self.steps_and_offsets(at, vector) for vector in range(self.vectors))
            numbers = [[b.shuffle_vector(v, v, both_halves) for v in two] for two in by_vector]
            with self.repeat(I64(group), self.form.inputs_per_turn):
                self._turn(numbers, self.advance(copy, self.form.fields * self.turn_bytes))
        b.ret_void()

    def _turn(self, numbers: list[list[Any]], copy: Any) -> None:
        b, turn = self.b, self.advance(self.strip, self.turn_bytes)
        for stream in range(STREAMS):
            for field, (vector, word) in product(range(self.form.fields), enumerate(self.words(turn, stream))):
                (step, offset), pair = numbers[vector], stream * self.form.fields + field
                place = pair % STREAMS * COPY_STREAM_STRIDE + pair // STREAMS * self.turn_bytes
                self.store(b.sub(b.mul(self.codes(word, field), step), offset), copy, place + 4 * self.lanes * vector)
