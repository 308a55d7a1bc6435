"""The real server and scheduler over a runner that only waits, as the host does for a GPU, and says random words.

STEP_SECONDS=0.02 python -m benchmarks.fake_model serve MODEL
"""

import os
import random
import sys
import time
from collections import deque

from model_runner.settings import RunnerInfo
from scheduler.plan import PAGE_TOKENS, Capacity, StepResult
from scheduler.speculation import Speculation

CONTEXT, SLOTS, VOCABULARY = 8192, 1024, 49152
WORDS = list(range(1000, 9000))  # in SmolLM2's vocabulary


class FakeRunner:
    speculation = Speculation(ngram=True)  # as by default
    capacity = Capacity(
        SLOTS * CONTEXT // PAGE_TOKENS, SLOTS, CONTEXT, 8192, 8192, plans_in_flight=2, efficient_rows=256
    )
    info = RunnerInfo("none", "fake", VOCABULARY, CONTEXT, CONTEXT, SLOTS * CONTEXT, "fake")

    def __init__(self, settings, progress):
        self._step_seconds = float(os.environ["STEP_SECONDS"])
        self._in_flight = deque()
        self._busy_until = 0.0

    def forward(self, plan):
        self._busy_until = max(self._busy_until, time.monotonic()) + self._step_seconds
        self._in_flight.append((sum([chunk.outputs for chunk in plan.chunks]), self._busy_until))

    def sample(self, masks=None):
        pass

    def result(self):
        rows, due = self._in_flight.popleft()
        time.sleep(max(due - time.monotonic(), 0))
        return StepResult(random.choices(WORDS, k=rows), {}, self._step_seconds)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        from server.cli import main

        main(engine_module=__spec__.name)
    else:
        from server.engine_process import Channel, run

        run(Channel(), FakeRunner)
