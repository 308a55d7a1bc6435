"""Structured output. Every constraint on a reply is written as a grammar in llguidance's dialect of Lark.

`rules` writes grammars, `checker` tries each before admission, and `matcher` follows them inside the engine.
"""

from msgspec import Struct


class Grammar(Struct, frozen=True):
    lark: str  # its rule `start` describes the whole reply, without the end token
    param: str  # the request's field that a refusal names
    answer: Grammar | None = None  # of a reply that may be calls or an answer: the answer's part, to blame it alone


class Answer(Struct, frozen=True):
    """The shape that a request gives to its answer."""

    rule: str  # a right-hand side
    param: str

    @property
    def is_json(self) -> bool:
        return self.rule.startswith("%json")

    @property
    def grammar(self) -> Grammar:
        """For a reply that has nothing else."""
        return Grammar(f"start: {self.rule}", self.param)
