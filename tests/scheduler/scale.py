"""The scheduler's own CPU time, at a usual size and at ten times that: python -m tests.scheduler.scale [LOAD ...]"""

import random
import sys
import time
from collections import deque
from itertools import pairwise

from scheduler.engine import Engine
from scheduler.messages import Submit
from scheduler.plan import Capacity, StepResult
from scheduler.speculation import Speculation
from server.collector import calm_collector

WORDS = range(128_000)


class IdleRunner:
    """Computes nothing, and says the tokens of `speech` over and over."""

    def __init__(self, capacity, speech):
        self.capacity, self._speech, self._rows = capacity, deque(speech), deque()

    def forward(self, plan):
        self._rows.append(sum(chunk.outputs for chunk in plan.chunks))

    def sample(self, masks=None):
        pass

    def result(self):
        tokens = [self._speech[0]] * self._rows.popleft()
        self._speech.rotate(-1)
        return StepResult(tokens, {}, 0.01)


def text(length):
    return random.choices(WORDS, k=length)


def run(prompts, written, slots=1024, pages=250_000, callers=1, speech=None, abort_after=None):
    """CPU seconds in all, and in the longest step. Drafts are made if the model has a `speech` to give."""
    sizes = Capacity(pages, slots, 1 << 21, 4 * slots, slots, plans_in_flight=2, efficient_rows=256)
    engine = Engine(IdleRunner(sizes, speech or text(1000)), Speculation(ngram=bool(speech), adaptive=False))
    times = [time.process_time()]
    for id, prompt in enumerate(prompts):
        engine.submit(Submit(id, prompt, written, caller=id % callers))
    times.append(time.process_time())
    while engine.busy:
        engine.step()
        if len(times) - 1 == abort_after:
            for id in range(len(prompts)):
                engine.abort(id)
        times.append(time.process_time())
    return times[-1] - times[0], max(later - earlier for earlier, later in pairwise(times[1:]))


def with_one_start(count, shared, own):
    start = text(shared)
    return [start + text(own) for _ in range(count)]


def nested(count, growth):
    whole = text(count * growth)
    return [whole[: growth * turn] for turn in range(1, count + 1)]


# The usual size, and the load at a size.
LOADS = {
    "streams": (1024, lambda n: run(with_one_start(n, 0, 32), 64, slots=n)),
    "waiting": (2048, lambda n: run(with_one_start(n, 0, 128), 4, slots=256)),
    "keys": (100, lambda n: run(with_one_start(20 * n, 0, 32), 4, slots=256, callers=n)),
    "context": (131_072, lambda n: run([text(n)] * 2, 256)),
    "prefixes": (20_000, lambda n: run(with_one_start(n, 0, 64), 1, pages=n // 2)),
    "one-prefix": (1024, lambda n: run(with_one_start(n, 256, 12), 4, slots=n)),
    "nested": (50, lambda n: run(nested(n, 64), 4)),
    "choices": (128, lambda n: run([text(2048)] * n, 64, slots=n)),
    "preemption": (1024, lambda n: run(with_one_start(n, 0, 32), 320, slots=n, pages=4 * n)),
    "ngram-loop": (131_072, lambda n: run([[1, 2, 3] * (n // 3)], 2000, speech=[1, 2, 3, 1, 3])),
    "ngram-miss": (131_072, lambda n: run([text(n)], 2000, speech=text(2000))),
    "ngram-choices": (13, lambda n: run([text(32_768)] * n, 500, speech=text(500))),
    "aborts": (1024, lambda n: run(with_one_start(3 * n, 0, 2), 64, slots=n, abort_after=3)),
    "early-aborts": (1024, lambda n: run(with_one_start(3 * n, 0, 8), 64, slots=n, abort_after=1)),
}

if __name__ == "__main__":
    random.seed(0)
    calm_collector()
    for name in sys.argv[1:] or LOADS:
        usual, load = LOADS[name]
        figures = ("{:>9,}: {:6.3f} s, longest step {:5.3f} s".format(n, *load(n)) for n in (usual, 10 * usual))
        print(f"{name:<14}", *figures, flush=True)
