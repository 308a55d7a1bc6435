"""The same loads through transformers, with its defaults."""

import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from benchmarks.gpu.loads import Load

BATCH_TOKENS = 1 << 16  # `generate` reads a batch's prompts in one pass, and more than this overflows the card


def random_model(folder: str, device: str) -> Any:
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16).eval()


def generate_rate(model: Any, load: Load) -> float:
    """Of one batch, the largest that fits. The rest of the load would only repeat it."""
    prompts = torch.tensor(load.prompts(model.config.vocab_size)[: BATCH_TOKENS // load.read], device=model.device)
    options = {"attention_mask": torch.ones_like(prompts), "do_sample": False, "pad_token_id": 0}
    model.generate(prompts, max_new_tokens=2, **options)
    started = time.perf_counter()
    model.generate(prompts, min_new_tokens=load.written, max_new_tokens=load.written, **options).cpu()
    return len(prompts) * load.written / (time.perf_counter() - started)


def batching_rate(model: Any, load: Load) -> float:
    config = GenerationConfig(max_new_tokens=load.written, do_sample=False, eos_token_id=-1, pad_token_id=0)
    prompts = load.prompts(model.config.vocab_size)
    with model.continuous_batching_context_manager(generation_config=config) as manager:
        manager.add_request([2, 3], max_new_tokens=2)
        manager.get_result()
        started = time.perf_counter()
        manager.add_requests(prompts, max_new_tokens=load.written)
        written = sum(len(manager.get_result().generated_tokens) for _ in prompts)
        return written / (time.perf_counter() - started)
