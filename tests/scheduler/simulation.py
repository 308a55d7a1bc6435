"""Runs an engine over the fake runner, audits its pages after every step, and knows the right answers."""

import random
from collections import Counter
from dataclasses import dataclass, field

from msgspec import structs

from scheduler.constraint import row_mask
from scheduler.engine import Engine
from scheduler.messages import Sampling, Submit
from scheduler.plan import PAGE_TOKENS, Admission, Capacity
from tests.scheduler.fake_grammar import FakeConstraint
from tests.scheduler.fake_runner import VOCABULARY, FakeRunner, choose, first_read, mix, nearest_allowed


def capacity(**changes):
    return Capacity(**{"pages": 256, "slots": 32, "context": 1024, "step_tokens": 512, "step_outputs": 64} | changes)


def text(seed, length):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    finish: str | None = None


def right_answer(request, runner):
    """What the fake model says to a request alone, with no pages, slots or plans."""
    windows, prompt, sampling = runner.capacity.windows, request.prompt, request.sampling
    admission = Admission(0, len(prompt), request.choice, sampling)
    answer = Answer(prompt_logprobs=[] if request.score_prompt else None, finish="length")
    tokens, groups = prompt.copy(), [[] for _ in windows]
    constraint = request.grammar and FakeConstraint(request.grammar)
    for position in range(len(prompt) + request.max_tokens - 1):
        for group, places in enumerate(groups):
            places.append(mix(places[-1] if places else group, tokens[position]))
        if position + 1 < len(prompt) and not request.score_prompt:
            continue
        read = [places[first_read(position, window) :] for places, window in zip(groups, windows, strict=True)]
        token, logprob = choose(read, tokens, position, admission, runner.rule)
        if position + 1 < len(prompt):
            answer.prompt_logprobs.append(logprob)
            continue
        if constraint:
            if not (mask := row_mask(constraint.allowed([])[0], sampling, len(answer.tokens))):
                answer.finish = "complete"
                break
            token = nearest_allowed(token, mask)
        tokens.append(token)
        answer.tokens.append(token)
        if sampling.logprobs is not None:
            answer.logprobs.append(logprob)
        if token in sampling.stop_tokens:
            answer.finish = "stop"
            break
        if constraint and constraint.advance(token):
            answer.finish = "complete"
            break
    return answer


def audit(pages, sequences):
    """Every page is in exactly one state, with a reference for each table that holds it. Returns the places filled."""
    pool, holders, filled = pages.pool, Counter(), {}
    for sequence in sequences:
        for table, first in zip(sequence.tables, sequence.first_held, strict=True):
            assert len(table) * PAGE_TOKENS == sequence.room >= sequence.planned
            holders.update(table[first:])
            for index in range(first, len(table)):
                filled[table[index]] = min(max(sequence.planned - index * PAGE_TOKENS, 0), PAGE_TOKENS)
                assert filled[table[index]] == PAGE_TOKENS or pool.references[table[index]] == 1
    assert holders == {page: count for page, count in enumerate(pool.references) if count}
    assert sorted([*holders, *pool._blank, *pool._idle]) == list(range(pool.total))
    assert pool._idle.keys() == pool._cached.keys() - holders.keys()
    assert sum(map(len, pool._children.values())) == len(pool._cached) and all(pool._children.values())
    assert pool.free - pages.unpromised == sum(sequence.pages_promised for sequence in sequences)
    return filled


