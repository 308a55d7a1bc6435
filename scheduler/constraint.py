"""Keeps a sequence within a grammar. The scheduler knows a grammar only as the tokens that it allows."""

from typing import Protocol

from msgspec import Struct

from scheduler.messages import Sampling


class ConstraintError(Exception):
    """The grammar cannot be followed any further. This ends its own sequence and no other."""


class Allowed(Struct, frozen=True, gc=False):
    """What may come at one position."""

    tokens: bytes  # a mask, as `Runner.sample` takes it
    may_end: bool


class Constraint(Protocol):
    """One sequence's place in its grammar. It outlives preemption, since it moves only by tokens that are kept."""

    def ready(self) -> bool:
        """False while slow work goes on in the background, which `allowed` would have to wait for."""

    def wait(self) -> None:
        """Sleep until it is ready, but for no more than a moment."""

    def allowed(self, drafts: list[int]) -> list[Allowed]:
        """For the next position, and after each of as many drafts as it cares to. May raise ConstraintError."""

    def forced(self) -> list[int]:
        """Tokens that are sure to come next."""

    def advance(self, token: int) -> bool:
        """Take an allowed token, and say whether nothing can follow it. May raise ConstraintError."""


def row_mask(allowed: Allowed, sampling: Sampling, generated: int) -> bytes | None:
    """The tokens that a row may choose from, or None if the text is complete and no token is left to choose.

    `min_tokens` is applied here, not by the sampler, so that the two together can never ban every token.
    """
    too_early = generated < sampling.min_tokens
    mask = allowed.tokens
    if too_early or allowed.may_end:
        changed = bytearray(mask)
        for token in sampling.stop_tokens:
            byte, bit = token // 8, 1 << token % 8
            changed[byte] = changed[byte] & ~bit if too_early else changed[byte] | bit
        if changed.count(0) < len(changed):
            return bytes(changed)
    if mask.count(0) < len(mask):
        return mask
    if allowed.may_end:
        return None
    raise ConstraintError("the model has no token that it allows here")
