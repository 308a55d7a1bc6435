"""Choosing from one row of scores, in a few passes over it. Lane i of a pass sees the tokens i, i + LANES and so on."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

INFINITY = constexpr(float("inf"))
LARGEST = constexpr(3e38)
LOG2_E = constexpr(1.4426950408889634)


@triton.jit
def choose(
    scores: tensor,
    temperature: tensor,
    top_k: tensor,
    top_p: tensor,
    min_p: tensor,
    key: tensor,
    VOCABULARY: constexpr,
    LANES: constexpr,
) -> tensor:
    lane_peaks, lane_tokens = _lane_peaks(scores, VOCABULARY, LANES)
    peak, token = _best(lane_peaks, lane_tokens, VOCABULARY)
    if (temperature > 0) & (peak > -INFINITY):
        floor = tl.full((), -INFINITY, tl.float32)  # the lowest score that runs in the race
        if top_k > 0:
            floor = _kth_score(scores, top_k, lane_peaks, peak, VOCABULARY, LANES)
        sharpness = LOG2_E / temperature
        token, mass = _race(scores, floor, peak, sharpness, min_p, key, VOCABULARY, LANES)
        # A winner that top-p keeps has also won among the kept. One that it drops takes all below it along.
        unsure = top_p < 1
        while unsure:
            above, floor = _above(scores, _read(scores, token, VOCABULARY), peak, sharpness, VOCABULARY, LANES)
            unsure = (above > 0) & (above >= top_p * mass)
            if unsure:
                token = _race(scores, floor, peak, sharpness, min_p, key, VOCABULARY, LANES)[0]
    return token


@triton.jit
def write_logprobs(
    logits: tensor,
    token: tensor,
    alternatives: tensor,
    result: tensor,
    TOP: constexpr,
    VOCABULARY: constexpr,
    LANES: constexpr,
) -> None:
    lane_peaks, lane_tokens = _lane_peaks(logits, VOCABULARY, LANES)
    peak = tl.max(lane_peaks)
    log_mass = tl.log(_above(logits, -INFINITY, peak, LOG2_E, VOCABULARY, LANES)[0])
    tl.store(result + 1, (tl.load(logits + token) - peak - log_mass).to(tl.int32, bitcast=True))
    for rank in range(alternatives):
        value, best = _best(lane_peaks, lane_tokens, VOCABULARY)
        tl.store(result + 2 + rank, best)
        tl.store(result + 2 + TOP + rank, (value - peak - log_mass).to(tl.int32, bitcast=True))
        # Only the lane that held it needs a new peak.
        ids = best % LANES + tl.arange(0, _turns(VOCABULARY, LANES)) * LANES
        values = _read(logits, ids, VOCABULARY)
        later = (values < value) | ((values == value) & (ids > best))
        value, successor = _best(tl.where(later, values, -INFINITY), tl.where(later, ids, VOCABULARY), VOCABULARY)
        lane = tl.arange(0, LANES) == best % LANES
        lane_peaks, lane_tokens = tl.where(lane, value, lane_peaks), tl.where(lane, successor, lane_tokens)


@triton.jit
def read_scores(scores: tensor, start: tensor, VOCABULARY: constexpr, LANES: constexpr) -> tensor:
    ids = start + tl.arange(0, LANES)
    return ids, _read(scores, ids, VOCABULARY)


@triton.jit
def _read(scores: tensor, ids: tensor, VOCABULARY: constexpr) -> tensor:
    """With no NaN or plus infinity among the scores, every search here ends, and ends on a real token."""
    values = tl.load(scores + ids, ids < VOCABULARY, -INFINITY)
    return tl.where(values == values, tl.minimum(values, LARGEST), -INFINITY)


@triton.constexpr_function
def _turns(vocabulary: int, lanes: int) -> int:
    return 1 << ((vocabulary - 1) // lanes).bit_length()


@triton.jit
def _lane_peaks(scores: tensor, VOCABULARY: constexpr, LANES: constexpr) -> tensor:
    peaks, tokens = tl.full((LANES,), -INFINITY, tl.float32), tl.arange(0, LANES)
    for start in tl.range(0, VOCABULARY, LANES, loop_unroll_factor=4):
        ids, values = read_scores(scores, start, VOCABULARY, LANES)
        peaks, tokens = tl.maximum(peaks, values), tl.where(values > peaks, ids, tokens)
    return peaks, tokens


@triton.jit
def _best(values: tensor, tokens: tensor, VOCABULARY: constexpr) -> tensor:
    """The highest value, and the lowest token that has it."""
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, tokens, VOCABULARY - 1))


@triton.jit
def _kth_score(
    scores: tensor, k: tensor, lane_peaks: tensor, peak: tensor, VOCABULARY: constexpr, LANES: constexpr
) -> tensor:
    """The k-th highest score."""
    # The best tokens seldom share a lane, so a cut through the lanes' peaks is usually the answer.
    cut, reach = peak - 64, 32.0
    for _ in range(18):
        cut = tl.where(tl.sum((lane_peaks > cut + reach).to(tl.int32)) >= k, cut + reach, cut)
        reach *= 0.5
    # The k-th score is never below `low` nor above `high`, and every pass moves one of them to another score.
    low, high, passes = tl.full((), -INFINITY, tl.float32), peak, 0
    settled = peak == -INFINITY
    while not settled:
        counts = tl.zeros((LANES,), tl.int32)
        over, under = tl.full((LANES,), INFINITY, tl.float32), tl.full((LANES,), -INFINITY, tl.float32)
        for start in tl.range(0, VOCABULARY, LANES, loop_unroll_factor=4):
            values = read_scores(scores, start, VOCABULARY, LANES)[1]
            counts += (values > cut).to(tl.int32)
            over = tl.where(values > cut, tl.minimum(over, values), over)
            under = tl.where(values > cut, under, tl.maximum(under, values))
        count = tl.sum(counts)
        if count >= k:
            low = tl.min(over)
        else:
            high = tl.max(under)
        passes += 1
        middle = low / 2 + high / 2
        settled = (count == k) | (low >= high)
        cut = tl.where((passes > 2) & (middle < high), middle, low)
    return low


@triton.jit
def _above(
    scores: tensor, cut: tensor, peak: tensor, sharpness: tensor, VOCABULARY: constexpr, LANES: constexpr
) -> tensor:
    """The weight of the scores above the cut, and the lowest of them."""
    mass, lowest = tl.zeros((LANES,), tl.float32), tl.full((LANES,), INFINITY, tl.float32)
    for start in tl.range(0, VOCABULARY, LANES, loop_unroll_factor=4):
        values = read_scores(scores, start, VOCABULARY, LANES)[1]
        mass += tl.where(values > cut, tl.exp2((values - peak) * sharpness), 0.0)
        lowest = tl.where(values > cut, tl.minimum(lowest, values), lowest)
    return tl.sum(mass), tl.min(lowest)


@triton.jit
def _race(
    scores: tensor,
    floor: tensor,
    peak: tensor,
    sharpness: tensor,
    min_p: tensor,
    key: tensor,
    VOCABULARY: constexpr,
    LANES: constexpr,
) -> tensor:
    """The winner among the scores from the floor up that min-p keeps, and the weight of all from the floor up."""
    low_key, high_key = tl.load(key).to(tl.uint32, bitcast=True), tl.load(key + 1).to(tl.uint32, bitcast=True)
    mass, speeds, tokens = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32), tl.arange(0, LANES)
    for start in tl.range(0, VOCABULARY, LANES, loop_unroll_factor=2):
        ids, values = read_scores(scores, start, VOCABULARY, LANES)
        weights = tl.where(values >= floor, tl.exp2((values - peak) * sharpness), 0.0)
        mass += weights
        speed = tl.where(weights >= min_p, weights, 0.0) / _noise(ids, low_key, high_key)
        speeds, tokens = tl.maximum(speeds, speed), tl.where(speed > speeds, ids, tokens)
    return _best(speeds, tokens, VOCABULARY)[1], tl.sum(mass)


@triton.jit
def _noise(ids: tensor, low_key: tensor, high_key: tensor) -> tensor:
    bits = _scramble(_scramble(ids.to(tl.uint32) ^ low_key) + high_key) >> 1
    u, rest = (bits.to(tl.float32) + 0.5) * 2.0**-31, ((bits ^ 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31
    # Races are won by small values, where 1 - u would round away most of u.
    return tl.where(u < 0.03, u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25))), -tl.log(rest))


@triton.jit
def _scramble(x: tensor) -> tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16
