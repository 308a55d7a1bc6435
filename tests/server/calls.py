"""Short ways to ask a server, which check on every call that streamed and whole replies agree."""

import json

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]


def say(tokens):
    """Fields that make the parrot say exactly these tokens, no two alike."""
    assert len(set(tokens)) == len(tokens)
    return {"logit_bias": dict.fromkeys(map(str, tokens), 1), "max_tokens": len(tokens)}


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def chunks(server, path, **body):
    response = server.http.post(path, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: {") for event in events)
    return [strict_json(event.removeprefix("data: ")) for event in events]


def text_of(choice):
    return choice["text"] if "text" in choice else (choice.get("message") or choice["delta"]).get("content", "")


def deltas(server, path, **body):
    return [text for chunk in chunks(server, path, **body) if (text := text_of(chunk["choices"][0]))]


def both_ways(server, path, **body):
    """The whole reply, once a stream has been seen to add up to it."""
    whole = server.post(path, **body)
    *streamed, last = chunks(server, path, **body, stream_options={"include_usage": True})
    for count in ("prompt_tokens", "completion_tokens", "total_tokens"):
        assert last["usage"][count] == whole["usage"][count]
    for index, choice in enumerate(whole["choices"]):
        parts = [part for chunk in streamed for part in chunk["choices"] if part["index"] == index]
        assert choice["index"] == index
        assert "".join(map(text_of, parts)) == text_of(choice)
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [choice["finish_reason"]]
        for key, values in (choice["logprobs"] or {}).items():
            joined = [value for part in parts if part["logprobs"] for value in part["logprobs"][key] or []]
            assert joined == (values or [])
    return whole


def refusal(server, path, status=400, **body):
    response = server.http.post(path, content=json.dumps(body))
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def rendered(server, messages, **fields):
    """The prompt that a chat becomes."""
    tokens = server.post("/tokenize", messages=messages, **fields)["tokens"]
    assert server.post(CHAT, messages=messages, max_tokens=1, **fields)["usage"]["prompt_tokens"] == len(tokens)
    return server.post("/detokenize", tokens=tokens)["prompt"]
