"""Each field that the installed SDKs can send is read, refused by name, or known to change nothing."""

import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from server.dialects.lacking import LACKING
from server.openapi import BODIES
from tests.server.calls import CHAT, COMPLETIONS, HI, refusal, rendered

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
GIVEN = {
    CHAT: {"messages": HI, "max_tokens": 1},
    COMPLETIONS: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi", "max_output_tokens": 1},
    MESSAGES: {"messages": HI, "max_tokens": 1},
    f"{MESSAGES}/count_tokens": {"messages": HI},
}
CHANGE_NOTHING = {
    # Accounts, storage, caching and speed
    *("access_programs", "betas", "billing_policy", "cache_control", "diagnostics", "inference_geo", "metadata"),
    *("prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "safety_identifier"),
    *("server_timeout_minutes", "service_tier", "speed", "storage_routing", "store", "stream_options", "user"),
    *("user_profile_id", "workspace_id"),
    # Options of features that are refused, and of a model's refusals, which are plain text here
    *("background_options", "fallback_credit_token", "fallbacks", "image", "max_tool_calls", "prompt"),
}


@pytest.mark.parametrize(
    "path, parameters",
    [
        (CHAT, chat_create_params.CompletionCreateParamsBase),
        (COMPLETIONS, completion_create_params.CompletionCreateParamsBase),
        (RESPONSES, response_create_params.ResponseCreateParamsBase),
        (MESSAGES, message_create_params.MessageCreateParamsBase),
        (MESSAGES, beta_message_create_params.MessageCreateParamsBase),
    ],
)
def test_no_field_is_overlooked(path, parameters):
    read = {field.alias or name for name, field in BODIES[path].model_fields.items()}
    assert parameters.__annotations__.keys() - read - LACKING.keys() - CHANGE_NOTHING == set()


@pytest.mark.parametrize(
    "path, fields, param",
    [
        (RESPONSES, {"reasoning": {"experimental": {"persistent": {"deadline": "24h"}}}}, "reasoning.experimental"),
        (RESPONSES, {"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
        (RESPONSES, {"tools": [{"name": "f", "allowed_callers": ["programmatic"]}]}, "tools[0].allowed_callers"),
        (RESPONSES, {"add_generation_prompt": False}, "add_generation_prompt"),
        (CHAT, {"text": {"format": {"type": "json_object"}}}, "text"),
        (CHAT, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (CHAT, {"extra_body": {"top_k": 1}}, "extra_body"),
        (COMPLETIONS, {"logprobs": True, "top_logprobs": 5}, "top_logprobs"),
        (MESSAGES, {"resumption": {"type": "enabled"}}, "resumption"),
        (
            MESSAGES,
            {"parallel_tool_calls": False, "tools": [{"name": "f", "input_schema": {"type": "object"}}]},
            "parallel_tool_calls",
        ),
        (MESSAGES, {"messages": [HI[0] | {"output_config": {"effort": "low"}}]}, "messages[0].output_config"),
        (f"{MESSAGES}/count_tokens", {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
    ],
)
def test_what_would_change_the_reply_is_refused(parrot, path, fields, param):
    if path.startswith(MESSAGES):  # Anthropic's envelope has no `param`
        assert f"`{param}` is not supported" in parrot.http.post(path, json=GIVEN[path] | fields).text
    else:
        error = refusal(parrot, path, **GIVEN[path] | fields)
        assert (error["param"], error["code"]) == (param, "unsupported_parameter")


@pytest.mark.parametrize("path", GIVEN)
def test_their_neutral_values_pass(parrot, path):
    fields = {"extra_body": {}, "resumption": {"type": "disabled"}, "parallel_tool_calls": False, "best_of": 1}
    fields |= {"add_generation_prompt": True, "num_beams": 1, "prompt_cache_options": {"prewarm": False}}
    if path == RESPONSES:
        fields["reasoning"] = {"context": "all_turns", "summary": "auto", "experimental": {"persistent": None}}
    parrot.post(path, **GIVEN[path], **fields)


@pytest.mark.parametrize("mark", ["prefix", "partial"])
def test_a_last_message_that_is_marked_as_unfinished_is_continued(parrot, mark):
    assert rendered(parrot, [*HI, {"role": "assistant", "content": "Well,", mark: True}]).endswith("assistant\nWell,")


def test_a_past_refusal_reaches_the_prompt(parrot):
    assert "No way" in rendered(parrot, [*HI, {"role": "assistant", "content": None, "refusal": "No way"}, *HI])


def test_a_passing_system_message_and_a_failed_result(parrot):
    def size(*messages):
        return parrot.post(f"{MESSAGES}/count_tokens", messages=[*HI, *messages])["input_tokens"]

    def result(**fields):
        return {"role": "user", "content": [{"type": "tool_result", "content": "9", **fields}]}

    note, answer = {"role": "system", "content": "Be brief"}, {"role": "assistant", "content": "Yes"}
    passing = note | {"clear_at": "next_user_message"}
    assert size(passing) == size(note) > size()
    assert size(passing, answer, *HI) == size(answer, *HI) < size(note, answer, *HI)
    assert size(result(status="failed")) == size(result(is_error=True)) > size(result(status="completed"))
