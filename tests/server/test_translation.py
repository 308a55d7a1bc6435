"""What reaches the engine, for models whose files differ."""

import json

import pytest

from model_runner.settings import RunnerInfo, StartupError
from server.conversation.turns import Conversation, Turn
from server.dialects import chat, completions
from server.dialects.sampling import model_defaults
from server.errors import ApiError
from server.model import ServedModel
from server.prompter import Prompter
from tests.server.calls import HI


def load(folder, generation_config=None, template=None):
    (folder / "generation_config.json").write_text(json.dumps(generation_config or {}))
    return ServedModel("m", folder, Prompter(folder, template), RunnerInfo("", "", 200, 99, 99, 99, ""))


def sampling(model, dialect=completions, **fields):
    request, _ = dialect.translate(json.dumps({"prompt": [5], "messages": HI} | fields).encode(), model)
    return request.prompts[0].sampling


def test_defaults_come_from_the_generation_config(own_folder):
    model = load(own_folder, {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.1})
    chosen = sampling(model, top_p=1, top_k=None)
    assert (chosen.temperature, chosen.top_p, chosen.top_k, chosen.repetition_penalty) == (0.6, 1, 20, 1.1)
    assert sampling(load(own_folder)).temperature == 1
    assert sampling(load(own_folder, {"do_sample": False, "temperature": 0.6})).temperature == 0
    with pytest.raises(StartupError, match=r"generation config.*top_p"):
        model_defaults(load(own_folder, {"top_p": 7}))


def test_extreme_values_become_ones_that_the_engine_takes(own_folder):
    model = load(own_folder)
    assert sampling(model, seed=-2).seed == 2**64 - 2
    assert sampling(model, seed=-1).seed != sampling(model, seed=-1).seed
    assert sampling(model).seed != sampling(model).seed
    assert sampling(model, top_k=10**30).top_k == sampling(model, top_k=-1).top_k == 0
    assert sampling(model, temperature=1e-300).temperature == sampling(model, top_p=0).temperature == 0
    assert sampling(model, do_sample=False, temperature=0.7).temperature == 0
    assert sampling(model, logit_bias={"5": 1, "05": 2}).logit_bias == ((5, 2),)
    assert (sampling(model, logprobs=False).logprobs, sampling(model, logprobs=0).logprobs) == (None, 0)
    with pytest.raises(ApiError, match="every token is a stop token"):
        sampling(model, min_tokens=1, stop_token_ids=list(range(200)))
    with pytest.raises(ApiError, match="outside the vocabulary"):
        sampling(model, prompt="<eot>")


def test_a_run_of_bare_strings_is_one_part():
    message = chat.Message.model_validate({"role": "user", "content": ["a", "", "b", {"text": "c"}, "d"]})
    assert (len(message.content), message.as_turn("").text) == (3, "a\n\nb\nc\nd")


def test_a_draft_model_s_chat_template_is_not_used(sentencepiece_folder, own_folder):
    (own_folder / "chat_template.jinja").write_text("{% if %}")
    Prompter(sentencepiece_folder).require_same_tokens(own_folder)
    with pytest.raises(StartupError, match="chat template"):
        Prompter(own_folder)


def test_a_model_with_no_chat_template(own_folder, tmp_path):
    (own_folder / "chat_template.jinja").unlink()
    with pytest.raises(ApiError, match="--chat-template"):
        sampling(load(own_folder), chat)

    template = tmp_path / "own.jinja"
    template.write_text("{% if messages[0].role == 'developer' %}a{% endif %}")
    prompter = load(own_folder, template=template).prompter
    assert prompter.decode(prompter.encode_chat(Conversation([Turn("developer")]))[0]) == "a"

    template.write_text("\n{% if %}")
    with pytest.raises(StartupError, match="line 2 of the chat template"):
        load(own_folder, template=template)
