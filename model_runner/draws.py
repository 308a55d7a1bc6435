"""What a sampler is asked to do with each row of logits. `reference/sampler.py` defines what the fields mean."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from model_runner.batch import Batch, Ints
from scheduler.messages import MAX_TOP_LOGPROBS
from scheduler.plan import Admission

GREEDY_BELOW = 1e-5  # a smaller temperature would overflow float32, and chooses the likeliest token anyway
NO_BIASES = np.empty((2, 0))  # tokens, then values
DRAW = np.dtype(
    [
        ("key", np.uint64),  # of the noise: a hash of seed, choice and position
        ("slot", np.int32),
        ("position", np.int32),  # of the token to choose, which is only scored if it is inside the prompt
        ("prompt_length", np.int32),
        ("alternatives", np.int32),  # how many top logprobs to report; -1 for no logprobs at all
        ("first_bias", np.int32),  # this row's part of the biases
        ("last_bias", np.int32),
        ("mask", np.int32),  # which of the masks applies, or -1
        ("top_k", np.int32),
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("repetition_penalty", np.float32),
    ]
)


@dataclass(frozen=True)
class Draws:
    rows: NDArray[np.void]  # a DRAW for each output row
    bias_tokens: Ints  # distinct within a row's part
    bias_values: NDArray[np.float32]  # minus infinity bans a token
    masks: Ints  # [mask, word]: bit (token % 32) of word (token // 32) allows a token


@dataclass(frozen=True)
class Samples:
    """By output row. Logprobs that a row did not ask for hold anything."""

    tokens: Ints
    logprobs: NDArray[np.float32]
    top_tokens: Ints  # [row, MAX_TOP_LOGPROBS]
    top_logprobs: NDArray[np.float32]

    @staticmethod
    def empty(rows: int) -> Samples:
        top = (rows, MAX_TOP_LOGPROBS)
        return Samples(np.empty(rows, "i4"), np.empty(rows, "f4"), np.empty(top, "i4"), np.empty(top, "f4"))


class SlotSampling:
    """Each slot's sampling settings."""

    def __init__(self, slots: int, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._draws = np.zeros(slots, DRAW)
        self._first_stop = np.zeros(slots, np.int64)  # the first position at which a stop token may be chosen
        # Both are [slot, whether stop tokens may be chosen].
        self._biases = [(NO_BIASES, NO_BIASES)] * slots
        self._bias_counts = np.zeros((slots, 2), np.int32)

    def admit(self, admission: Admission) -> None:
        s, slot = admission.sampling, admission.slot
        draw = self._draws[slot]  # a view. Each step fills in its own copy's position, biases and mask.
        draw["key"] = _scrambled(_scrambled(np.array([s.seed], np.uint64)) + np.uint64(admission.choice))[0]
        draw["slot"], draw["prompt_length"], draw["mask"] = slot, admission.prompt_length, -1
        draw["alternatives"] = -1 if s.logprobs is None else min(s.logprobs, self._vocabulary)
        draw["top_k"] = s.top_k if s.top_k < self._vocabulary else 0
        draw["temperature"] = s.temperature if s.temperature >= GREEDY_BELOW else 0
        for name in ("top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"):
            draw[name] = getattr(s, name)
        given = dict(s.logit_bias)
        early = given | dict.fromkeys(s.stop_tokens if s.min_tokens else (), -np.inf)
        self._first_stop[slot] = admission.prompt_length + s.min_tokens
        self._biases[slot], self._bias_counts[slot] = (_as_array(early), _as_array(given)), (len(early), len(given))

    def draws(self, batch: Batch, masks: Mapping[int, bytes]) -> Draws:
        rows = self._draws[batch.slots[batch.output_rows]]
        rows["position"] = batch.positions[batch.output_rows] + 1
        rows["key"] = _scrambled(rows["key"] + rows["position"].astype(np.uint64))
        tokens, values = self._lay_out_biases(rows)
        if masks:
            rows["mask"][list(masks)] = range(len(masks))
        words = np.frombuffer(bytearray().join(masks.values()), np.int32).reshape(-1, -(-self._vocabulary // 32))
        return Draws(rows, tokens.astype(np.int32), values.astype(np.float32), words)

    def _lay_out_biases(self, rows: NDArray[np.void]) -> NDArray[np.float64]:
        slots = rows["slot"]
        may_stop = (rows["position"] >= self._first_stop[slots]).astype(int)
        counts = self._bias_counts[slots, may_stop]
        if not len(biased := counts.nonzero()[0]):
            return NO_BIASES
        rows["last_bias"] = counts.cumsum()
        rows["first_bias"] = rows["last_bias"] - counts
        chosen = zip(slots[biased].tolist(), may_stop[biased].tolist(), strict=True)
        return np.concatenate([self._biases[slot][which] for slot, which in chosen], axis=1)


def _as_array(biases: dict[int, float]) -> NDArray[np.float64]:
    return np.array([list(biases), list(biases.values())], np.float64)


def _scrambled(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64: nearby inputs give unrelated outputs."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
