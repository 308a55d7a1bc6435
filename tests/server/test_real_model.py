"""Sampling, scoring and repeatability over HTTP, on real weights."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conftest import running_server, wait_for
from tests.server.calls import CHAT, COMPLETIONS, HI, both_ways, refusal

STORY = "Once upon a time"


def complete(server, **fields):
    return server.post(COMPLETIONS, **{"prompt": STORY, "max_tokens": 8} | fields)["choices"]


def test_c05_logprobs_are_finite_under_tight_filters(server):
    body = {"prompt": STORY, "temperature": 0.01, "top_p": 0.3, "logprobs": 5, "max_tokens": 4, "seed": 1}
    tops = both_ways(server, COMPLETIONS, **body)["choices"][0]["logprobs"]["top_logprobs"]
    assert [len(top) for top in tops] == [5] * 4
    assert all(-9999 < value <= 0 for top in tops for value in top.values())


def test_c06_scoring_a_prompt(server):
    reply = both_ways(server, COMPLETIONS, prompt=[5, 6, 7], echo=True, max_tokens=0, logprobs=10)
    logprobs = reply["choices"][0]["logprobs"]
    assert {key: len(values) for key, values in logprobs.items()} == dict.fromkeys(
        ["tokens", "token_logprobs", "top_logprobs", "text_offset"], 3
    )
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    assert all(value < 0 for value in logprobs["token_logprobs"][1:])
    assert reply["usage"]["completion_tokens"] == 0
    assert complete(server, prompt=[5], echo=True, max_tokens=0, logprobs=1)[0]["logprobs"]["token_logprobs"] == [None]


def test_scoring_a_reply_gives_the_logprobs_that_it_was_generated_with(server):
    [generated] = complete(server, temperature=0, logprobs=2, echo=True)
    [scored] = complete(server, prompt=generated["text"], max_tokens=0, logprobs=2, echo=True)
    assert scored["logprobs"] == generated["logprobs"]


def test_c08_seeded_choices_differ_and_repeat(server):
    body = {"prompt": STORY, "n": 4, "seed": 7, "temperature": 1, "max_tokens": 16}
    texts = [choice["text"] for choice in both_ways(server, COMPLETIONS, **body)["choices"]]
    assert len(set(texts)) == 4
    stop = texts[0][-12:-4]
    stopped = complete(server, **body, stop=stop)
    assert [choice["text"] for choice in stopped] == [text.split(stop)[0] for text in texts]
    assert {choice["finish_reason"] for choice in stopped} == {"stop", "length"}
    assert complete(server, **body | {"n": 1, "prompt": ["Other", STORY]})[1]["text"] == texts[0]


@pytest.mark.parametrize("fields", [{"temperature": 0.0001}, {"top_p": 0.0001}, {"top_k": 1}, {"min_p": 1}])
def test_c09_nearly_greedy_is_greedy(server, fields):
    assert complete(server, **fields, seed=3) == complete(server, temperature=0)


def test_c10_each_request_gets_under_load_what_it_gets_alone(server):
    kinds = [
        {"temperature": 0, "repetition_penalty": 2},
        {"temperature": 1, "top_p": 0.9, "frequency_penalty": 1},
        {"temperature": 0},
        {"temperature": 1.5, "top_k": 40, "n": 2},
    ]
    requests = [
        kinds[number % 4]
        | {
            "prompt": STORY + " and again" * 9 * number,
            "seed": -2 * number,  # -1 would mean random
            "max_tokens": 3 + 5 * number % 11,
            "logprobs": 3,
        }
        for number in range(10)
    ]
    alone = [complete(server, **request, cache_salt=str(request)) for request in requests]
    with ThreadPoolExecutor(7) as pool:  # twice each, so that some find their prefix cached
        assert list(pool.map(lambda request: complete(server, **request), requests * 2)) == alone * 2


def test_c11_only_the_repetition_penalty_counts_the_prompt(server):
    def first(**fields):
        return complete(server, prompt=" dog" * 50, temperature=0, max_tokens=1, **fields)[0]["text"]

    # A bias makes " dog" win by less than either penalty would take from it.
    top = complete(server, prompt=" dog" * 51, echo=True, max_tokens=0, logprobs=1)[0]["logprobs"]["top_logprobs"][-1]
    [dog] = server.post("/tokenize", prompt=" dog")["tokens"]
    bias = {dog: max(top.values()) - top[" dog"] + 0.5}
    assert first(logit_bias=bias, frequency_penalty=2, presence_penalty=2) == " dog"
    assert first(logit_bias=bias, repetition_penalty=2) != " dog"


def test_c18_a_token_outside_the_vocabulary_harms_nobody(server):
    expected = complete(server, temperature=0, max_tokens=20)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(complete, server, temperature=0, max_tokens=20)
        for field, value in {"logit_bias": {"999999": 5}, "stop_token_ids": [999999], "prompt": [999999]}.items():
            assert refusal(server, COMPLETIONS, **{"prompt": STORY, field: value})["param"] == field
        assert running.result() == expected
    assert complete(server, temperature=0, max_tokens=20) == expected


def test_the_edges_of_every_range_give_an_answer(server):
    most = {"logit_bias": dict.fromkeys(range(1024), -100), "stop_token_ids": list(range(2000, 2256)), "min_tokens": 2}
    for fields in (
        {"temperature": 1e-5, "repetition_penalty": 0.01, "logit_bias": {"49151": 100}, "seed": 2**64 - 1},
        {"temperature": 2, "top_p": 1e-5, "top_k": 49151, "repetition_penalty": 100, "seed": -(2**63)},
        {"temperature": 2, "min_p": 1e-300, "presence_penalty": -2, "frequency_penalty": -2, **most},
    ):
        values = complete(server, **fields, max_tokens=2, logprobs=20)[0]["logprobs"]["token_logprobs"]
        assert len(values) == 2
        assert all(math.isfinite(value) and value > -9999 for value in values)


def test_min_tokens_holds_off_the_end_token(server):
    body = {"messages": HI, "logit_bias": {"2": 100}, "temperature": 0}
    assert server.post(CHAT, **body)["usage"]["completion_tokens"] == 1
    assert server.post(CHAT, **body, min_tokens=3)["usage"]["completion_tokens"] == 4


@pytest.mark.parametrize("stream", [False, True])
def test_c28_a_hang_up_stops_generation(server, stream):
    before = server.metrics()
    with server.open_request(CHAT, messages=HI, ignore_eos=True, n=2, stream=stream):
        wait_for(lambda: server.metrics()["tokenmill_requests_running"] == 2)
    wait_for(lambda: server.metrics()["tokenmill_requests_running"] == 0)
    after = server.metrics()
    assert after["tokenmill_kv_cache_used_pages"] == 0
    assert after["tokenmill_requests_aborted_total"] == before["tokenmill_requests_aborted_total"] + 2
    assert after["tokenmill_requests_finished_total"] == before["tokenmill_requests_finished_total"]


def test_c29_a_prompt_that_can_never_fit_the_pool(server):
    with running_server("--kv-cache-tokens", 2048, "--max-num-batched-tokens", 16, "--threads", 1) as small:
        assert "2048 tokens (the model allows 8192)" in small.log
        assert refusal(small, COMPLETIONS, prompt=" dog" * 3000)["code"] == "context_length_exceeded"
        # Chunks and threads differ from the other server's, and must not change a bit.
        fields = {"prompt": STORY * 10, "seed": 5, "logprobs": 3}
        assert complete(small, **fields) == complete(server, **fields)
