import pytest

from scheduler.messages import Report, Sampling, Stats, Submit
from tests.scheduler.fake_runner import FakeRunner, cpu_cost, gpu_cost
from tests.scheduler.simulation import Simulation, capacity, text

in_flight = pytest.mark.parametrize("plans_in_flight", [1, 2])


@pytest.mark.parametrize(
    ("length", "max_tokens", "reason"), [(0, 1, "empty"), (1000, 25, "context"), (1025, 0, "context"), (5, -1, "neg")]
)
def test_what_can_never_run_is_refused(length, max_tokens, reason):
    simulation = Simulation.of()
    with pytest.raises(ValueError, match=reason):
        simulation.submit(text(0, length), max_tokens)
    assert not simulation.engine.busy


def test_an_id_in_use_is_refused():
    simulation = Simulation.of()
    id = simulation.submit([1], 1)
    with pytest.raises(ValueError, match="already"):
        simulation.engine.submit(Submit(id, [2], 1))


@in_flight
def test_a_sequence_can_fill_the_context_and_the_pool(plans_in_flight):
    simulation = Simulation.of(pages=4, context=256, plans_in_flight=plans_in_flight)
    simulation.submit(text(0, 200), 56)
    assert simulation.finish().preemptions == 0
    assert simulation.runner.rows == 255


@in_flight
@pytest.mark.parametrize("steps", range(5))
def test_abort_at_any_moment_frees_everything(plans_in_flight, steps):
    simulation = Simulation.of(step_tokens=64, plans_in_flight=plans_in_flight)
    ids = [simulation.submit(text(0, 150), 9, choice=choice) for choice in range(2)]
    for _ in range(steps):
        simulation.step()
    for id in [*ids, *ids]:
        simulation.abort(id)
    simulation.finish()
    assert simulation.step() == Report([], [], Stats(0, 0, 0, 256, 0, 0), 0.0)


def test_followers_go_on_when_their_leader_is_aborted():
    simulation = Simulation.of(step_tokens=64)
    leader, *_ = [simulation.submit(text(0, 300), 1, choice=choice) for choice in range(3)]
    simulation.step()
    simulation.abort(leader)
    simulation.finish()
    assert simulation.runner.rows == 300 + 1


def test_requests_with_nothing_to_compute_need_no_plan():
    simulation = Simulation.of()
    simulation.submit(text(0, 9), 0)
    simulation.submit([3], 0, score_prompt=True, sampling=Sampling(logprobs=1))
    simulation.finish()
    assert not simulation.runner.plans


def test_scoring_takes_no_hit_and_keeps_to_the_output_limit():
    simulation = Simulation.of(step_outputs=32)
    simulation.submit(text(0, 200), 1)
    simulation.finish()
    id = simulation.submit(text(0, 200), 2, score_prompt=True)
    simulation.finish()
    assert simulation.cached[id] == 0
    assert len(simulation.answers[id].prompt_logprobs) == 199


@in_flight
def test_a_preempted_scorer_reports_each_logprob_once(plans_in_flight):
    simulation = Simulation.of(pages=9, context=512, slots=2, step_outputs=2, plans_in_flight=plans_in_flight)
    simulation.submit(text(0, 10), 500)
    id = simulation.submit(text(1, 380), 1, score_prompt=True)
    assert simulation.finish().preemptions
    assert len(simulation.answers[id].prompt_logprobs) == 379


@in_flight
def test_a_crowd_on_a_small_pool_recomputes_little(plans_in_flight):
    simulation = Simulation.of(pages=32, plans_in_flight=plans_in_flight)
    for seed in range(24):
        simulation.submit(text(seed, 100), 100 + 10 * seed)
    needed = sum(len(request.prompt) + request.max_tokens for request in simulation.requests.values())
    simulation.finish()
    assert simulation.runner.rows < 1.1 * needed


def test_the_newest_is_preempted():
    simulation = Simulation.of(pages=8, context=512)
    oldest, newest = simulation.submit(text(0, 10), 400), simulation.submit(text(1, 10), 400)
    assert simulation.finish().preemptions == 1
    assert simulation.token_times[oldest][-1] == pytest.approx(400 * 0.01)
    assert simulation.token_times[newest][-1] > 500 * 0.01


