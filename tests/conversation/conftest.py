"""A tokenizer of single bytes with every format's tags, under the real chat templates that trl ships."""

import json
import os
import random
from functools import cache

import anthropic
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from model_runner.settings import RunnerInfo
from server.model import ServedModel
from server.prompter import Prompter
from tests.conftest import running_server
from tests.conversation.samples import END, TEMPLATES


@pytest.fixture(scope="session")
def byte_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: id for id, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = "<s> <|im_start|> [TOOL_CALLS] [ARGS] [THINK] [/THINK] <|python_tag|> <|channel> <channel|>"
    tokenizer.add_special_tokens([END, *special.split()])
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": tokenizer.get_vocab_size()}))
    return folder


@pytest.fixture(scope="session")
def load(byte_folder):
    @cache
    def load(template):
        prompter = Prompter(byte_folder, TEMPLATES / f"{template}.jinja")
        return ServedModel("m", byte_folder, prompter, RunnerInfo("", "", 270, 99_999, 99_999, 99_999, ""))

    return load


@pytest.fixture(scope="session")
def actor(byte_folder, tmp_path_factory):
    """A server with Qwen 3's template. `actor.says(text)` gives the fields that make it reply with that text."""
    scripts = tmp_path_factory.mktemp("scripts")
    tokenizer = Tokenizer.from_file(str(byte_folder / "tokenizer.json"))

    def says(text):
        seed = random.getrandbits(32)
        (scripts / str(seed)).write_text(json.dumps(tokenizer.encode(text + END).ids))
        return {"seed": seed}

    flags = ["--chat-template", TEMPLATES / "qwen3.jinja", "--served-model-name", "actor"]
    env = os.environ | {"PARROT_SCRIPTS": str(scripts)}
    with running_server(*flags, model=byte_folder, module="tests.server.parrot", env=env) as server:
        server.says = says
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def claude():
    return lambda server: anthropic.Anthropic(
        base_url=server.url, api_key="unused", max_retries=0, http_client=server.http, _strict_response_validation=True
    )
