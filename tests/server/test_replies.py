"""What replies hold and how they are streamed, over a runner whose output is known."""

import json

import pytest

from server.choice import ECHO_TOKENS
from tests.conftest import wait_for
from tests.server.calls import CHAT, COMPLETIONS, HI, both_ways, chunks, deltas, refusal, say, text_of
from tests.server.parrot import FAILING_SEED

ENDPOINTS = pytest.mark.parametrize("path, given", [(CHAT, {"messages": HI}), (COMPLETIONS, {"prompt": "Hi"})])
END = 2


@pytest.fixture
def ids(tokenizer):
    return lambda *texts: [token for text in texts for token in tokenizer.encode(text).ids]


@ENDPOINTS
def test_c01_usage_chunk_only_when_asked(parrot, ids, path, given):
    body = given | say(ids("a", "b"))
    *rest, last = chunks(parrot, path, **body, stream_options={"include_usage": True})
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 2)
    assert all(chunk["choices"] and chunk["usage"] is None for chunk in rest)
    assert len({(chunk["id"], chunk["created"]) for chunk in [*rest, last]}) == 1
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks(parrot, path, **body))


@ENDPOINTS
def test_running_usage_counts_each_chunk_s_own_choice(parrot, ids, path, given):
    body = given | say(ids("a", "b", "c")) | {"n": 2}
    *rest, last = chunks(parrot, path, **body, stream_options={"include_usage": True, "continuous_usage_stats": True})
    for index in range(2):
        own = [chunk for chunk in rest if chunk["choices"][0]["index"] == index]
        counts, text = [chunk["usage"]["completion_tokens"] for chunk in own], ""
        assert counts == sorted(counts) and counts[-1] == 3
        for chunk, count in zip(own, counts, strict=True):
            text += text_of(chunk["choices"][0])
            assert count >= len(text)  # more, where steps share a write
            assert chunk["usage"]["total_tokens"] == last["usage"]["prompt_tokens"] + count
        assert text == "abc"
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 6)


@ENDPOINTS
def test_c02_stop_string_across_tokens(parrot, ids, path, given):
    body = given | say(ids("ok", " E", "ND", ".", " x")) | {"stop": ["END."]}
    reply = both_ways(parrot, path, **body)
    assert (text_of(reply["choices"][0]), reply["choices"][0]["finish_reason"]) == ("ok ", "stop")
    assert reply["usage"]["completion_tokens"] == 4
    assert deltas(parrot, path, **body) == ["ok", " "]

    [cut] = both_ways(parrot, path, **body | {"max_tokens": 2})["choices"]
    assert (text_of(cut), cut["finish_reason"]) == ("ok E", "length")
    [kept] = both_ways(parrot, path, **body, include_stop_str_in_output=True)["choices"]
    assert text_of(kept) == "ok END."


@ENDPOINTS
def test_c03_a_character_arrives_whole(parrot, ids, path, given):
    tokens = ids("🙂")
    assert len(tokens) > 1
    assert deltas(parrot, path, **given, **say(tokens)) == ["🙂"]


