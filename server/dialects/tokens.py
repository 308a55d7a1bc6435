"""/tokenize and /detokenize, with vLLM's fields."""

from typing import Any

from pydantic import Field, StrictInt, model_validator

from server import limits
from server.body import RequestFields
from server.dialects.chat import ChatFields
from server.dialects.completions import CompletionFields
from server.dialects.lacking import refuse_lacking
from server.errors import ApiError
from server.model import ServedModel


class TokenizeFields(RequestFields):
    prompt: str | None = None
    messages: Any = None
    add_special_tokens: bool = True
    return_token_strs: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_lacking(cls, data: Any) -> Any:
        """The body of a chat or a completion may be sent as it is."""
        if isinstance(data, dict) and data.get("messages") is None:
            refuse_lacking(data, CompletionFields.names() | ChatFields.names())
        return data


class TokenizeChatFields(ChatFields):
    add_special_tokens: bool = True  # either way, the chat template writes them


class DetokenizeFields(RequestFields):
    tokens: list[StrictInt] = Field(max_length=limits.DETOKENIZED_TOKENS, fail_fast=True)


def tokenize(body: bytes, model: ServedModel) -> dict[str, Any]:
    fields = TokenizeFields.parse(body, model)
    if (fields.prompt is None) == (fields.messages is None):
        raise ApiError("Give either `prompt` or `messages`.", "prompt")
    if fields.prompt is None:
        tokens = model.encode_conversation(TokenizeChatFields.parse(body, model).as_conversation())[0]
    else:
        tokens = model.encode(fields.prompt, fields.add_special_tokens)
    names = list(map(model.prompter.vocabulary.name_of, tokens)) if fields.return_token_strs else None
    return {"count": len(tokens), "max_model_len": model.info.context, "tokens": tokens, "token_strs": names}


def detokenize(body: bytes, model: ServedModel) -> dict[str, Any]:
    fields = DetokenizeFields.parse(body, model)
    model.check_tokens(fields.tokens, "tokens")
    return {"prompt": model.prompter.decode(fields.tokens)}
