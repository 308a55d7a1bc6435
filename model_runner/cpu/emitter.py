"""Loops, variables and addresses for a function in LLVM's IR, whose arguments are all int64."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

I16, I32, I64, F16, F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.HalfType(), ir.FloatType()


def filled(like: Any, value: int) -> Any:
    """A constant vector of the type of `like`."""
    return like.type([value] * like.type.count)


def emit_stack_room(builder: Any, size: int) -> Any:
    """The address of that many bytes, on whole cache lines."""
    with builder.goto_entry_block():
        room = builder.alloca(ir.IntType(8), size)
    room.align = 64
    return builder.ptrtoint(room, I64)


class Emitter:
    def __init__(self, module: Any, name: str, arguments: int) -> None:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * arguments), name)
        self.b, self.arguments = ir.IRBuilder(function.append_basic_block()), function.args

    @contextmanager
    def repeat(self, count: Any, step: int) -> Iterator[Any]:
        """Runs the body once for each `step` of `count`, and at least once. Gives how much of `count` is left."""
        if isinstance(count, ir.Constant) and count.constant <= step:
            yield count
            return
        b, left = self.b, self.variable(count)
        body, after = b.append_basic_block(), b.append_basic_block()
        b.branch(body)
        b.position_at_end(body)
        yield b.load(left)
        self.advance(left, -step)
        b.cbranch(b.icmp_signed(">", b.load(left), I64(0)), body, after)
        b.position_at_end(after)

    def set_bits(self, bits: Any) -> Iterator[Any]:
        """A loop. Gives the place of each bit that is set."""
        b, left = self.b, self.variable(bits)
        test, body, after = (b.append_basic_block() for _ in range(3))
        b.branch(test)
        b.position_at_end(test)
        b.cbranch(b.icmp_unsigned("!=", rest := b.load(left), I64(0)), body, after)
        b.position_at_end(body)
        yield b.cttz(rest, ir.IntType(1)(1))
        b.store(b.and_(rest, b.sub(rest, I64(1))), left)
        b.branch(test)
        b.position_at_end(after)

    def variable(self, value: Any) -> Any:
        return cgutils.alloca_once_value(self.b, value)

    def advance(self, cursor: Any, step: Any) -> Any:
        """Returns the value before, through an empty instruction, or LLVM would make a cursor for each address."""
        before = self.b.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [self.b.load(cursor)], side_effect=True)
        self.b.store(self._total_of(before, step), cursor)
        return before

    def pointer(self, kind: Any, *terms: Any) -> Any:
        return self.b.inttoptr(self._total_of(*terms), kind.as_pointer())

    def load(self, kind: Any, *terms: Any) -> Any:
        return self.b.load(self.pointer(kind, *terms), align=4)

    def store(self, value: Any, *terms: Any) -> None:
        self.b.store(value, self.pointer(value.type, *terms), align=4)

    def _total_of(self, total: Any, *terms: Any) -> Any:
        for term in terms:
            total = self.b.add(total, I64(term) if isinstance(term, int) else term)
        return total
