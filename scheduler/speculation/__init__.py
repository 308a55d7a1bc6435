"""Guesses at a stream's next tokens, which the model checks as extra rows of an ordinary step.

A draft is kept only if it is the token that the model sampled there, so drafts change speed and nothing else.
"""

from msgspec import Struct

from scheduler.plan import Runner


class Speculation(Struct, frozen=True):
    """Which drafters there are."""

    ngram: bool = False  # copy what followed the latest tokens earlier in the sequence
    self_runner: Runner | None = None  # a low-bit copy of the model, on the model's own slots, tables and pages
    draft_runner: Runner | None = None  # a smaller model with the same tokenizer, and slots and pages of its own
    adaptive: bool = True  # draft only as much as pays, going by measured acceptance and step times
    length: int = 3  # drafts for each stream in each step, when not adaptive; so tests can be sure of drafts
