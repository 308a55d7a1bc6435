"""The queue and the n-gram search, each against the slow and obvious way."""

import random

import pytest

from scheduler.messages import Submit
from scheduler.sequence import Sequence
from scheduler.speculation.ngram import GRAM_SIZES, _History
from scheduler.waiting import WaitingQueue


def test_the_first_in_the_queue_is_the_oldest_of_the_caller_with_fewest_running():
    rng, queue, waiting, running = random.Random(0), WaitingQueue(), [], []
    for id in range(3000):
        if (action := rng.random()) < 0.4:
            caller = rng.randrange(5)
            waiting.append(Sequence(Submit(id, [1], 1, caller=caller), [1], queue.ticket(caller)))
            queue.push(waiting[-1])
        elif action < 0.8 and waiting:
            running.append(waiting.pop(rng.randrange(len(waiting))))
            queue.remove(running[-1])
            queue.count_running(running[-1], 1)
        elif running:
            queue.count_running(stopped := running.pop(rng.randrange(len(running))), -1)
            if rng.random() < 0.2:
                waiting.append(stopped)
                queue.push(stopped)
        callers = [each.request.caller for each in running]
        assert len(queue) == len(waiting)
        if waiting:
            assert queue.first() is min(waiting, key=lambda each: (callers.count(each.request.caller), each.ticket))


@pytest.mark.parametrize("odd_one", [0, 0xFEFF, 0xD800, 1 << 31])
def test_the_latest_occurrence_of_the_longest_run_is_found(odd_one):
    tokens = random.Random(0).choices([1, 256, 70_000, odd_one], k=200)
    for end in range(1, len(tokens)):
        length, distance = _History(tokens[:end]).match()
        assert tokens[end - length : end] == tokens[end - length - distance : end - distance]
        for size in GRAM_SIZES:
            if any(tokens[at : at + size] == tokens[end - size : end] for at in range(end - size)):
                assert length >= size and distance > 0
