"""Turns text and conversations into tokens."""

import inspect
import re
import time
from collections.abc import Iterable
from contextvars import ContextVar
from itertools import groupby
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from jinja2.sandbox import safe_range
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import (
    _compile_jinja_template,
    encode_marked_chat,
    mark_control_tokens,
    render_jinja_template,
)

from model_runner.settings import StartupError
from server import limits
from server.conversation.markup import Markup
from server.conversation.template import ChatTemplate
from server.conversation.turns import Conversation
from server.errors import ApiError, context_exceeded
from server.vocabulary import Vocabulary

# One of transformers' marks. Alone, it keeps the text on its two sides from joining into a token, and is then dropped.
BREAK: str = mark_control_tokens("-", re.compile("-"))[0]
RENDER_STARTED = ContextVar[float]("render_started")
SLICE_CHARACTERS = 50_000
RESERVED_VARIABLES = {"messages", "range", *inspect.signature(render_jinja_template).parameters}


def _first_character_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Grouped by that character, so that ordinary text is not tried against each of a thousand tokens."""
    groups = groupby(sorted(token for token in tokens if len(token.strip()) > 1), lambda token: token[0])
    starts = [f"{re.escape(first)}(?={'|'.join(re.escape(token[1:]) for token in group)})" for first, group in groups]
    return re.compile("|".join(starts) or "(?!)")


def _checked_range(*bounds: int) -> range:
    """Some templates search all the messages for each message. A thread cannot be stopped, so their loops check."""
    if time.thread_time() > RENDER_STARTED.get() + limits.TEMPLATE_SECONDS:
        raise TimeoutError(f"there are too many to render in {limits.TEMPLATE_SECONDS} seconds")
    return safe_range(*bounds)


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
        special, added = self.vocabulary.special_tokens, self.vocabulary.added_tokens
        self._control_start = _first_character_of(each for each in added if each in special or each in self.template)
        self.chat_template = ChatTemplate(self.template, self._render)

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
        if not self.template:
            raise ApiError(
                "This model has no chat template. Use /v1/completions, or start the server with --chat-template FILE.",
                conversation.param,
            )
        if taken := conversation.variables.keys() & {*RESERVED_VARIABLES, *self._tokenizer.special_tokens_map}:
            raise ApiError(f"`chat_template_kwargs` cannot set `{min(taken)}`.", "chat_template_kwargs")
        try:
            text = self.chat_template.render(conversation)
        except ApiError as error:
            raise ApiError(error.message, conversation.param) from error
        if context:
            self.refuse_overlong(text, context, conversation.param)
        tokens = encode_marked_chat(self._tokenizer, text) if BREAK in text else self.encode(text, False)
        return tokens, self.chat_template.markup(conversation, text)

    def _render(self, messages: list[dict[str, Any]], /, **variables: Any) -> str:
        try:
            given = self._tokenizer.special_tokens_map | self._as_text(variables)
            RENDER_STARTED.set(time.thread_time())
            _compile_jinja_template(self.template).globals["range"] = _checked_range  # transformers keeps the result
            return str(render_jinja_template([self._as_text(messages)], chat_template=self.template, **given)[0][0])
        except TemplateSyntaxError as error:
            raise StartupError(f"line {error.lineno} of the chat template: {error.message}") from error
        except Exception as error:  # a template is a program, and can fail in any way
            raise ApiError(f"The model's chat template refused these messages: {str(error)[:1000]}") from error

    def _as_text(self, value: Any) -> Any:
        """Breaks each control token apart.

        transformers' own `sanitize_control_tokens` would leave keys as they are, and its marks stand around a token,
        which is whole again once a template has escaped them.
        """
        if isinstance(value, str):
            return self._control_start.sub(rf"\g<0>{BREAK}", value)
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        return list(map(self._as_text, value)) if isinstance(value, list) else value

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False))
