"""What the device remembers of each running sequence."""

import torch
from torch import Tensor

from scheduler.plan import PAGE_TOKENS, Capacity, StepPlan


class SlotTables:
    """Entries that no plan has written hold anything, and must not be used."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        pages = -(-capacity.context // PAGE_TOKENS)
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
    entries: dict[int, int] = {}  # a later write replaces an earlier one
    for start, values in writes:
        entries.update(enumerate(values, start))
    if entries:
        # From pinned memory, the copy queues behind the running step instead of waiting for it.
        pairs = torch.tensor([list(entries), list(entries.values())], pin_memory=table.is_cuda)
        places, new = pairs.to(table.device, non_blocking=True)
        table.view(-1)[places] = new.int()
