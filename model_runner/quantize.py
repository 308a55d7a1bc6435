"""How weights, keys and values are rounded to fewer bits."""

KV_COVERAGE = {8: 1.0, 4: 0.92}  # clipping a head's extremes makes 4-bit steps finer for all the rest


def hadamard_size(head_size: int) -> int:
    return head_size & -head_size
