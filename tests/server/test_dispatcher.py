"""How a step's writes share the event loop."""

import asyncio

import pytest

from scheduler.messages import Output, Report, Sampling, Stats
from server.dispatcher import WRITES_A_TURN, Dispatcher
from server.events import GenerationRequest, Prompt
from server.generation import Generation
from server.metrics import Metrics
from server.vocabulary import Vocabulary

STREAMS = 2 * WRITES_A_TURN + 5


@pytest.mark.parametrize(
    ("steps", "by_turn"),
    [(1, [WRITES_A_TURN, 2 * WRITES_A_TURN, STREAMS, STREAMS]), (2, [STREAMS] * 4)],
    ids=["keeping up", "behind"],
)
def test_a_large_step_is_written_over_several_turns_unless_the_next_has_come(tokenizer, steps, by_turn):
    vocabulary, submits, written = Vocabulary(tokenizer), [], []
    dispatcher = Dispatcher(submits.extend, Metrics())

    async def run():
        for number in range(STREAMS):
            generation = Generation(GenerationRequest([Prompt([1], 9, Sampling())]), vocabulary)
            generation.on_events = lambda number=number: written.append(number)
            dispatcher.start(generation)
        for _ in range(steps):
            dispatcher.on_report(Report([], [Output(each.id, [100]) for each in submits], Stats(0, 0, 0, 0, 0, 0), 0))
        return [await asyncio.sleep(0) or len(written) for _ in by_turn]

    assert asyncio.run(run()) == by_turn
    assert written == list(range(STREAMS))
