"""What the HTTP process knows about the model that it serves."""

import hashlib
import json
import time
from collections.abc import Collection
from importlib.metadata import version
from pathlib import Path
from typing import Any

from model_runner.settings import RunnerInfo, StartupError
from server import limits
from server.conversation.markup import Markup
from server.conversation.turns import Conversation
from server.errors import ApiError, context_exceeded
from server.grammar.checker import GrammarChecker
lazy from server.prompter import Prompter  # importing transformers would keep /health waiting


class ServedModel:
    def __init__(self, name: str, folder: Path, prompter: Prompter, info: RunnerInfo) -> None:
        self.name = name
        self.prompter = prompter
        self.info = info
        self.grammars = GrammarChecker(folder)
        self.created = int(time.time())
        identity = "\0".join([version("tokenmill"), info.fingerprint, prompter.template_source])
        self.fingerprint = "fp_" + hashlib.sha256(identity.encode()).hexdigest()[:12]

        config = _read_json(folder / "config.json")
        self.generation_config = _read_json(folder / "generation_config.json") or config
        ends = [prompter.end_token]
        for source in (self.generation_config, config, config.get("text_config") or {}):
            named = source.get("eos_token_id")
            ends += named if isinstance(named, list) else [named]
        self.end_tokens = frozenset(token for token in ends if isinstance(token, int) and 0 <= token < info.vocabulary)

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"The model `{name[:200]}` does not exist. This server has `{self.name}`."
            raise ApiError(message, "model", "model_not_found", 404)

    def check_tokens(self, tokens: Collection[int], param: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.info.vocabulary:
            raise ApiError(f"`{param}` has a token id outside the vocabulary (0 to {self.info.vocabulary - 1}).", param)

    def check_characters(self, count: int, param: str) -> None:
        if count > limits.prompt_characters(self.info.context):
            raise context_exceeded(self.info.context, param, f"the prompt has {count} characters")

    def encode(self, text: str, add_special_tokens: bool, must_fit: bool = False) -> list[int]:
        self.check_characters(len(text), "prompt")
        if must_fit:
            self.prompter.refuse_overlong(text, self.info.context, "prompt")
        return self.prompter.encode(text, add_special_tokens)

    def encode_conversation(self, conversation: Conversation, must_fit: bool = False) -> tuple[list[int], Markup]:
        self.check_characters(conversation.characters, conversation.param)
        return self.prompter.encode_chat(conversation, self.info.context if must_fit else None)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