@ENDPOINTS
def test_c04_stream_framing(parrot, ids, path, given):
    response = parrot.http.post(path, json=given | say(ids("a", "\r", "\n")) | {"stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    assert (response.headers["x-accel-buffering"], response.headers["cache-control"]) == ("no", "no-cache")
    assert b"\r" not in response.content
    lines = response.content.split(b"\n")
    assert all(line.startswith(b"data: ") for line in lines[:-1:2])
    assert not any(lines[1::2])


def test_c05_impossible_tokens_get_the_floor(parrot):
    [choice] = both_ways(parrot, COMPLETIONS, prompt="Hi", logprobs=3, max_tokens=1)["choices"]
    assert list(choice["logprobs"]["top_logprobs"][0].values()) == [-0.5, -9999, -9999]
    [choice] = both_ways(parrot, CHAT, messages=HI, logprobs=True, top_logprobs=2, max_tokens=1)["choices"]
    assert [top["logprob"] for top in choice["logprobs"]["content"][0]["top_logprobs"]] == [-0.5, -9999]


def test_c07_bytes_of_part_of_a_character(parrot, tokenizer, ids):
    smile = [tokenizer.token_to_id(spelling) for spelling in "ðŁĻĤ"]
    [choice] = both_ways(parrot, CHAT, messages=HI, logprobs=True, **say([*smile, *ids(" a"), END]))["choices"]
    entries = choice["logprobs"]["content"]
    assert [entry["bytes"] for entry in entries] == [[240], [159], [153], [130], [32, 97], []]
    assert (entries[0]["token"], entries[-1]["token"]) == ("bytes:\\xf0", "<|im_end|>")
    assert text_of(choice) == "🙂 a"


def test_sentencepiece_keeps_spaces_and_bytes(sentencepiece_parrot):
    tokens = sentencepiece_parrot.post("/tokenize", prompt="ab 🙂", add_special_tokens=False)["tokens"]
    padding = 279
    [choice] = both_ways(sentencepiece_parrot, CHAT, messages=HI, logprobs=True, **say([*tokens, padding]))["choices"]
    assert text_of(choice) == " ab 🙂"
    spelled = [bytes(entry["bytes"]) for entry in choice["logprobs"]["content"]]
    assert spelled == [b" ab", b" ", b"\xf0", b"\x9f", b"\x99", b"\x82", b""]


def test_echo_gives_the_prompt_as_written(sentencepiece_parrot):
    body = {"prompt": "ab b", "echo": True, "logprobs": 0, "max_tokens": 3}
    [choice] = both_ways(sentencepiece_parrot, COMPLETIONS, **body)["choices"]
    assert choice["text"] == "ab b ab b"
    assert choice["logprobs"]["tokens"] == ["<s>", " ab", " b"] * 2
    assert choice["logprobs"]["text_offset"] == [0, 0, 2, 4, 4, 7]


@ENDPOINTS
@pytest.mark.parametrize("ending", ["</s>", "<eot>", "é"])
def test_c20_any_end_token_ends_the_reply(sentencepiece_parrot, path, given, ending):
    first, end = sentencepiece_parrot.post("/tokenize", prompt="a" + ending, add_special_tokens=False)["tokens"]
    body = given | say([first, end]) | {"max_tokens": 5}
    reply = both_ways(sentencepiece_parrot, path, **body)
    assert (text_of(reply["choices"][0]), reply["choices"][0]["finish_reason"]) == (" a", "stop")
    assert reply["usage"]["completion_tokens"] == 2
    assert both_ways(sentencepiece_parrot, path, **body, ignore_eos=True)["usage"]["completion_tokens"] == 5


@pytest.mark.parametrize(
    "fields, text",
    [
        ({}, "ab"),
        ({"skip_special_tokens": False}, "a<|im_start|>b"),
        ({"stop": "<|im_start|>"}, "a"),
        ({"stop_token_ids": [1]}, "a"),
        ({"stop": ["", *(f"stop {number}" for number in range(62)), "b"]}, "a"),
        ({"stop": "a", "min_tokens": 1, "max_tokens": 9}, "ab"),
    ],
)
def test_ways_to_stop(parrot, fields, text):
    [choice] = both_ways(parrot, COMPLETIONS, **{"prompt": "a<|im_start|>b", "max_tokens": 3} | fields)["choices"]
    assert choice["text"] == text


def test_batched_prompts_and_choices(parrot, ids):
    for prompts in (["a", "b c"], [ids("a"), ids("b c")]):
        reply = both_ways(parrot, COMPLETIONS, prompt=prompts, n=2, max_tokens=2, echo=True)
        assert [choice["text"] for choice in reply["choices"]] == ["aaa", "aaa", "b cb c", "b cb c"]
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 8)


@pytest.mark.parametrize("also", [{}, {"max_tokens": 9}])
def test_c12_max_completion_tokens(parrot, also):
    reply = both_ways(parrot, CHAT, messages=HI, max_completion_tokens=5, **also)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (5, "length")


def test_default_lengths(parrot):
    assert parrot.post(CHAT, messages=HI, ignore_eos=True)["usage"]["total_tokens"] == 4096
    assert parrot.post(COMPLETIONS, prompt="a")["usage"]["completion_tokens"] == 16
    assert parrot.post(COMPLETIONS, prompt=[100] * 4000, n_predict=-1)["usage"]["completion_tokens"] == 96
    assert parrot.post(COMPLETIONS, prompt=[100] * 4090)["usage"]["completion_tokens"] == 6
    assert parrot.post(COMPLETIONS, prompt=[100] * 4096, max_tokens=0)["usage"]["completion_tokens"] == 0


def test_cached_tokens_follow_the_salt(parrot):
    def cached(**fields):
        usage = parrot.post(COMPLETIONS, prompt=list(range(500, 693)), max_tokens=1, **fields)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(n=3), cached(n=3), cached(cache_salt="x"), cached(cache_salt="x")] == [0, 192, 0, 192]


