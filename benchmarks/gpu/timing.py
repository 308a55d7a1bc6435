"""Timing on the card, and the two ceilings that every figure is set beside."""

import statistics
from collections.abc import Callable

import torch


def seconds(run: Callable[[], object], repeats: int = 5) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    run()
    events[0].record()
    for event in events[1:]:
        run()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(events[i].elapsed_time(events[i + 1]) for i in range(repeats)) / 1000


def ceilings() -> dict[str, float]:
    """Bytes a second of a large copy, read and written, and FLOPs a second of torch's bfloat16 product."""
    source = torch.randn(1 << 29, device="cuda")
    target, matrix = torch.empty_like(source), torch.randn(8192, 8192, device="cuda").bfloat16()
    return {
        "bandwidth": 2 * source.nbytes / seconds(lambda: target.copy_(source)),
        "peak": 2 * 8192**3 / seconds(lambda: matrix @ matrix.T),
    }
