"""Replies against the openai SDK's strict validation and OpenAI's OpenAPI document."""

import json

import jsonschema
import openai
import pytest

from tests.conftest import ROOT
from tests.server.calls import CHAT, COMPLETIONS, HI, chunks

SPEC = ROOT.parent / "shared/openai-spec/openapi.json"


def allow_nulls(node):
    """JSON Schema does not know OpenAPI's `nullable`."""
    if isinstance(node, list):
        return [allow_nulls(item) for item in node]
    if not isinstance(node, dict):
        return node
    converted = {key: allow_nulls(value) for key, value in node.items()}
    return {"anyOf": [converted, {"type": "null"}]} if node.get("nullable") is True else converted


@pytest.fixture(scope="module")
def check():
    if not SPEC.exists():
        pytest.skip("OpenAI's OpenAPI document is not present")
    components = allow_nulls(json.loads(SPEC.read_bytes())["components"])

    def check(name, value):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        jsonschema.Draft202012Validator(schema).validate(value)

    return check


@pytest.mark.parametrize("logprobs", [False, True])
def test_replies_agree_with_the_document(parrot, check, logprobs):
    common = {"n": 2, "max_tokens": 4, "stream_options": {"include_usage": True}}
    chat = common | {"messages": HI, "logprobs": logprobs, "top_logprobs": 2 * logprobs}
    check("CreateChatCompletionResponse", parrot.post(CHAT, **chat))
    for chunk in chunks(parrot, CHAT, **chat):
        check("CreateChatCompletionStreamResponse", chunk)

    completion = common | {"prompt": "Hi", "logprobs": 2 if logprobs else None}
    check("CreateCompletionResponse", parrot.post(COMPLETIONS, **completion))
    for chunk in chunks(parrot, COMPLETIONS, **completion):
        # In mid-stream OpenAI itself sends these two as null, which its document forbids.
        choices = [choice | {"finish_reason": choice["finish_reason"] or "stop"} for choice in chunk["choices"]]
        check("CreateCompletionResponse", {key: value for key, value in chunk.items() if value} | {"choices": choices})


def test_models_and_errors_agree_with_the_document(parrot, check):
    check("ListModelsResponse", parrot.http.get("/v1/models").json())
    check("ErrorResponse", parrot.http.post(CHAT, json={}).json())
    check("ErrorResponse", parrot.http.get("/nothing").json())


def test_sdk_chat(server):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    fields = {"model": server.model, "messages": question, "temperature": 0, "logprobs": True, "top_logprobs": 2}
    whole = server.client.chat.completions.create(**fields)
    [choice] = whole.choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == choice.message.content

    with server.client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == choice.message.content
    assert streamed.choices[0].logprobs == choice.logprobs
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    assert streamed.system_fingerprint == whole.system_fingerprint


@pytest.mark.filterwarnings("ignore:deprecated")
def test_sdk_completions(server):
    fields = {"model": server.model, "prompt": "1, 2, 3,", "temperature": 0, "max_tokens": 3, "logprobs": 1}
    assert server.client.completions.create(**fields).choices[0].text == " 4,"
    # The SDK's strict mode rejects OpenAI's own completion streams too, for their null `finish_reason`.
    lenient = openai.OpenAI(base_url=server.client.base_url, api_key="unused", http_client=server.http)
    assert "".join(chunk.choices[0].text for chunk in lenient.completions.create(**fields, stream=True)) == " 4,"


def test_sdk_models_and_errors(parrot):
    [model] = parrot.client.models.list()
    assert (model.id, model.max_model_len) == ("org/parrot", 4096)
    assert parrot.client.models.retrieve("org/parrot") == model
    with pytest.raises(openai.NotFoundError):
        parrot.client.models.retrieve("other")
    with pytest.raises(openai.BadRequestError) as raised:
        parrot.client.chat.completions.create(model=model.id, messages=HI, temperature=-1)
    assert raised.value.param == "temperature"