class Simulation:
    def __init__(self, runner, *speculation):
        self.runner = runner
        self.engine = Engine(runner, *speculation)
        self.requests, self.answers, self.cached, self.token_times = {}, {}, {}, {}
        self.aborted = set()
        self.now = 0.0
        self.steps = 0

    @classmethod
    def of(cls, **changes):
        return cls(FakeRunner(capacity(**changes)))

    def submit(self, prompt, max_tokens, **fields):
        request = Submit(len(self.requests), prompt, max_tokens, **fields)
        self.engine.submit(request)
        self.requests[request.id], self.answers[request.id], self.token_times[request.id] = request, Answer(), []
        return request.id

    def abort(self, id):
        self.engine.abort(id)
        if not self.answers[id].finish:
            self.aborted.add(id)

    def step(self):
        report = self.engine.step()
        self.now += report.seconds
        self.steps += 1
        for started in report.started:
            assert started.id not in self.cached and started.id not in self.aborted
            self.cached[started.id] = started.cached_tokens
        for output in report.outputs:
            answer = self.answers[output.id]
            assert output.id in self.cached and output.id not in self.aborted and not answer.finish
            assert output.prompt_logprobs is None or not answer.tokens
            if output.prompt_logprobs is not None:
                answer.prompt_logprobs = (answer.prompt_logprobs or []) + output.prompt_logprobs
            answer.tokens += output.tokens
            answer.logprobs += output.logprobs or []
            answer.finish = output.finish
            self.token_times[output.id].append(self.now)
        planner = self.engine._planner
        running = [*planner.streams, *planner.readers]
        filled = audit(planner.pages, running)
        assert (report.stats.pages_used, report.stats.kv_tokens) == (len(filled), sum(filled.values()))
        assert len({sequence.slot for sequence in running}) == report.stats.running
        assert all(sequence.planned <= sequence.end for sequence in running)
        return report

    def finish(self):
        """Run until idle, then check every answer, and that nothing is left held."""
        limit = self.steps + 20_000
        while self.engine.busy:
            self.step()
            assert self.steps < limit, "the engine makes no progress"
        for id, answer in self.answers.items():
            right = right_answer(self.requests[id], self.runner)
            if id in self.aborted:
                assert answer.tokens == right.tokens[: len(answer.tokens)]
            else:
                assert answer == right
        stats = self.engine.stats()
        assert (stats.running, stats.waiting, stats.pages_used, stats.kv_tokens) == (0, 0, 0, 0)
        return stats


def random_capacity(rng):
    windows = rng.choice([(None,), (None,), (None, 40), (100, None, 2), (65,)])
    slots = rng.choice([1, 3, 8])
    sizes = Capacity(
        pages=len(windows) * rng.choice([0, 7, 10, 40]),
        slots=slots,
        context=384,
        step_tokens=rng.choice([5, 33, 64, 500]),
        step_outputs=slots + rng.choice([0, 5, 100]),
        windows=windows,
        plans_in_flight=rng.choice([1, 2]),
        efficient_rows=rng.choice([1, 8]),
    )
    return with_room_for_one(sizes)


def with_room_for_one(sizes):
    return structs.replace(sizes, pages=max(sizes.pages, sizes.most_pages(sizes.context)))


def random_load(simulation, rng, bursts=8):
    """Requests that share prefixes, go on from earlier answers, stop early and are aborted, at random moments."""
    stems = [text(rng.random(), 300) for _ in range(2)]
    context = simulation.runner.capacity.context
    for _ in range(bursts):
        if simulation.requests and rng.random() < 0.3:
            earlier = rng.choice(list(simulation.requests))
            stem = simulation.requests[earlier].prompt + simulation.answers[earlier].tokens
        else:
            stem = rng.choice(stems)[: rng.choice([1, 30, 63, 64, 65, 128, 129, 200])]
        prompt = (stem + text(rng.random(), rng.choice([0, 0, 3, 50])))[: context - 1]
        sampling = Sampling(
            seed=rng.randrange(3),
            stop_tokens=frozenset(rng.sample(range(VOCABULARY), rng.choice([0, 0, 2]))),
            logprobs=rng.choice([None, 0]),
        )
        max_tokens = min(rng.choice([0, 1, 2, 20, 70, 150, 300]), context - len(prompt))
        fields = {"score_prompt": rng.random() < 0.2, "cache_scope": rng.choice([b"", b"", b"other"])}
        for choice in range(rng.choice([1, 1, 3])):
            simulation.submit(prompt, max_tokens, sampling=sampling, choice=choice, caller=rng.randrange(2), **fields)
        for _ in range(rng.choice([0, 1, 2, 30])):
            simulation.step()
        if rng.random() < 0.3:
            simulation.abort(rng.choice(list(simulation.requests)[-4:]))
    return simulation.finish()
