"""The sampling kernel. Top-k and top-p find their cut-offs by bisection, over ever fewer tokens, with no sort."""

import math
from typing import Any, NamedTuple

import numpy as np

from model_runner.cpu.jit import Array, native
from model_runner.cpu.memory import zeros
from model_runner.cpu.simd import LANES, LOG2_E, any_at_least, exp2, largest, load, maximum, splat, store, total
from model_runner.cpu.simd import where_at_least as where
from model_runner.cpu.workers import Items, Program, shared_workers
from model_runner.draws import DRAW, Draws, Samples

HOPELESS = 2.0**-40  # the noise spans less than this, so a lighter token never wins


class Inputs(NamedTuple):
    draws: Array
    bias_tokens: Array
    bias_values: Array
    masks: Array


class Outputs(NamedTuple):
    tokens: Array
    logprobs: Array
    top_tokens: Array
    top_logprobs: Array


class SamplerScratch(NamedTuple):
    """Each is [thread, padded vocabulary]."""

    scores: Array
    ids: Array
    uniforms: Array
    counts: Array  # all zero between uses


class CpuSampler:
    def __init__(self, logits: Array, vocabulary: int, slot_tokens: Array, threads: int) -> None:
        (rows, width), self._slot_tokens = logits.shape, slot_tokens
        self._workers, self._program, self._count = shared_workers(threads), Program(), np.zeros(1, np.int64)
        tokens, values = (zeros(rows * vocabulary, dtype=dtype) for dtype in (np.int32, np.float32))
        self._inputs = Inputs(
            zeros(rows, dtype=DRAW), tokens, values, zeros(rows, -(-vocabulary // 32), dtype=np.int32)
        )
        self._outputs = Outputs(**vars(Samples.empty(rows)))
        scratch = SamplerScratch(*(zeros(threads, width, dtype=dtype) for dtype in (np.float32, np.int32) * 2))
        self._program.add(
            _sample, Items(self._count), logits, vocabulary, self._inputs, slot_tokens, scratch, self._outputs
        )

    def sample(self, draws: Draws) -> Samples:
        self._count[0] = rows = len(draws.rows)
        for buffer, values in zip(self._inputs, vars(draws).values(), strict=True):
            buffer[: len(values)] = values
        self._workers.run(self._program)
        samples = Samples(*(buffer[:rows].copy() for buffer in self._outputs))
        # Only now: while the kernel runs, other threads read these places as the history of a draft's later rows.
        self._slot_tokens[draws.rows["slot"], draws.rows["position"]] = samples.tokens
        return samples


@native
def _sample(
    row: int,
    thread: int,
    logits: Array,
    vocabulary: int,
    inputs: Inputs,
    tokens: Array,
    scratch: SamplerScratch,
    out: Outputs,
) -> None:
    draw, raw, scores = inputs.draws[row], logits[row], scratch.scores[thread]
    history = tokens[draw.slot]
    for i in range(vocabulary, len(raw)):
        raw[i] = -np.inf
    if draw.position >= draw.prompt_length:
        for i in range(0, len(raw), LANES):
            store(scores, i, load(raw, i))
        _adjust(scores[:vocabulary], draw, inputs, history[: draw.position], scratch.counts[thread])
        out.tokens[row] = _choose(scores, draw, scratch.ids[thread], scratch.uniforms[thread])
    else:
        out.tokens[row] = history[draw.position]
    if draw.alternatives >= 0:
        peak = _peak(raw)
        log_sum = math.log(_weigh(raw, peak, 1.0, scores))
        out.logprobs[row] = raw[out.tokens[row]] - peak - log_sum
        _rank(raw, out.top_tokens[row, : draw.alternatives])
        for i in range(draw.alternatives):
            out.top_logprobs[row, i] = raw[out.top_tokens[row, i]] - peak - log_sum


@native
def _adjust(scores: Array, draw: Any, inputs: Inputs, history: Array, counts: Array) -> None:
    for i in range(draw.first_bias, draw.last_bias):
        scores[inputs.bias_tokens[i]] += inputs.bias_values[i]
    if draw.repetition_penalty != 1 or draw.presence_penalty != 0 or draw.frequency_penalty != 0:
        for i in range(len(history)):  # one for being seen at all, and one more each time it was generated
            counts[history[i]] = max(counts[history[i]], 1) + (i >= draw.prompt_length)
        for token in history:
            if counts[token]:
                score, generated = scores[token], counts[token] - 1
                score = score / draw.repetition_penalty if score > 0 else score * draw.repetition_penalty
                scores[token] = score - (draw.presence_penalty * (generated > 0) + draw.frequency_penalty * generated)
                counts[token] = 0
    if draw.mask >= 0:
        for word, allowed in enumerate(inputs.masks[draw.mask]):
            part = scores[32 * word : 32 * word + 32]
            for bit in range(len(part)):
                part[bit] = part[bit] if allowed >> bit & 1 else -np.inf


@native
def _choose(scores: Array, draw: Any, ids: Array, uniforms: Array) -> int:
    peak = _peak(scores)
    if draw.temperature == 0 or not math.isfinite(peak):
        _rank(scores, ids[:1])
        return int(ids[0])
    weights, count = scores, len(scores)
    _weigh(scores, peak, draw.temperature, weights)
    for i in range(count):
        ids[i] = i
    if draw.top_k:
        count = _keep_heaviest(weights, ids, count, draw.top_k, False)
    if draw.top_p < 1:
        count = _keep_heaviest(weights, ids, count, draw.top_p * _tally(weights, count, 0.0)[1], True)
    if draw.min_p:
        count = _keep_from(weights, ids, count, draw.min_p)
    return _race(weights, ids, count, draw.key, uniforms)


@native
def _peak(scores: Array) -> Any:
    peaks = splat(-np.inf)
    for i in range(0, len(scores), LANES):
        peaks = maximum(load(scores, i), peaks)
    return largest(peaks)


@native
def _weigh(scores: Array, peak: float, temperature: float, weights: Array) -> Any:
    sums, factor = splat(0), splat(LOG2_E / temperature)
    for i in range(0, len(scores), LANES):
        weight = exp2((load(scores, i) - peak) * factor)
        store(weights, i, weight)
        sums = sums + weight
    return total(sums)


@native
def _rank(scores: Array, best: Array) -> None:
    """Fill `best` with the highest scores' tokens, in order."""
    filled, floor = 0, np.float32(-np.inf)
    for start in range(0, len(scores) if len(best) else 0, LANES):
        if filled < len(best) or any_at_least(load(scores, start), floor):
            for token in range(start, start + LANES):
                if filled < len(best) or scores[token] > floor:
                    filled = min(filled + 1, len(best))
                    place = filled - 1
                    while place and scores[best[place - 1]] < scores[token]:
                        best[place] = best[place - 1]
                        place -= 1
                    best[place] = token
                    floor = scores[best[filled - 1]]


@native
def _tally(weights: Array, count: int, floor: float | np.float32) -> tuple[Any, Any]:
    """How many weights reach the floor, and their sum."""
    number = mass = splat(0)
    for i in range(0, count, LANES):
        weight = load(weights, i)
        number, mass = number + where(weight, floor, 1.0), mass + where(weight, floor, weight)
    return total(number), total(mass)


@native
def _keep_from(weights: Array, ids: Array, count: int, floor: float | np.float32) -> int:
    """Move the tokens whose weights reach the floor to the front, and pad them with zeros to whole vectors."""
    kept = 0
    for start in range(0, count, LANES):
        if any_at_least(load(weights, start), floor):
            for i in range(start, start + LANES):
                weights[kept], ids[kept] = weights[i], ids[i]
                kept += weights[i] >= floor
    for i in range(kept, (kept + LANES - 1) // LANES * LANES):
        weights[i] = 0
    return kept


@native
def _keep_heaviest(weights: Array, ids: Array, count: int, wanted: float, by_mass: bool) -> int:
    """Keep the fewest, heaviest tokens whose number or mass reaches `wanted`, and any that tie with the last."""
    enough, too_high = np.float32(HOPELESS), np.float32(2)
    while True:
        floor = np.float32(math.sqrt(np.float64(enough) * too_high))
        if not enough < floor < too_high:
            return _keep_from(weights, ids, count, enough)
        number, mass = _tally(weights, count, floor)
        if number == 0 or (mass if by_mass else number) < wanted:
            too_high = floor
        else:
            enough = floor
            if 8 * number < count:
                count = _keep_from(weights, ids, count, floor)


@native
def _race(weights: Array, ids: Array, count: int, key: np.uint64, uniforms: Array) -> int:
    low, high = np.uint32(key), np.uint32(key >> np.uint64(32))
    for i in range(count):
        bits = _scramble(np.uint32(_scramble(np.uint32(np.uint32(ids[i]) ^ low)) + high))
        uniforms[i] = (np.float32(np.int32(bits >> 1)) + np.float32(0.5)) * np.float32(2.0**-31)
    winner, best = 0, 1e30
    for start in range(0, count, LANES):
        # A token's noise is never below its uniform, so most tokens lose before any logarithm is taken.
        if any_at_least(load(weights, start) * best, load(uniforms, start)):
            for i in range(start, min(start + LANES, count)):
                if weights[i] * best >= uniforms[i]:
                    time = -math.log1p(-min(np.float64(uniforms[i]), 1 - 2.0**-32)) / weights[i]
                    if time < best:
                        winner, best = i, time
    return int(ids[winner])


@native
def _scramble(x: Any) -> Any:
    x = np.uint32(np.uint32(x ^ x >> 16) * np.uint32(0x85EBCA6B))
    x = np.uint32(np.uint32(x ^ x >> 13) * np.uint32(0xC2B2AE35))
    return np.uint32(x ^ x >> 16)
