"""Turns text and conversations into tokens."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from transformers import AutoTokenizer

from model_runner.settings import StartupError
from server.errors import ApiError
from server.vocabulary import Vocabulary


class Prompter:
    def __init__(self, folder: Path, chat_template: Path | None = None) -> None:
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.vocabulary = Vocabulary(self._tokenizer.backend_tokenizer)
            if chat_template:
                self._tokenizer.chat_template = chat_template.read_text(encoding="utf-8")
            self.template: str = self._tokenizer.get_chat_template() if self._tokenizer.chat_template else ""
        except Exception as error:  # the tokenizers library raises the base class
            raise StartupError(f"cannot load the tokenizer or chat template of {folder}: {error}") from error
        self.end_token: int | None = self._tokenizer.eos_token_id
        self._knows_developer = "'developer'" in self.template or '"developer"' in self.template
        with suppress(ApiError):  # compiles the template, so that a broken one shows now
            self.encode_chat([{"role": "user", "content": "Hi"}], add_generation_prompt=True, continue_final=False)

    def require_same_tokens(self, draft_folder: Path) -> None:
        if Prompter(draft_folder)._tokenizer.get_vocab() != self._tokenizer.get_vocab():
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

    def encode_chat(
        self, messages: list[dict[str, Any]], add_generation_prompt: bool, continue_final: bool
    ) -> list[int]:
        """Control tokens in the messages stay text."""
        if not self.template:
            raise ApiError(
                "This model has no chat template. Use /v1/completions, or start the server with --chat-template FILE.",
                "messages",
            )
        if not self._knows_developer:
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        try:
            tokens: list[int] = self._tokenizer.apply_chat_template(
                messages,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final,
                sanitize_control_tokens=True,
                return_dict=False,
            )
        except TemplateSyntaxError as error:
            raise StartupError(f"line {error.lineno} of the chat template: {error.message}") from error
        except (TemplateError, ValueError, TypeError) as error:
            raise ApiError(f"The model's chat template refused these messages: {error}", "messages") from error
        return tokens

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False))
