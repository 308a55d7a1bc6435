"""Sampling as `reference/sampler.py` defines it, in one launch and with no sort. One program takes a whole row."""

from collections.abc import Callable

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from model_runner.draws import DRAW, Draws, Samples
from model_runner.gpu.card import Card
from model_runner.gpu.launch import Launch
from model_runner.gpu.selection import choose, read_scores, write_logprobs
from model_runner.gpu.step import stage
from scheduler.messages import MAX_TOP_LOGPROBS

DRAW_WORDS, TOP = constexpr(DRAW.itemsize // 4), constexpr(MAX_TOP_LOGPROBS)
RESULT_WORDS = constexpr(2 + 2 * MAX_TOP_LOGPROBS)  # the token, its logprob, the top tokens, their logprobs
IN_PROMPT = constexpr(1 << 30)  # set in a token's tally, above the count of its uses since


class Sampler:
    def __init__(self, card: Card, vocabulary: int, outputs: int, tokens: Tensor) -> None:
        self._tokens, self._device = tokens, tokens.device
        self._programs = triton.cdiv(min(outputs, card.multiprocessors), 4) * 4  # so the logits start on 16 bytes
        # Logprobs are of the logits as they were, so each program adjusts a copy, in a row of its own at the front.
        self._scores = torch.empty(self._programs + outputs, vocabulary, device=self._device)
        self.logits = self._scores[self._programs :]
        self._tallies = torch.empty(self._programs, vocabulary, dtype=torch.int32, device=self._device)
        self._results = torch.empty(outputs, RESULT_WORDS.value, dtype=torch.int32, device=self._device)

    def idle_launch(self) -> Launch:
        """Samples nothing, but has the kernel compiled and loaded."""
        return self._launch(0, self._results, [0, 0, 0])

    def _launch(self, rows: int, inputs: Tensor, starts: list[int]) -> Launch:
        vocabulary = self._scores.shape[1]
        lanes = min(4096, triton.next_power_of_2(vocabulary))
        return Launch(
            _sample,
            min(max(rows, 1), self._programs),
            *(self._scores, self._tallies, self._results, self._tokens, self._tokens.stride(0)),
            *(inputs, *starts, rows, self._programs),
            VOCABULARY=vocabulary,
            LANES=lanes,
            num_warps=max(1, lanes // 256),
        )

    def sample(self, draws: Draws) -> Callable[[], Samples]:
        if len(draws.rows):
            arrays = draws.rows, draws.bias_tokens, draws.bias_values, draws.masks
            parts = [array.ravel().view(np.int32) for array in arrays]
            starts = np.cumsum([0, *map(len, parts)]).tolist()
            inputs = stage(parts, starts, self._device).to(self._device, non_blocking=True)
            self._launch(len(draws.rows), inputs, starts[1:4])()
        on_gpu = self._device.type == "cuda"
        results = torch.empty(len(draws.rows), RESULT_WORDS.value, dtype=torch.int32, pin_memory=on_gpu)
        results.copy_(self._results[: len(results)], non_blocking=True)
        done = torch.cuda.current_stream().record_event() if on_gpu else None

        def wait() -> Samples:
            if done:
                done.synchronize()  # raises any CUDA error of the step
            words, floats, top = results.numpy(), results.numpy().view(np.float32), 2 + MAX_TOP_LOGPROBS
            return Samples(words[:, 0], floats[:, 1], words[:, 2:top], floats[:, top:])

        return wait


@triton.constexpr_function
def _word(name: str) -> int:
    return int(DRAW.fields[name][1]) // 4  # type: ignore[index]


@triton.jit
def _integer(draw: tensor, NAME: constexpr) -> tensor:
    return tl.load(draw + _word(NAME))


@triton.jit
def _real(draw: tensor, NAME: constexpr) -> tensor:
    return tl.load(draw + _word(NAME)).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["token_stride", "bias_tokens", "bias_values", "masks", "rows", "first_logits"])
def _sample(
    scores: tensor,
    tallies: tensor,
    results: tensor,
    tokens: tensor,
    token_stride: tensor,
    inputs: tensor,
    bias_tokens: tensor,
    bias_values: tensor,
    masks: tensor,
    rows: tensor,
    first_logits: tensor,
    VOCABULARY: constexpr,
    LANES: constexpr,
) -> None:
    own = tl.program_id(0).to(tl.int64) * VOCABULARY
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        draw, result = inputs + row * DRAW_WORDS, results + row * RESULT_WORDS
        logits = (first_logits + row).to(tl.int64) * VOCABULARY
        history = tokens + _integer(draw, "slot").to(tl.int64) * token_stride
        position, source = _integer(draw, "position"), logits
        if position < _integer(draw, "prompt_length"):
            token = tl.load(history + position)
        else:
            penalised = (_real(draw, "presence_penalty") != 0) | (_real(draw, "frequency_penalty") != 0)
            penalised |= _real(draw, "repetition_penalty") != 1
            if penalised | (_integer(draw, "mask") >= 0) | (_integer(draw, "last_bias") > _integer(draw, "first_bias")):
                source = own
                _copy_allowed(scores + own, scores + logits, inputs + masks, _integer(draw, "mask"), VOCABULARY, LANES)
                _add_biases(scores + own, draw, inputs + bias_tokens, inputs + bias_values, LANES)
                if penalised:
                    _penalise(scores + own, tallies + own, draw, history, VOCABULARY, LANES)
            token = choose(
                scores + source,
                _real(draw, "temperature"),
                _integer(draw, "top_k"),
                _real(draw, "top_p"),
                _real(draw, "min_p"),
                draw + _word("key"),
                VOCABULARY,
                LANES,
            )
            tl.store(history + position, token)
        tl.store(result, token)
        if _integer(draw, "alternatives") >= 0:
            write_logprobs(scores + logits, token, _integer(draw, "alternatives"), result, TOP, VOCABULARY, LANES)


@triton.jit
def _copy_allowed(
    out: tensor, logits: tensor, masks: tensor, mask: tensor, VOCABULARY: constexpr, LANES: constexpr
) -> None:
    masked = tl.where(mask >= 0, VOCABULARY, 0)
    for start in range(0, VOCABULARY, LANES):
        ids, values = read_scores(logits, start, VOCABULARY, LANES)
        words = tl.load(masks + mask * tl.cdiv(VOCABULARY, 32) + ids // 32, ids < masked, -1)
        tl.store(out + ids, tl.where((words >> ids % 32) & 1 == 1, values, float("-inf")), ids < VOCABULARY)
    tl.debug_barrier()


@triton.jit
def _add_biases(scores: tensor, draw: tensor, tokens: tensor, values: tensor, LANES: constexpr) -> None:
    end = _integer(draw, "last_bias")
    for start in range(_integer(draw, "first_bias"), end, LANES):
        index = start + tl.arange(0, LANES)
        places = scores + tl.load(tokens + index, index < end, 0)
        biases = tl.load(values + index, index < end, 0).to(tl.float32, bitcast=True)
        tl.store(places, tl.load(places, index < end, 0.0) + biases, index < end)
    tl.debug_barrier()


@triton.jit
def _penalise(
    scores: tensor, tallies: tensor, draw: tensor, history: tensor, VOCABULARY: constexpr, LANES: constexpr
) -> None:
    for start in range(0, VOCABULARY, LANES):
        ids = start + tl.arange(0, LANES)
        tl.store(tallies + ids, 0, ids < VOCABULARY)
    tl.debug_barrier()
    end, prompt = _integer(draw, "position"), _integer(draw, "prompt_length")
    for start in range(0, end, LANES):
        index = start + tl.arange(0, LANES)
        places = tallies + tl.load(history + index, index < end, 0)
        tl.atomic_or(places, IN_PROMPT, index < prompt, sem="relaxed")
        tl.atomic_add(places, 1, (index >= prompt) & (index < end), sem="relaxed")
    tl.debug_barrier()
    presence, frequency = _real(draw, "presence_penalty"), _real(draw, "frequency_penalty")
    repetition = _real(draw, "repetition_penalty")
    for start in range(0, VOCABULARY, LANES):
        ids, values = read_scores(scores, start, VOCABULARY, LANES)
        tally = tl.load(tallies + ids, ids < VOCABULARY, 0, volatile=True)
        values = tl.where(values > 0, values / repetition, values * repetition)
        uses = tally % IN_PROMPT
        tl.store(scores + ids, values - tl.where(uses > 0, presence + frequency * uses, 0.0), tally != 0)
    tl.debug_barrier()
