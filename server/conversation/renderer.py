"""Runs a chat template's Jinja, so that control tokens in what it is given stay text."""

import inspect
import re
import time
from collections.abc import Iterable
from contextvars import ContextVar
from itertools import groupby
from typing import Any

from jinja2 import TemplateSyntaxError
from jinja2.sandbox import safe_range
from transformers.utils.chat_template_utils import _compile_jinja_template, mark_control_tokens, render_jinja_template

from model_runner.settings import StartupError
from server import limits
from server.errors import ApiError

# One of transformers' marks. Alone, it keeps the text on its two sides from joining into a token, and is then dropped.
BREAK: str = mark_control_tokens("-", re.compile("-"))[0]
RENDER_STARTED = ContextVar[float]("render_started")


class Renderer:
    def __init__(self, source: str, control_tokens: Iterable[str], named_tokens: dict[str, Any]) -> None:
        self.source = source
        self.reserved = {"messages", "range", *inspect.signature(render_jinja_template).parameters, *named_tokens}
        self._control_start = _first_character_of(control_tokens)
        self._named_tokens = named_tokens  # such as `bos_token`

    def render(self, messages: list[dict[str, Any]], /, **variables: Any) -> str:
        try:
            given = self._named_tokens | self.as_text(variables)
            RENDER_STARTED.set(time.thread_time())
            _compile_jinja_template(self.source).globals["range"] = _checked_range  # transformers keeps the result
            return str(render_jinja_template([self.as_text(messages)], chat_template=self.source, **given)[0][0])
        except TemplateSyntaxError as error:
            raise StartupError(f"line {error.lineno} of the chat template: {error.message}") from error
        except Exception as error:  # a template is a program, and can fail in any way
            raise ApiError(f"The model's chat template refused these messages: {str(error)[:1000]}") from error

    def as_text(self, value: Any) -> Any:
        """Breaks each control token apart.

        transformers' own `sanitize_control_tokens` would leave keys as they are, and its marks stand around a token,
        which is whole again once a template has escaped them.
        """
        if isinstance(value, str):
            return self._control_start.sub(rf"\g<0>{BREAK}", value)
        if isinstance(value, dict):
            return {self.as_text(key): self.as_text(item) for key, item in value.items()}
        return list(map(self.as_text, value)) if isinstance(value, list) else value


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