def test_a_long_prompt_is_not_starved_by_a_flow_of_short_ones():
    simulation = Simulation.of(pages=16, step_tokens=32)
    simulation.submit(text(0, 20), 5)
    long = simulation.submit(text(1, 1000), 1)
    while not simulation.answers[long].finish:
        simulation.submit(text(simulation.steps + 2, 30), 2)
        simulation.step()
        assert simulation.steps < 80


def test_one_callers_flood_does_not_hold_up_another():
    simulation = Simulation.of(slots=2)
    for seed in range(50):
        simulation.submit(text(seed, 5), 4, caller=0)
    for _ in range(10):
        simulation.step()
    other, asked = simulation.submit(text(99, 5), 4, caller=1), simulation.now
    simulation.finish()
    assert simulation.token_times[other][0] - asked < 0.05


@pytest.mark.parametrize("scarce", [{"slots": 4}, {"pages": 8, "context": 512}])
def test_a_caller_that_holds_every_slot_or_page_makes_way(scarce):
    simulation = Simulation.of(**scarce)
    for seed in range(12):
        simulation.submit(text(seed, 70), 200, caller=0)
    for _ in range(10):
        simulation.step()
    other, asked = simulation.submit(text(99, 70), 4, caller=1), simulation.now
    simulation.finish()
    assert simulation.token_times[other][-1] - asked < 0.1


@pytest.mark.parametrize("distinct", [True, False])
def test_a_callers_long_prompts_keep_no_other_caller_out(distinct):
    """Distinct ones fill the readers. Equal ones follow the first, and claim every slot."""
    simulation = Simulation.of(slots=32, pages=4096, context=4096, step_tokens=64)
    for seed in range(40):
        simulation.submit(text(seed * distinct, 4000), 1, caller=0)
    simulation.step()
    others = [simulation.submit(text(seed, 10), 1, caller=1) for seed in (98, 99)]
    for _ in range(6):
        simulation.step()
    assert all(simulation.answers[other].finish for other in others)


def test_few_places_are_empty_at_a_thousand_tokens():
    simulation = Simulation.of(context=2048, step_tokens=8192)
    for seed in range(8):
        simulation.submit(text(seed, 960 + 8 * seed), 1000)
    stats = simulation.step().stats
    assert stats.kv_tokens > 0.95 * stats.pages_used * 64


def streams_then_long_prompt(cost, streams, **changes):
    """Returns a stream's usual gap, and its gaps while the prompt was read."""
    simulation = Simulation(FakeRunner(capacity(context=8192, step_tokens=8192, **changes), cost))
    for seed in range(streams):
        simulation.submit(text(seed, 50), 2000)
    usual = [simulation.step().seconds for _ in range(8)][-1]
    long, gaps = simulation.submit(text(99, 8000), 1), []
    while not simulation.answers[long].finish:
        gaps.append(simulation.step().seconds)
    return usual, gaps


@pytest.mark.parametrize("streams", [1, 24])
def test_streams_keep_flowing_on_a_cpu_while_a_long_prompt_is_read(streams):
    usual, gaps = streams_then_long_prompt(cpu_cost, streams, efficient_rows=8)
    bound = max(5 * usual, 0.25)
    assert max(gaps) < bound
    assert sum(gaps) / len(gaps) > bound / 2


def test_a_gpu_reads_a_long_prompt_in_large_chunks():
    _, gaps = streams_then_long_prompt(gpu_cost, 24, efficient_rows=256, plans_in_flight=2)
    assert max(gaps) < 0.25
    assert len(gaps) <= 4


def test_a_prompt_is_read_whole_when_nobody_streams():
    simulation = Simulation(FakeRunner(capacity(), cpu_cost))
    for seed in range(2):
        simulation.submit(text(seed, 500), 1)
        simulation.finish()
    assert simulation.steps == 2


def test_a_slow_model_reads_a_prompt_in_steps_of_a_few_seconds():
    simulation = Simulation(FakeRunner(capacity(context=8192, step_tokens=512), lambda plan: 20 * cpu_cost(plan)))
    long, steps = simulation.submit(text(0, 4000), 1), []
    while not simulation.answers[long].finish:
        steps.append(simulation.step().seconds)
    assert 4 < max(steps[1:]) < 8  # the first step is what the cost of a row is learned from


def test_a_short_prompt_passes_long_ones():
    simulation = Simulation.of(step_tokens=128)
    for seed in range(3):
        simulation.submit(text(seed, 1000), 1)
    simulation.step()
    short = simulation.submit(text(9, 40), 1)
    simulation.step()
    assert simulation.answers[short].finish
    simulation.finish()
