"""Turns text and conversations into tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import encode_marked_chat

from model_runner.settings import StartupError
from server.conversation.markup import Markup
from server.conversation.renderer import BREAK, Renderer
from server.conversation.template import ChatTemplate
from server.conversation.turns import Conversation
from server.errors import ApiError, context_exceeded
from server.vocabulary import Vocabulary

SLICE_CHARACTERS = 50_000


@contextmanager
def _loading(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the tokenizers library raises the base class
        raise StartupError(f"cannot load the tokenizer or chat template of {folder}: {error}") from error


class Prompter:
    def __init__(self, folder: Path, chat_template: Path | None = None) -> None:
        with _loading(folder):
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.vocabulary = Vocabulary(self._tokenizer.backend_tokenizer)
            if chat_template:
                self._tokenizer.chat_template = chat_template.read_text(encoding="utf-8")
            source: str = self._tokenizer.get_chat_template() if self._tokenizer.chat_template else ""
        self.template_source = source
        self.end_token: int | None = self._tokenizer.eos_token_id
        special, added = self.vocabulary.special_tokens, self.vocabulary.added_tokens
        controls = [token for token in added if token in special or token in source]
        self.chat_template = ChatTemplate(Renderer(source, controls, self._tokenizer.special_tokens_map))

    def require_same_tokens(self, draft_folder: Path) -> None:
        with _loading(draft_folder):
            draft: Any = AutoTokenizer.from_pretrained(draft_folder, trust_remote_code=False)
        if draft.get_vocab() != self._tokenizer.get_vocab():
            raise StartupError(
                "the tokenizer of --draft-model differs from the model's, so its drafts would be of no use"
            )

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Control tokens in the text are parsed."""
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        start = self._tokenizer.bos_token
        if add_special_tokens and start and text.startswith(start) and not text.startswith(start * 2):
            return tokens[1:] if tokens[1:2] == tokens[:1] else tokens  # the caller wrote the start token already
        return tokens

    def refuse_overlong(self, text: str, context: int, param: str) -> None:
        """Counts a text that is unlikely to fit slice by slice, since all of it could take seconds."""
        if len(text) > max(2 * SLICE_CHARACTERS, 6 * context):
            count = 0
            for start in range(0, len(text), SLICE_CHARACTERS):
                count += len(self.encode(text[start : start + SLICE_CHARACTERS].replace(BREAK, ""), False))
                if count > 2 * context:  # far enough past it that the cuts cannot matter
                    raise context_exceeded(context, param, f"the prompt has {len(text)} characters")

    def encode_chat(self, conversation: Conversation, context: int | None = None) -> tuple[list[int], Markup]:
        """The prompt, in which control tokens from the request stay text, and the markup to expect in the reply."""
        if not self.template_source:
            raise ApiError(
                "This model has no chat template. Use /v1/completions, or start the server with --chat-template FILE.",
                conversation.param,
            )
        try:
            text, markup = self.chat_template.render(conversation)
        except ApiError as error:
            error.param = error.param or conversation.param
            raise
        if context:
            self.refuse_overlong(text, context, conversation.param)
        tokens = encode_marked_chat(self._tokenizer, text) if BREAK in text else self.encode(text, False)
        return tokens, markup

    def decode(self, tokens: list[int]) -> str:
        """As a batch, because only then does the tokenizer let other threads run."""
        return str(self._tokenizer.backend_tokenizer.decode_batch([tokens], skip_special_tokens=False)[0])
