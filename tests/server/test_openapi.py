import pytest
from jsonschema import Draft202012Validator

from tests.server.calls import CHAT, COMPLETIONS, HI


@pytest.mark.parametrize(
    ("path", "body", "fault"),
    [
        (CHAT, {"messages": HI, "stop": "x", "max_tokens": 1}, {"n": 0}),
        (COMPLETIONS, {"prompt": "a"}, {"prompt": 1}),
        (COMPLETIONS, {"prompt": [[5], [6]]}, {"temperature": 3}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 16}, {"input": 1}),
        ("/v1/messages", {"messages": HI, "system": "Be brief.", "max_tokens": 1}, {"messages": []}),
        ("/detokenize", {"tokens": [5]}, {"tokens": ["a"]}),
    ],
)
def test_the_schema_and_the_server_agree(parrot, path, body, fault):
    document = parrot.http.get("/openapi.json").json()
    shape = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = Draft202012Validator(shape | {"components": document["components"]})
    validator.validate(body)
    assert not validator.is_valid(body | fault)
    assert [parrot.http.post(path, json=each).status_code for each in (body, body | fault)] == [200, 400]
