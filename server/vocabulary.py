"""The exact bytes that each token stands for."""

import re
from collections.abc import Callable
from functools import cache

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
BYTE_LEVEL_ALPHABET = {character: byte for byte, character in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]


class Vocabulary:
    """Tokens are looked up when first met, so a large vocabulary costs nothing at start-up."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._special = {token: entry.content for token, entry in added.items() if entry.special}
        self.special_tokens = {content: token for token, content in self._special.items()}
        self.added_tokens = {entry.content: token for token, entry in added.items()}
        # SentencePiece drops the space at the start of a text, so a token is always decoded after another.
        self._lead = tokenizer.encode("a", add_special_tokens=False).ids
        self._lead_length = len(tokenizer.decode(self._lead, skip_special_tokens=False))
        self.bytes_of = cache(self._bytes_of)
        self.showing = cache(self._showing)
        self.name_of = cache(self._name_of)

    def _bytes_of(self, token: int) -> bytes:
        if token in self._special:
            return str(self._special[token]).encode()
        text: str = self._tokenizer.decode([*self._lead, token], skip_special_tokens=False)[self._lead_length :]
        if "\ufffd" in text:  # part of a character, whose bytes only the token's spelling gives
            spelling = self._tokenizer.id_to_token(token) or ""
            if match := BYTE_FALLBACK.fullmatch(spelling):
                return bytes.fromhex(match[1])
            if BYTE_LEVEL_ALPHABET.keys() >= set(spelling):
                return bytes(BYTE_LEVEL_ALPHABET[character] for character in spelling)
        return text.encode()

    def _showing(self, tags: tuple[str, ...]) -> Callable[[int], bytes]:
        """Like `bytes_of`, but it hides every special token that is no part of these tags."""
        hidden = {token for token, content in self._special.items() if not any(content in tag for tag in tags)}
        return cache(lambda token: b"" if token in hidden else self.bytes_of(token))

    def _name_of(self, token: int) -> str:
        """How logprobs show a token. Parts of characters are written as OpenAI does, which keeps them distinct."""
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
