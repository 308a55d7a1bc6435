"""What the adaptive policy gains under simulated step costs, beside the best that a fixed draft length gains."""

import random

import pytest

from scheduler.engine import Engine
from scheduler.messages import Submit
from scheduler.speculation import Speculation
from tests.scheduler.fake_runner import FakeRunner, cpu_cost, gpu_cost
from tests.scheduler.simulation import capacity

PROMPT = 100


def chat(digest, tokens, position):
    return digest


def editing(digest, tokens, position):
    """Copies the prompt, with one token in 25 changed."""
    return tokens[position + 1 - PROMPT] if digest % 25 else digest


def busy_machine():
    """A slow start, jitter, stalls, and spells at half speed."""
    yield from [4, 4, 4]
    rng, level = random.Random(0), 1
    while True:
        if rng.random() < 0.01:
            level = rng.choice([1, 1, 2])
        yield level * rng.lognormvariate(0, 0.15) * (4 if rng.random() < 0.03 else 1)


def seconds(drafters, rule=chat, streams=1, tokens=400, accuracy=0.82, draft_cost=0.37, gpu=False, **settings):
    """The undisturbed time for all but the prompts. The engine is told disturbed times."""
    cost, noise = gpu_cost if gpu else cpu_cost, busy_machine()
    sizes = capacity(efficient_rows=256 if gpu else 8, plans_in_flight=1 + gpu, step_tokens=4096, step_outputs=256)
    runner = FakeRunner(sizes, lambda plan: cost(plan) * next(noise), rule)
    shares = runner if "self" in drafters else None
    drafter = FakeRunner(sizes, lambda plan: cost(plan) * draft_cost * next(noise), rule, accuracy, shares)
    speculation = Speculation(
        "ngram" in drafters, shares and drafter, drafter if "small" in drafters else None, **settings
    )
    engine = Engine(runner, speculation)
    for id in range(streams):
        engine.submit(Submit(id, random.Random(id).sample(range(10**6), PROMPT), tokens))
    while engine.busy:
        engine.step()
    return sum(map(cost, runner.plans[1:])) + draft_cost * sum(map(cost, drafter.plans))


@pytest.mark.parametrize(
    ("drafters", "load", "gain"),
    [
        ("ngram self", {}, 1.3),
        ("ngram self", {"streams": 2, "tokens": 200}, 1.15),
        ("ngram self", {"rule": editing}, 2.0),
        ("small", {"accuracy": 0.69, "draft_cost": 0.1}, 1.5),
        ("self", {"gpu": True}, 1.3),
        ("ngram", {"rule": editing, "gpu": True}, 2.0),
    ],
)
def test_the_policy_comes_near_the_best_fixed_length(drafters, load, gain):
    adaptive = seconds(drafters, **load)
    best_fixed = min(seconds(drafters, **load, adaptive=False, length=length) for length in (1, 2, 3, 7))
    assert adaptive < 1.07 * best_fixed
    assert seconds("", **load) / adaptive > gain


@pytest.mark.parametrize(
    "load", [{"streams": 32, "tokens": 30}, {"streams": 8, "tokens": 100}, {"accuracy": 0.1}, {"draft_cost": 1.2}]
)
def test_drafts_that_cannot_pay_lose_little(load):
    assert seconds("ngram self", **load) < 1.03 * seconds("", **load)


def test_plans_still_overlap_while_drafts_find_nothing():
    runner = FakeRunner(capacity(plans_in_flight=2, efficient_rows=256), gpu_cost, chat)
    engine = Engine(runner, Speculation(ngram=True))
    engine.submit(Submit(0, list(range(PROMPT)), 400))
    waits = 0
    while engine.busy:
        engine.step()
        waits += not runner._results
    assert waits < 20
