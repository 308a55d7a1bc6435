"""What the device remembers of each running sequence."""

from itertools import groupby

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from scheduler.plan import Capacity, StepPlan, pages_for

LONG_WRITE = 256  # entries that are worth a copy of their own


class SlotTables:
    """Entries that no plan has written hold anything, and must not be used."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        pages = pages_for(capacity.context)
        # [slot, position]: the forward pass reads its tokens here, and the sampler writes them.
        self.tokens = torch.empty(capacity.slots, capacity.context + 1, dtype=torch.int32, device=device)
        # [group, slot, position // PAGE_TOKENS]
        self.pages = torch.empty(len(capacity.windows), capacity.slots, pages, dtype=torch.int32, device=device)

    def apply(self, plan: StepPlan) -> None:
        row = self.tokens.stride(0)
        _write(self.tokens, [(w.slot * row + w.position, w.tokens) for w in plan.token_writes])
        table, row, _ = self.pages.stride()
        _write(self.pages, [(w.group * table + w.slot * row + w.index, w.pages) for w in plan.page_writes])


def _write(table: Tensor, writes: list[tuple[int, list[int]]]) -> None:
    """A later write replaces an earlier one."""
    for long, group in groupby(writes, key=lambda write: len(write[1]) >= LONG_WRITE):
        if long:
            for start, values in group:
                staged = _staged(values, np.int32, table)
                table.view(-1)[start : start + len(values)].copy_(staged, non_blocking=True)
        elif entries := {place: value for start, values in group for place, value in enumerate(values, start)}:
            pairs = _staged([list(entries), list(entries.values())], np.int64, table)
            places, new = pairs.to(table.device, non_blocking=True)
            table.view(-1)[places] = new.int()


def _staged(values: ArrayLike, dtype: DTypeLike, table: Tensor) -> Tensor:
    """From pinned memory, a copy queues behind the running step instead of waiting for it."""
    staged = torch.from_numpy(np.array(values, dtype))
    return staged.pin_memory() if table.is_cuda else staged
