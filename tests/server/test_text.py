"""Seeded property tests of the path from tokens to text."""

import asyncio
import itertools
import random
from unittest.mock import AsyncMock, Mock

import pytest
from tokenizers import Tokenizer

from scheduler.messages import Abort, Logprob, Output, Sampling, Submit
from server import limits
from server.choice import Choice
from server.events import Finish, GenerationRequest, Prompt
from server.generation import VALUES_A_TURN, Generation
from server.reply import Reply
from server.stops import StopStrings
from server.vocabulary import Vocabulary
from server.wire import FrameReader, ToEngine, abridged, frame, in_full

PIECES = ["a", "b", "ab", " ", "  ", " a", "\n", "é", "🙂", "漢", "\ufffd", "\x00"]


@pytest.fixture(params=["folder", "sentencepiece_folder"])
def any_tokenizer(request):
    return Tokenizer.from_file(str(request.getfixturevalue(request.param) / "tokenizer.json"))


def random_text(rng, most):
    return "".join(rng.choices(PIECES, k=rng.randint(1, most)))


def generate(vocabulary, tokens, stops, group):
    prompt = Prompt([1], len(tokens), Sampling(logprobs=0))
    choice = Choice(0, GenerationRequest([prompt], stop_strings=tuple(stops)), StopStrings(stops, False), vocabulary)
    events, start, ended = [], 0, False
    while not ended:
        step = tokens[start : start + group()]
        start += len(step)
        output = Output(0, step, "length" if start == len(tokens) else None, [Logprob(-1, [])] * len(step))
        ended = choice.advance(output, events)
    *texts, finish = events
    assert isinstance(finish, Finish)
    entries = [entry for text in texts for entry in text.logprobs]
    return "".join(text.text for text in texts), entries, choice.token_count, finish.reason


def test_every_token_reads_as_the_tokenizer_decodes_it(tokenizer):
    vocabulary = Vocabulary(tokenizer)
    for token in range(tokenizer.get_vocab_size()):
        assert vocabulary.showing(())(token).decode(errors="replace") == tokenizer.decode([token])


def test_text_usage_and_logprobs_end_at_the_stop_whatever_the_grouping(any_tokenizer):
    vocabulary, rng = Vocabulary(any_tokenizer), random.Random(0)
    reasons = set()
    for _ in range(1500):
        written = "a" + random_text(rng, 20)
        tokens = any_tokenizer.encode(written, add_special_tokens=False).ids
        pieces = [vocabulary.bytes_of(token) for token in tokens]
        assert b"".join(pieces).decode().removeprefix(" ") == written
        stops = [random_text(rng, 3) for _ in range(rng.randint(0, 4))]

        for count in range(1, len(tokens) + 1):  # the slow, plain way: search everything after each token
            data = b"".join(pieces[:count])
            if starts := [data.index(stop.encode()) for stop in stops if stop.encode() in data]:
                data = data[: min(starts)]
                break

        text, entries, counted, reason = result = generate(vocabulary, tokens, stops, lambda: 1)
        assert (text, counted, reason) == (data.decode(), count, "stop" if starts else "length")
        assert [entry.token for entry in entries] == tokens[:count]
        assert b"".join(entry.shown for entry in entries) == data
        for position, entry in enumerate(entries):
            assert entry.offset == len(
                b"".join(earlier.shown for earlier in entries[:position]).decode(errors="ignore")
            )
        assert generate(vocabulary, tokens, stops, lambda: rng.randint(1, 6)) == result
        reasons.add(reason)
    assert reasons == {"stop", "length"}


def test_only_the_possible_start_of_a_stop_is_held():
    stops = StopStrings(["aab", "xyz"], include_stop=False)
    assert stops.scan(b"a", b"a", may_stop=True) == (b"", b"aa")
    assert stops.scan(b"aa", b"a", may_stop=True) == (b"a", b"aa")
    assert stops.scan(b"aa", b"axy", may_stop=True) == (b"aaa", b"xy")
    assert stops.scan(b"xy", b"-", may_stop=True) == (b"xy-", b"")


def test_messages_survive_any_cut_of_the_pipe():
    messages = [[Abort(number)] * number for number in range(5)]
    data = b"".join(map(frame, messages))
    for size in range(1, len(data) + 1):
        reader = FrameReader(ToEngine)
        assert [each for at in range(0, len(data), size) for each in reader.feed(data[at : at + size])] == messages


def test_a_prompt_crosses_the_pipe_once_for_all_its_choices():
    prompt = [1000] * 1000
    commands = [Submit(id, prompt, 1, choice=id) for id in range(100)]
    commands += [Submit(100, prompt, 2), Abort(0), Submit(101, [1], 2), Submit(102, [2], 2, choice=1)]
    data = frame(abridged(commands))
    assert len(data) < 4 * len(frame(commands[:1]))
    assert list(map(in_full, FrameReader(ToEngine).feed(data))) == [commands]


def test_a_stream_whose_client_has_gone_is_not_written_to_its_end(tokenizer):
    generation = Generation(GenerationRequest([Prompt([1], 1, Sampling())]), Vocabulary(tokenizer))
    generation.events, generation.unsent = list(range(100_000)), 100_000
    generation.ended.set()
    writer = Mock(opening=lambda _: b"", events=lambda *_: b"", closing=lambda _: b"")
    scope = {"state": {"connection": Mock(is_gone=lambda: True)}}
    receive = AsyncMock(return_value={"type": "http.disconnect"})
    asyncio.run(Reply(Mock(), generation, writer, None, asyncio.Semaphore())(scope, receive, AsyncMock()))
    assert len(generation.events) > 90_000


def test_a_flood_of_events_is_taken_in_parts_and_kept_up_with(tokenizer):
    generation = Generation(GenerationRequest([Prompt([1], 1, Sampling())]), Vocabulary(tokenizer))
    numbers, parts = itertools.count(), []
    for _ in range(200):  # each turn brings eight times what a small reply may write
        generation.events += itertools.islice(numbers, 2000)
        generation.unsent += 2000 * 21
        assert generation.unsent < limits.UNSENT_VALUES / 2
        parts.append(generation.take_events())
    assert 21 * len(parts[0]) <= VALUES_A_TURN + 21
    while generation.events:
        parts.append(generation.take_events())
    assert ([event for part in parts for event in part], generation.unsent) == (list(range(400_000)), 0)
