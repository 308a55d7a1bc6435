"""Times the cpu back end's steps on random weights of real shapes, each beside the machine's limit."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.limits import measure_machine
from model_runner.families import read_architecture
from model_runner.load import load_runner
from model_runner.runner import ModelRunner
from model_runner.settings import RunnerSettings
from scheduler.messages import Sampling
from scheduler.plan import PAGE_TOKENS, Admission, Chunk, PageWrite, StepPlan, TokenWrite

SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"


def config(model_type: str, *sizes: int, kv_heads: int, head_dim: int, **more: Any) -> dict[str, Any]:
    common = {"model_type": model_type, "max_position_embeddings": 8192, "tie_word_embeddings": True}
    return (
        common | dict(zip(SIZES, sizes, strict=True)) | {"num_key_value_heads": kv_heads, "head_dim": head_dim} | more
    )


MIXTURE = {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
SHAPES = {
    "SmolLM2-360M": config("llama", 49152, 960, 2560, 32, 15, kv_heads=5, head_dim=64),
    "Qwen3-0.6B": config("qwen3", 151936, 1024, 3072, 28, 16, kv_heads=8, head_dim=128),
    "Gemma-3-1B": config("gemma3_text", 262144, 1152, 6912, 26, 4, kv_heads=1, head_dim=256, sliding_window=512),
    "mixture": config("qwen3_moe", 151936, 2048, 6144, 14, 16, kv_heads=4, head_dim=128, **MIXTURE),
}
SAMPLED = Sampling(temperature=1, top_k=64, top_p=0.95)


def time_steps(runner: ModelRunner, streams: int, context: int, steps: int) -> tuple[float, float]:
    """The median seconds of a step's forward pass, and of its sampling."""
    groups, pages = len(runner.capacity.windows), (context + steps) // PAGE_TOKENS + 1
    tables = [(slot, group) for slot in range(streams) for group in range(groups)]
    page_writes = [PageWrite(*table, 0, list(range(i * pages, (i + 1) * pages))) for i, table in enumerate(tables)]
    admissions = [Admission(slot, context, slot, SAMPLED) for slot in range(streams)]
    token_writes = [TokenWrite(slot, 0, list(range(slot, slot + context))) for slot in range(streams)]
    # One row in each page makes its memory real, without the wait for a whole prompt.
    times = []
    for position in [*range(0, context - 1, PAGE_TOKENS), *range(context - 1, context - 1 + steps)]:
        chunks = [Chunk(slot, position, 1, 1) for slot in range(streams)]
        started = time.perf_counter()
        runner.forward(StepPlan(admissions, token_writes, page_writes, [], chunks))
        computed = time.perf_counter()
        runner.sample()
        runner.result()
        times.append((computed - started, time.perf_counter() - computed))
        admissions, token_writes, page_writes = [], [], []
    forward, sample = zip(*times[-steps:], strict=True)
    return median(forward), median(sample)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    print(
        "| Shapes | GB/s | One stream, tokens/s (of limit) | At 8,000 tokens | Sampling's share of a 32-stream step |"
    )
    print("|---" * 5 + "|")
    for name in parser.parse_args().shapes:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(SHAPES[name]))
            model = read_architecture(folder, None)
            runner = load_runner(RunnerSettings(folder, "cpu", load_format="dummy", speculation="off"))
        machine, cells = measure_machine(), []
        for context in (100, 8000):
            seconds = sum(time_steps(runner, 1, context, steps=24))
            cells.append(f"{1 / seconds:.1f} ({machine.step_seconds(model, context) / seconds:.0%})")
        forward, sample = time_steps(runner, 32, 100, steps=5)
        print(
            f"| {name} | {machine.bandwidth / 1e9:.1f} | {' | '.join(cells)} | {sample / (forward + sample):.1%} |",
            flush=True,
        )
        del runner


if __name__ == "__main__":
    main()