def test_a_long_echo_is_streamed_in_parts_that_add_up_to_it(parrot):
    body = {"prompt": "a 🙂é b" * 500, "echo": True, "logprobs": 20, "max_tokens": 2}
    [choice] = both_ways(parrot, COMPLETIONS, **body)["choices"]
    assert choice["text"].startswith(body["prompt"])
    written = 0
    for part in [chunk["choices"][0] for chunk in chunks(parrot, COMPLETIONS, **body)][:-1]:
        assert len(part["logprobs"]["tokens"]) <= ECHO_TOKENS and part["logprobs"]["text_offset"][0] == written
        written += len(part["text"])


def test_a_prompt_is_echoed_as_its_scores_come(sentencepiece_parrot):
    body = {"prompt": "ab🙂" * 2000, "echo": True, "logprobs": 0, "max_tokens": 1}  # several steps' worth
    [choice] = both_ways(sentencepiece_parrot, COMPLETIONS, **body)["choices"]
    offsets = choice["logprobs"]["text_offset"]
    assert choice["text"] == body["prompt"]  # the reply is a hidden start token
    assert offsets[6:] == [start + step for start in range(3, 6000, 3) for step in (0, 1, 2, 2, 2, 2)] + [6000]


def test_more_than_the_pipe_holds_in_both_directions(parrot):
    prompts = [[1000 + number] * 4000 for number in range(64)]
    reply = parrot.post(COMPLETIONS, prompt=prompts, max_tokens=1, echo=True, logprobs=0)
    assert [len(choice["logprobs"]["tokens"]) for choice in reply["choices"]] == [4001] * 64


def test_a_reader_that_falls_behind_misses_nothing(parrot):
    body = {"prompt": "a b c", "max_tokens": 3999, "n": 6, "logprobs": 20, "stream": True}
    finished = parrot.metrics()["tokenmill_requests_finished_total"] + body["n"]
    with parrot.open_request(COMPLETIONS, **body) as connection:
        wait_for(lambda: parrot.metrics()["tokenmill_requests_finished_total"] >= finished)
        *events, done, _ = connection.getresponse().read().split(b"\n\n")
    texts = [""] * body["n"]
    for event in events:
        [choice] = json.loads(event.removeprefix(b"data: "))["choices"]
        texts[choice["index"]] += choice["text"]
    assert (texts, done) == (["a b c" * 1333] * body["n"], b"data: [DONE]")


def test_a_model_s_error_ends_only_its_own_request(parrot):
    error = refusal(parrot, COMPLETIONS, 500, prompt="a", n=2, seed=FAILING_SEED)
    assert (error["code"], "RuntimeError" in error["message"]) == ("model_failed", True)
    stream = parrot.http.post(COMPLETIONS, json={"prompt": "a", "seed": FAILING_SEED, "stream": True})
    assert json.loads(stream.text.removeprefix("data: ")) == {"error": error}
    assert parrot.post(COMPLETIONS, prompt="a", max_tokens=2)["choices"][0]["text"] == "aa"


def test_metrics_count_what_was_served(parrot):
    parrot.post(COMPLETIONS, prompt=[300] * 100, max_tokens=1)
    before = parrot.metrics()
    usage = parrot.post(COMPLETIONS, prompt=[300] * 100, max_tokens=5)["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert 64 <= cached < 100
    growth = {name.removeprefix("tokenmill_"): value - before[name] for name, value in parrot.metrics().items()}
    assert {name: value for name, value in growth.items() if not name.endswith("_sum")} == {
        "time_to_first_token_seconds_count": 1,
        "time_between_tokens_seconds_count": 4,
        "queue_time_seconds_count": 1,
        "prompt_tokens_total": 100,
        "prefix_cache_hit_tokens_total": cached,
        "generated_tokens_total": 5,
        "requests_finished_total": 1,
        "requests_aborted_total": 0,
        "preemptions_total": 0,
        "drafted_tokens_total": 0,
        "accepted_tokens_total": 0,
        "requests_running": 0,
        "requests_waiting": 0,
        "kv_cache_usage_ratio": 0,
        "kv_cache_used_pages": 0,
        "kv_cache_used_tokens": 0,
    }
