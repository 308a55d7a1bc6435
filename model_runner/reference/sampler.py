"""The definition of sampling, which the fast samplers follow without sorting."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from model_runner.batch import Ints
from model_runner.draws import Draws, Samples

Floats = NDArray[np.floating[Any]]


def sample(logits: Sequence[Tensor], draws: Draws, slot_tokens: Tensor) -> Samples:
    samples = Samples.empty(len(draws.rows))
    for row, draw in enumerate(draws.rows):
        history, position = slot_tokens[draw["slot"]], draw["position"]
        if position >= draw["prompt_length"]:
            scores = adjust(logits[row].cpu().numpy(), draw, draws, history[:position].cpu().numpy())
            history[position] = choose(scores, draw)
        samples.tokens[row] = token = int(history[position])
        if (count := draw["alternatives"]) >= 0:
            logprobs = logits[row].log_softmax(-1).cpu().numpy()
            top = np.argsort(-logits[row].cpu().numpy(), kind="stable")[:count]
            samples.logprobs[row] = logprobs[token]
            samples.top_tokens[row, :count], samples.top_logprobs[row, :count] = top, logprobs[top]
    return samples


def adjust(logits: Floats, draw: np.void, draws: Draws, history: Ints) -> Floats:
    """Biases, then penalties, then the mask."""
    scores = logits.copy()
    biases = slice(draw["first_bias"], draw["last_bias"])
    scores[draws.bias_tokens[biases]] += draws.bias_values[biases]
    seen, penalty = scores[history], draw["repetition_penalty"]
    scores[history] = np.where(seen > 0, seen / penalty, seen * penalty)
    generated, counts = np.unique(history[draw["prompt_length"] :], return_counts=True)
    scores[generated] -= draw["presence_penalty"] + draw["frequency_penalty"] * counts
    if draw["mask"] >= 0:
        allowed = np.unpackbits(draws.masks[draw["mask"]].view(np.uint8), count=len(scores), bitorder="little")
        scores[allowed == 0] = -np.inf
    return scores


def choose(scores: Floats, draw: np.void) -> int:
    """The winner of a race in which a token's time is its noise over its weight."""
    scores = np.where(np.isnan(scores), -np.inf, scores)
    if draw["temperature"] == 0 or not np.isfinite(scores.max()):
        return int(scores.argmax())
    return int((filtered_weights(scores, draw) / noise(int(draw["key"]), len(scores))).argmax())


def filtered_weights(scores: Floats, draw: np.void) -> Floats:
    """Temperature, then top-k, top-p and min-p. Tokens that tie are kept or dropped together."""
    weights: Floats = np.exp((scores.astype(np.float64) - scores.max()) / draw["temperature"])
    ranked = np.sort(weights)[::-1]
    ranked = ranked[ranked >= ranked[draw["top_k"] - 1]]  # a top-k of 0 names the last
    mass = ranked.cumsum()
    last = ranked[np.searchsorted(mass, draw["top_p"] * mass[-1]) if draw["top_p"] < 1 else -1]
    return np.where(weights >= max(last, draw["min_p"]), weights, 0)


def noise(key: int, vocabulary: int) -> Floats:
    """An exponential variate for each token."""
    bits = _scramble(_scramble(np.arange(vocabulary, dtype=np.uint32) ^ key & 0xFFFFFFFF) + (key >> 32))
    return -np.log1p(-((bits >> 1) + 0.5) / 2**31)


def _scramble(x: NDArray[np.integer[Any]]) -> NDArray[np.integer[Any]]:
    """MurmurHash3's last step."""
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16
