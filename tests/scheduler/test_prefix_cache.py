import pytest

from scheduler import planner
from scheduler.page_tables import PageTables
from tests.scheduler.simulation import Simulation, text

OTHER = [77]  # in no text


def cached_tokens(simulation, prompt, **fields):
    id = simulation.submit(prompt, 1, **fields)
    simulation.finish()
    return simulation.cached[id]


@pytest.mark.parametrize(
    ("common", "expected"), [(7, 0), (8, 8), (63, 63), (64, 64), (70, 64), (100, 100), (128, 128), (150, 150)]
)
def test_a_hit_runs_to_the_first_difference(common, expected):
    simulation = Simulation.of()
    cached_tokens(simulation, text(0, 150))
    assert cached_tokens(simulation, text(0, common) + OTHER * 20) == expected


@pytest.mark.parametrize("length", [64, 100, 128])
def test_a_hit_leaves_the_last_token_to_compute(length):
    simulation = Simulation.of()
    cached_tokens(simulation, text(0, length))
    assert cached_tokens(simulation, text(0, length)) == length - 1


def test_the_closest_of_many_pages_is_found():
    simulation = Simulation.of()
    for seed in range(1, 100):
        simulation.submit(text(0, 10) + text(seed, 40), 1)
    simulation.finish()
    assert cached_tokens(simulation, text(0, 10) + text(17, 30) + OTHER * 5) == 40


def test_a_chat_turn_hits_on_the_answer_before_it():
    simulation = Simulation.of()
    id = simulation.submit(text(0, 50), 40)
    simulation.finish()
    assert cached_tokens(simulation, text(0, 50) + simulation.answers[id].tokens + OTHER * 9) == 89


def test_scopes_share_nothing():
    simulation = Simulation.of()
    for scope in (b"one", b"two"):
        simulation.submit(text(0, 150), 1, cache_scope=scope)
    simulation.finish()
    assert simulation.runner.rows == 300
    assert cached_tokens(simulation, text(0, 150), cache_scope=b"three") == 0


@pytest.mark.parametrize("changes", [{}, {"step_tokens": 50}, {"plans_in_flight": 2}, {"windows": (None, 40)}])
def test_requests_that_arrive_together_compute_their_prefix_once(changes):
    simulation = Simulation.of(**changes)
    for other in range(4):
        for choice in range(3):
            simulation.submit(text(0, 300) + [100 + other] * 30, 1, choice=choice)
    simulation.finish()
    assert simulation.runner.rows == 300 + 4 * 30 + 4 * 2


@pytest.mark.parametrize("growth", [64, 45])
def test_turns_that_arrive_together_are_computed_once_with_few_searches(growth, monkeypatch):
    searches, find = [], PageTables.find
    monkeypatch.setattr(PageTables, "find", lambda *arguments: searches.append(1) or find(*arguments))
    simulation = Simulation.of()
    for turn in range(1, 16):
        simulation.submit(text(0, growth * turn), 1)
    simulation.finish()
    assert simulation.runner.rows < 15 * growth + 30 and len(searches) <= 2 * 15


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    simulation = Simulation.of(pages=8, context=512)
    for seed in (0, 1):
        cached_tokens(simulation, text(seed, 192))
    assert cached_tokens(simulation, text(0, 192) + OTHER) == 192
    cached_tokens(simulation, text(2, 192))
    assert cached_tokens(simulation, text(0, 192) + OTHER) == 192
    assert cached_tokens(simulation, text(1, 192) + OTHER) == 64


def test_repeating_a_request_evicts_nothing():
    simulation = Simulation.of(pages=6, context=256)
    cached_tokens(simulation, text(0, 128))
    for _ in range(10):
        cached_tokens(simulation, text(1, 100))
    assert cached_tokens(simulation, text(0, 128) + OTHER) == 128


def test_a_window_gives_back_the_pages_that_it_has_passed():
    simulation = Simulation.of(windows=(None, 64), step_tokens=64)
    simulation.submit(text(0, 600), 400)
    most = max(simulation.step().stats.pages_used for _ in range(400))
    assert most == 16 + 2
    simulation.finish()


def test_a_hit_needs_only_the_pages_that_a_window_still_reads():
    simulation = Simulation.of(windows=(None, 64), step_tokens=64, pages=22, context=704)
    cached_tokens(simulation, text(0, 640))
    cached_tokens(simulation, text(1, 256))  # evicts the window's early pages, which were given back first
    assert cached_tokens(simulation, text(0, 640) + OTHER) == 640
    assert cached_tokens(simulation, text(0, 128) + OTHER) == 0


def test_a_burst_of_long_cached_prompts_is_spread_over_steps(monkeypatch):
    monkeypatch.setattr(planner, "ADMITTED_TOKENS", 1000)
    simulation = Simulation.of()
    cached_tokens(simulation, text(0, 500))
    for choice in range(6):
        simulation.submit(text(0, 500), 5, choice=choice)
    assert [len(simulation.step().started) for _ in range(3)] == [2, 2, 2]
    simulation.finish()
