"""The two rates of a card from which every limit is worked out."""

import statistics
from collections.abc import Callable

import torch


def _seconds(run: Callable[[], object], repeats: int = 5) -> float:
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
        "bandwidth": 2 * source.nbytes / _seconds(lambda: target.copy_(source)),
        "peak": 2 * 8192**3 / _seconds(lambda: matrix @ matrix.T),
    }
