"""Thinking that a request brings with it, under real chat templates."""

import pytest

from server.dialects import chat, messages, responses
from server.errors import ApiError
from tests.conversation.samples import END, HI, prompt, reply, summary, translate

THINKERS = ["qwen3", "qwen3_thinking_2507", "qwen3_6", "deepseek_r1_distill", "mistral_large_4", "gemma4"]


@pytest.fixture
def model(load, name):
    return load(name)


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize("dialect, fields", [(chat, {"continue_final_message": True}), (messages, {})])
def test_a_prefill_can_open_the_thinking_and_close_it(model, dialect, fields):
    tags = model.prompter.chat_template.thinking
    for begun, said, expected in [
        (f"{tags.open}\nFirst,", f" hm{tags.close}Yes", ("hm", "Yes", [])),
        (f"{tags.open}\n\n{tags.close}\n\nOh", " yes", ("", " yes", [])),
    ]:
        request = translate(model, dialect, messages=[*HI, assistant(begun)], **fields)
        tokens, ending = request.prompts[0].tokens, model.prompter.encode(begun, False)  # with control tokens
        assert tokens[-len(ending) :] == ending
        header = model.prompter.decode(tokens[: -len(ending)]).rpartition("Hi")[2]
        assert header and tags.open not in header and tags.close not in header
        assert summary(reply(model, request, model.prompter.encode(said + END, False))[0]) == expected


@pytest.mark.parametrize("name", ["qwen3"])
def test_only_an_assistant_s_own_tags_are_control_tokens(model):
    def count(turn, token):
        request = translate(model, messages=[*HI, turn], continue_final_message=True)
        return request.prompts[0].tokens.count(model.prompter.vocabulary.added_tokens[token]), request.markup

    assert count({"role": "user", "content": "<think>a"}, "<think>") == (0, None)
    assert count(assistant("<think>a<think></think><think>"), "<think>") == (1, None)
    assert count(assistant(f"<think>{END}</think>{END}"), END) == count(assistant("<think></think>"), END)


@pytest.mark.parametrize("name", ["deepseek_r1_distill"])
def test_a_model_may_think_after_an_empty_prefill(model):
    request = translate(model, messages=[*HI, assistant("")], continue_final_message=True)
    said = model.prompter.encode(f"<think>Hm</think>Yes{END}", False)
    assert summary(reply(model, request, said)[0]) == ("Hm", "Yes", [])


@pytest.mark.parametrize("name", THINKERS)
def test_thinking_left_in_a_past_reply_is_thinking(model):
    tags = model.prompter.chat_template.thinking
    inline, apart = assistant(f"{tags.open}\nHm\n{tags.close}\n\nYes"), assistant("Yes", reasoning="Hm")
    assert prompt(model, messages=[*HI, inline, *HI]) == prompt(model, messages=[*HI, apart, *HI])


def thoughts_shown(model, context, earlier="Earlier"):
    def thought(text):
        return {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]}

    call = {"type": "function_call", "name": "f"}, {"type": "function_call_output", "output": "9"}
    items = [*HI, thought(earlier), assistant("Yes"), *HI, thought("Current"), *call]
    text = prompt(model, responses, input=items, reasoning={"context": context})
    return [word for word in ("Earlier", "Current") if word in text]


@pytest.mark.parametrize("name", ["qwen3_6", "mistral_large_4"])
def test_reasoning_context_chooses_the_past_thinking(model):
    assert thoughts_shown(model, "all_turns") == ["Earlier", "Current"]
    assert thoughts_shown(model, "current_turn") == ["Current"]


@pytest.mark.parametrize("name, shown", [("qwen3", ["Current"]), ("laguna_v3", [])])
def test_all_turns_is_refused_only_where_thinking_would_be_lost(model, shown):
    assert thoughts_shown(model, "auto") == thoughts_shown(model, "all_turns", earlier="") == shown
    with pytest.raises(ApiError, match="drops earlier thinking") as refused:
        thoughts_shown(model, "all_turns")
    assert (refused.value.param, refused.value.code) == ("reasoning.context", "unsupported_parameter")
