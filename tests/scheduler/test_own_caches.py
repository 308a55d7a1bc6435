"""A runner that keeps a cache for each sequence gets fixed chunks, and nothing shared, drafted or taken back."""

import random

import pytest
from msgspec import structs

from scheduler.speculation import Speculation
from tests.scheduler.fake_runner import FakeRunner, cpu_cost, echoing_token
from tests.scheduler.simulation import Simulation, capacity, random_capacity, random_load, text, with_room_for_one


class OwnCaches(FakeRunner):
    def __init__(self, sizes):
        super().__init__(sizes, cpu_cost, echoing_token)
        self.lengths = {}

    def forward(self, plan):
        super().forward(plan)
        size = self.capacity.own_cache_chunk
        assert not plan.page_copies
        for admission in plan.admissions:
            assert admission.slot not in self.lengths
        for chunk in plan.chunks:
            unread = self.memory.admissions[chunk.slot].prompt_length - chunk.start
            assert chunk.start == self.lengths.get(chunk.slot, 0)
            # A prompt that is only scored ends before its last token.
            assert chunk.count in ((min(unread, size), min(unread - 1, size)) if unread > 0 else (1,))
            self.lengths[chunk.slot] = chunk.start + chunk.count

    def release(self, slot):
        self.lengths.pop(slot, None)


@pytest.mark.parametrize("size", [7, 64])
def test_any_load(size):
    for seed in range(10):
        rng = random.Random(seed)
        sizes = random_capacity(rng)
        rows = sizes.slots + size
        changes = {"step_tokens": rows + rng.choice([0, 100]), "step_outputs": rows, "plans_in_flight": 1}
        runner = OwnCaches(with_room_for_one(structs.replace(sizes, **changes, own_cache_chunk=size)))
        simulation = Simulation(runner, Speculation(ngram=True, adaptive=False))
        stats = random_load(simulation, rng)
        assert (stats.preemptions, stats.drafted, runner.lengths) == (0, 0, {})
        assert not any(simulation.cached.values())


def test_a_short_prompt_passes_a_long_one():
    simulation = Simulation(OwnCaches(capacity(slots=4, step_tokens=132, step_outputs=68, own_cache_chunk=64)))
    long, short = simulation.submit(text(0, 900), 1), simulation.submit(text(1, 30), 1)
    simulation.step()
    assert simulation.answers[short].finish and not simulation.answers[long].finish
    simulation.finish()
