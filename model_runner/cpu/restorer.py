"""Generates the loop that turns part of a strip of codes or floats into int16 weights, for many rows to share."""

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
        form, inputs, copy = self.form, self.own_arguments[0], self.variable(self.own_arguments[1])
        with self.repeat(inputs, run := form.group or form.inputs_per_turn):
            numbers = self._numbers(form.group) if form.group else []
            with self.repeat(I64(run), form.inputs_per_turn):
                self._turn(numbers, self.advance(copy, form.fields * self.turn_bytes))
        self.b.ret_void()

    def _numbers(self, group: int) -> list[list[Any]]:
        """The next group's steps and offsets, by vector."""
        both_halves = ir.VectorType(I32, self.pairs.count)([half // 2 for half in range(self.pairs.count)])
        at = self.next_group(fetch_ahead=COPY_WEIGHTS // self.instructions.columns // group)
        by_vector = (self.steps_and_offsets(at, vector) for vector in range(self.vectors))
        return [[self.b.shuffle_vector(v, v, both_halves) for v in two] for two in by_vector]

    def _turn(self, numbers: list[list[Any]], copy: Any) -> None:
        b, turn = self.b, self.advance(self.strip, self.form.words * self.turn_bytes)
        for stream in range(STREAMS):
            by_field = [self.weights(turn, stream, field) for field in range(self.form.fields)]
            for pair, vectors in enumerate(by_field, stream * self.form.fields):
                place = pair % STREAMS * COPY_STREAM_STRIDE + pair // STREAMS * self.turn_bytes
                for vector, weights in enumerate(vectors):
                    if numbers:
                        weights = b.sub(b.mul(weights, numbers[vector][0]), numbers[vector][1])
                    self.store(weights, copy, place + 4 * self.lanes * vector)
