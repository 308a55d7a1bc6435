"""Structured output. Every constraint on a reply is written as a grammar in llguidance's dialect of Lark.

`rules` writes grammars, `checker` tries each before admission, and `matcher` follows them inside the engine.
"""

from msgspec import Struct


class Grammar(Struct, frozen=True):
    lark: str  # its rule `start` describes the whole reply, without the end token
    param: str  # the request's field that a refusal names
