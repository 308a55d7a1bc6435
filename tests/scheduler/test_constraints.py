"""Sequences under a made-up grammar, in the simulation that checks every answer and every page."""

import random

import pytest
from msgspec import structs

from scheduler import page_tables
from scheduler.constraint import Allowed, ConstraintError, row_mask
from scheduler.messages import Sampling
from scheduler.speculation import Speculation
from tests.scheduler.fake_grammar import FakeConstraint, bits
from tests.scheduler.fake_runner import FakeRunner, cpu_cost, echoing_token
from tests.scheduler.simulation import Simulation, capacity, random_capacity, random_load, text


class Constrained(Simulation):
    """Gives most requests a grammar, whose masks are late at random moments."""

    def __init__(self, runner, speculation, rng):
        super().__init__(runner, speculation, lambda grammar: FakeConstraint(grammar, lambda: rng.random() < 0.15))
        self.rng = rng

    def submit(self, prompt, max_tokens, sampling, **fields):
        if self.rng.random() < 0.7:
            fields["grammar"] = f"complete {self.rng.choice([0, 1, 30, 31, 90, 400])}"
            sampling = structs.replace(sampling, min_tokens=self.rng.choice([0, 0, 40]))
        return super().submit(prompt, max_tokens, sampling=sampling, **fields)


@pytest.mark.parametrize("drafter", [None, "ngram", "self_runner", "draft_runner"])
def test_no_load_draft_or_late_mask_changes_an_answer(drafter, monkeypatch):
    monkeypatch.setattr(page_tables, "GROWTH_TOKENS", 0)
    preemptions, accepted, finishes = 0, 0, set()
    for seed in range(12):
        rng = random.Random(seed)
        sizes = random_capacity(rng)
        sizes = structs.replace(sizes, step_outputs=sizes.step_outputs + 3)
        runner = FakeRunner(sizes, cpu_cost, echoing_token)
        model = FakeRunner(sizes, rule=echoing_token, accuracy=0.8, shares=runner if drafter == "self_runner" else None)
        speculation = drafter and Speculation(**{drafter: drafter == "ngram" or model}, adaptive=seed % 3 == 0)
        simulation = Constrained(runner, speculation, rng)
        stats = random_load(simulation, rng)
        preemptions, accepted = preemptions + stats.preemptions, accepted + stats.accepted
        finishes |= {answer.finish for answer in simulation.answers.values()}
    assert preemptions and finishes >= {"stop", "length", "complete"}
    assert bool(accepted) == bool(drafter)


def steps_of(simulation, id):
    simulation.finish()
    return len(simulation.token_times[id])


def test_forced_tokens_take_no_steps_of_their_own():
    simulation = Simulation(FakeRunner(capacity()), Speculation(ngram=True, adaptive=False, length=9), FakeConstraint)
    assert steps_of(simulation, simulation.submit(text(0, 10), 200, grammar="complete 100")) <= 62  # four in ten are


def test_two_plans_stay_in_flight_and_each_has_a_row_for_every_stream():
    runner = FakeRunner(capacity(plans_in_flight=2))
    simulation = Simulation(runner, None, FakeConstraint)
    simulation.submit(text(0, 10), 50)
    simulation.submit(text(1, 10), 50, grammar="complete 100")
    for _ in range(49):
        simulation.step()
        assert simulation.engine._in_flight
    simulation.finish()
    assert [len(plan.chunks) for plan in runner.plans] == [2] * 50


@pytest.mark.parametrize("plans_in_flight", [1, 2])
@pytest.mark.parametrize("stuck_after", [0, 5])
def test_a_grammar_that_is_never_ready_holds_up_nobody(plans_in_flight, stuck_after):
    simulation = Simulation(
        FakeRunner(capacity(plans_in_flight=plans_in_flight)),
        None,
        lambda grammar: FakeConstraint(grammar, lambda: simulation.steps >= stuck_after),
    )
    stuck, other = simulation.submit(text(0, 10), 50, grammar="complete 100"), simulation.submit(text(1, 10), 50)
    for _ in range(50):
        simulation.step()
    assert simulation.answers[other].finish and len(simulation.answers[stuck].tokens) < stuck_after + plans_in_flight
    simulation.abort(stuck)
    simulation.finish()


@pytest.mark.parametrize("plans_in_flight", [1, 2])
@pytest.mark.parametrize("grammar", ["fail-mask 0", "fail-mask 7", "fail-token 7"])
def test_a_failure_ends_only_its_own_sequence(plans_in_flight, grammar):
    simulation = Simulation(FakeRunner(capacity(plans_in_flight=plans_in_flight)), None, FakeConstraint)
    failing = simulation.submit(text(0, 10), 50, grammar=grammar)
    simulation.submit(text(0, 10), 50, grammar="complete 20")
    failed = [each for _ in range(12) for each in simulation.step().failed]
    assert [(each.id, each.reason) for each in failed] == [(failing, "too hard")]
    del simulation.answers[failing]
    simulation.finish()


@pytest.mark.parametrize(
    ("tokens", "may_end", "generated", "expected"),
    [
        ({1, 2}, False, 5, {1, 2}),
        ({1, 2}, True, 5, {1, 2, 9}),
        ({1, 2}, True, 0, {1, 2}),
        ({1, 9}, False, 0, {1}),
        ({9}, False, 0, {9}),  # min_tokens gives way
        (set(), True, 5, {9}),
        (set(), True, 0, None),
    ],
)
def test_a_row_always_has_a_token_to_choose(tokens, may_end, generated, expected):
    sampling = Sampling(stop_tokens=frozenset([9]), min_tokens=5)
    assert row_mask(Allowed(bits(tokens), may_end), sampling, generated) == (expected and bits(expected))


def test_a_dead_end_is_an_error():
    with pytest.raises(ConstraintError):
        row_mask(Allowed(bits([]), False), Sampling(), 0)
