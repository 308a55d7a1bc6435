"""Seeded runs on small pools. Each checks every answer against the model alone, and the pages after every step."""

import random

import pytest
from msgspec import structs

from scheduler import page_tables
from scheduler.speculation import Speculation
from tests.scheduler.fake_runner import FakeRunner, cpu_cost, echoing_token
from tests.scheduler.simulation import Simulation, audit, capacity, random_capacity, random_load, text


def admit_recklessly(monkeypatch, seed):
    """On most seeds leave no room for growth, so that preemption is common."""
    monkeypatch.setattr(page_tables, "GROWTH_TOKENS", 0 if seed % 3 else 128)


@pytest.mark.parametrize("first_seed", range(0, 60, 20))
def test_any_load_gives_the_right_answers(first_seed, monkeypatch):
    preemptions = copies = 0
    for seed in range(first_seed, first_seed + 20):
        admit_recklessly(monkeypatch, seed)
        rng = random.Random(seed)
        runner = FakeRunner(random_capacity(rng), cpu_cost)
        preemptions += random_load(Simulation(runner), rng).preemptions
        copies += sum(len(plan.page_copies) for plan in runner.plans)
        assert runner.most_in_flight == runner.capacity.plans_in_flight
    assert preemptions and copies


def speculating(rng, drafters):
    sizes = random_capacity(rng)
    sizes = structs.replace(sizes, step_outputs=sizes.step_outputs + 3)
    runner = FakeRunner(sizes, cpu_cost, echoing_token)
    small = structs.replace(
        sizes,
        slots=rng.choice([2, 8]),
        context=rng.choice([192, 384]),
        pages=len(sizes.windows) * rng.choice([6, 30]),
        step_tokens=rng.choice([16, 200]),
    )
    drafter = {"cost": lambda plan: cpu_cost(plan) / 5, "rule": echoing_token, "accuracy": 0.8}
    speculation = Speculation(
        ngram="ngram" in drafters,
        self_runner=FakeRunner(sizes, shares=runner, **drafter) if "self" in drafters else None,
        draft_runner=FakeRunner(small, **drafter) if "separate" in drafters else None,
        adaptive=rng.random() < 0.5,
        length=rng.choice([1, 3, 9]),
    )
    return Simulation(runner, speculation)


@pytest.mark.parametrize("drafters", ["ngram", "self", "separate", "ngram self separate"])
def test_drafts_change_no_answer(drafters, monkeypatch):
    preemptions = drafted = accepted = 0
    for seed in range(100, 112):
        admit_recklessly(monkeypatch, seed)
        rng = random.Random(seed)
        simulation = speculating(rng, drafters)
        stats = random_load(simulation, rng)
        preemptions, drafted, accepted = (
            preemptions + stats.preemptions,
            drafted + stats.drafted,
            accepted + stats.accepted,
        )
        if "separate" in drafters:
            assert not audit(simulation.engine._speculator._models[0].pages, [])
    assert preemptions and drafted > accepted > 500


@pytest.mark.parametrize("shared", [False, True])
def test_a_perfect_drafter_is_never_wrong(shared):
    """A fault in a drafter's own pages changes no answer, and shows only here."""
    sizes = capacity(windows=(None, 40), pages=24, context=384, step_tokens=48)
    runner = FakeRunner(sizes)
    drafter = FakeRunner(sizes, accuracy=1.0, shares=runner if shared else None)
    role = "self_runner" if shared else "draft_runner"
    simulation = Simulation(runner, Speculation(**{role: drafter}, adaptive=False))
    for choice in range(5):
        simulation.submit(text(0, 100 + 10 * choice), 200, choice=choice)
    stats = simulation.finish()
    assert stats.accepted == stats.drafted > 500
