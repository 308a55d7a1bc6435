import random

import torch

from model_runner.slots import LONG_WRITE, SlotTables
from scheduler.plan import Capacity, StepPlan, TokenWrite


def test_long_and_short_writes_take_effect_in_order():
    rng, expected = random.Random(0), [[0] * 1001 for _ in range(2)]
    tables = SlotTables(Capacity(16, 2, 1000, 8, 8), torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    tables.tokens.zero_()
    for _ in range(20):
        lengths = rng.choices([1, 40, LONG_WRITE - 1, LONG_WRITE, 700], k=6)
        writes = [TokenWrite(rng.randrange(2), rng.randrange(300), rng.choices(range(99), k=k)) for k in lengths]
        tables.apply(StepPlan([], writes, [], [], []))
        for write in writes:
            expected[write.slot][write.position : write.position + len(write.tokens)] = write.tokens
        assert tables.tokens.tolist() == expected
