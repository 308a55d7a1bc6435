import json
import os
import shutil

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from server.download import find_model
from tests.conftest import MODEL, running_server

PARROT = "tests.server.parrot"
LLAMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.content == 'Refuse' %}{{ raise_exception('Not here') }}{% endif %}"
    "{% if m.role in ['system', 'user', 'assistant'] %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endif %}"
    "{% endfor %}"
)


@pytest.fixture(scope="session")
def folder():
    return find_model(MODEL, None, with_weights=True)


@pytest.fixture(scope="session")
def tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="session")
def sentencepiece_folder(tmp_path_factory):
    """A tiny tokenizer built as Llama 2's is: byte fallback, a space before the text, and a start token."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "b"), ("▁", "▁")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abé\ufffd"]
    pieces += [left + right for left, right in merges]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", "<eot>"])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "tokenizer_config.json": {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"},
        "config.json": {"model_type": "llama", "vocab_size": 280},  # more rows than the tokenizer has tokens
        "generation_config.json": {"eos_token_id": [tokenizer.token_to_id("<eot>"), tokenizer.token_to_id("é")]},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(LLAMA_TEMPLATE)
    return folder


@pytest.fixture
def own_folder(sentencepiece_folder, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(sentencepiece_folder, tmp_path / "model")


@pytest.fixture(scope="session")
def parrot():
    with running_server("--served-model-name", "org/parrot", module=PARROT) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def sentencepiece_parrot(sentencepiece_folder):
    with running_server("--max-model-len", 1_000_000, model=sentencepiece_folder, module=PARROT) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def guarded(sentencepiece_folder, tmp_path_factory):
    """A parrot with three keys, two slots, a short queue and short patience. Its `http` sends no key."""
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_bytes(b"\xef\xbb\xbf# staff\r\n\r\n  sk-carol \r\n")
    flags = ["--api-key", "sk-alice", "--api-key", "sk-bob", "--api-key-file", keys, "--log-format", "json"]
    flags += ["--allowed-origins", "https://App.example:443/", "--sse-ping-seconds", 0.05]
    flags += ["--max-model-len", 1_000_000, "--max-num-seqs", 2, "--max-queued-requests", 3]
    limits = {"HEADER_SECONDS": 1, "BODY_SECONDS": 2, "READER_SECONDS": 0.5, "PENDING_BODY_BYTES": 1 << 20}
    limits["UNSENT_VALUES"] = 10**9  # or on a fast machine an endless reply would end itself before a timeout could
    env = os.environ | {"PARROT_LIMITS": json.dumps(limits)}
    with running_server(*flags, model=sentencepiece_folder, module=PARROT, env=env) as server:
        yield server
        assert "Traceback" not in server.log
        assert "sk-" not in server.log
