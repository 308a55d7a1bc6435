"""The same loads through transformers: `generate`, and the continuous batching behind `generate_batch`."""

import time
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks.gpu.loads import Load

LOAD_SECONDS = 12  # then a load is cut short
# A load with more prompt tokens than these is given fewer streams.
GENERATE_TOKENS = 1 << 16  # it reads all prompts in one pass, and more would overflow the card
MASKED_TOKENS = 1 << 14  # without flash attention, continuous batching scores each row against every stream's keys


def compare(folder: str, device: str, loads: tuple[Load, ...]) -> None:
    # cuDNN's attention builds a plan for each new length of context, and so for each token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16).eval()
    for name, run in (("generate", _generate), ("generate_batch", _generate_batch)):
        for asked in loads:
            load, written, seconds = run(model, asked)
            share = written / (load.streams * load.written)
            load.show(name, written / seconds, f"cut short at {share:.0%} of its tokens" if share < 1 else "")
            torch.cuda.empty_cache()


def _generate(model: Any, load: Load) -> tuple[Load, int, float]:
    """The load as it ran, the tokens written, and the seconds."""
    load = _within(load, GENERATE_TOKENS)
    prompts = torch.tensor(load.prompts(model.config.vocab_size), device=model.device)

    def write(prompts: torch.Tensor, count: int) -> int:
        limits = {"min_new_tokens": count, "max_new_tokens": count, "max_time": LOAD_SECONDS}
        texts = model.generate(prompts, attention_mask=torch.ones_like(prompts), pad_token_id=0, **limits).cpu()
        return texts.numel() - prompts.numel()

    write(prompts[:, :2], 2)
    started = time.perf_counter()
    return load, write(prompts, load.written), time.perf_counter() - started


def _generate_batch(model: Any, load: Load) -> tuple[Load, int, float]:
    """`generate_batch` itself has no time limit, and would count the making of its cache."""
    generation = GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
    # On a CPU the default cache takes most of the machine's memory.
    sizes = {"num_blocks": 16, "max_batch_tokens": 256} if model.device.type == "cpu" else {}
    batching = ContinuousBatchingConfig(**sizes)
    with model.continuous_batching_context_manager(generation, continuous_batching_config=batching) as manager:
        if "flash" not in model.config._attn_implementation:
            load = _within(load, MASKED_TOKENS)
        prompts = load.prompts(model.config.vocab_size)
        manager.add_request([2, 3], max_new_tokens=2)
        manager.get_result()
        started = time.perf_counter()
        manager.add_requests(prompts, max_new_tokens=load.written)
        results, deadline = [], started + LOAD_SECONDS
        while len(results) < len(prompts) and (result := manager.get_result(timeout=_until(deadline))):
            results.append(result)
        seconds = time.perf_counter() - started
        manager.stop(hard_stop=True)  # an unfinished request now gives what it has
        results += iter(lambda: manager.get_result(timeout=0), None)
        if error := manager.background_thread_status.fatal_error:
            raise error
    return load, sum(len(result.generated_tokens) for result in results), seconds


def _until(deadline: float) -> float:
    return max(deadline - time.perf_counter(), 0)


def _within(load: Load, prompt_tokens: int) -> Load:
    return replace(load, streams=min(load.streams, prompt_tokens // load.read))
