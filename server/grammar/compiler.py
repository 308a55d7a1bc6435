"""Turns a grammar into llguidance's matcher. The checker and the engine both do so, in this one way."""

import re
import time
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from msgspec import Struct, json

from scheduler.constraint import Allowed, ConstraintError

# llguidance's own limits count work, not time, so a grammar passes or fails alike on every machine.
LIMITS = LLParserLimits(verbose_errors=False)
# Positions in the grammar that we wrapped around the caller's, quotations of a schema, and llguidance's advice
# on its own options would only mislead.
NOISE = re.compile(
    r"(at )?\d+\(\d+\): |\n *\d+ \| [^\n]*%json.*|\n<(non-verbose|state|backtrace)/?>.*| Enable 'coerce_one_of'.*",
    re.DOTALL,
)
REASON_CHARACTERS = 500
SPECIAL_MARK = b"\xff"  # what llguidance puts before the bytes of a special token


class AddedToken(Struct):
    id: int
    special: bool = False


class TokenizerFile(Struct):
    added_tokens: list[AddedToken] = []


class Compiler:
    def __init__(self, folder: Path) -> None:
        try:
            text = (folder / "tokenizer.json").read_text(encoding="utf-8")
            added = json.decode(text, type=TokenizerFile).added_tokens
            # Stop tokens differ between requests. So any special token will do as llguidance's sign of "may end".
            sign = min((token.id for token in added if token.special), default=None)
            plain = LLTokenizer(text, eos_token=sign, slices=[])
        except (OSError, ValueError) as error:
            raise ConstraintError("structured output needs a tokenizer.json with a byte-level vocabulary") from error
        time.sleep(0.05)  # each half of the work holds the interpreter's lock, so let steps run between them
        self._tokenizer = plain.with_slices(LLTokenizer.general_slices())

    def compile(self, lark: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=LIMITS)
        self.check(matcher)
        # The first mask shows a grammar that no text can start, and warms what every copy needs.
        if first := int.from_bytes(self.allowed(matcher, self._tokenizer.vocab_size).tokens, "little"):
            trial = matcher.deep_copy()
            if trial.consume_token(first.bit_length() - 1) and not trial.rollback(1):
                raise ConstraintError("rules with `stop=` or `max_tokens=` are not supported; use `suffix=` or `lazy`")
        return matcher

    def allowed(self, matcher: LLMatcher, vocabulary: int) -> Allowed:
        bits = bytearray(matcher.compute_bitmask())
        self.check(matcher)
        byte, bit = divmod(self._tokenizer.eos_token, 8)
        may_end = bool(bits[byte] >> bit & 1)
        if bits.count(0) == len(bits) - 1 and (text := matcher.compute_ff_bytes()) and text[:1] != SPECIAL_MARK:
            only = int.from_bytes(bits, "little").bit_length() - 1
            if self._tokenizer.is_special_token(only):
                # Forced text such as "<|im_end|>" was tokenized as that token. It must stay text, so start it by hand.
                first = self._tokenizer.greedy_tokenize(text.decode(errors="ignore")[0])[0]
                bits, may_end = bytearray((1 << first).to_bytes(len(bits), "little")), False
        bits[byte] &= ~(1 << bit)
        # A model may have more rows than its tokenizer has tokens, or fewer.
        whole, rest = divmod(vocabulary, 8)
        if len(bits) > whole:
            bits[whole:] = [bits[whole] & (1 << rest) - 1] if rest else []
        return Allowed(bytes(bits).ljust(-(-vocabulary // 32) * 4, b"\0"), may_end)

    def check(self, matcher: LLMatcher) -> None:
        if matcher.is_error():
            reason = NOISE.sub("", matcher.get_error())[:REASON_CHARACTERS].strip()
            raise ConstraintError("no token can go on from here" if reason == "NoExtensionBias" else reason)
