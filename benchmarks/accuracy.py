"""How close each precision stays to float32, and what it costs. See docs/quantization.md."""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import QUESTIONS
from model_runner.load import load_runner
from model_runner.rounding import quantize
from model_runner.runner import ModelRunner
from model_runner.settings import RunnerSettings
from model_runner.weights import Weights
from scheduler.engine import Engine
from scheduler.messages import Sampling, Submit
from server.download import find_model

MORE_QUESTIONS = (
    "Write a Python function that merges two sorted lists.",
    "A train covers 180 km in 2.5 hours. What is its average speed? Show your working.",
    "What caused the First World War?",
    "Plan a three-day visit to Lisbon on a small budget.",
    "Write a poem about the first snow of the year.",
    "How does a vaccine train the immune system?",
    "Compare renting a home with buying one.",
    "Write an SQL query for the five customers who spent the most last year, and explain it.",
    "My sourdough is dense. What am I doing wrong?",
    "Give me ten tips for a job interview.",
)
SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "int8 weights": {"quantization": "int8"},
    "int4 weights": {"quantization": "int4"},
    "int8 KV": {"kv_cache_dtype": "int8"},
    "int4 KV": {"kv_cache_dtype": "int4"},
}
Text = tuple[list[int], int]  # tokens, and how many of them are the question


def generate(runner: ModelRunner, submits: list[Submit]) -> list[list[int]]:
    engine, answers = Engine(runner), [submit.prompt.copy() for submit in submits]
    for submit in submits:
        engine.submit(submit)
    while engine.busy:
        for output in engine.step().outputs:
            answers[output.id] += output.tokens
    return answers


def propose_answers(folder: str, length: int) -> list[Text]:
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": question}] for question in (*QUESTIONS, *MORE_QUESTIONS)]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    greedy = Sampling(stop_tokens=frozenset({tokenizer.eos_token_id}))
    runner = load_runner(RunnerSettings(folder, speculation="off"))
    answers = generate(runner, [Submit(i, prompt, length, greedy) for i, prompt in enumerate(prompts)])
    return list(zip(answers, map(len, prompts), strict=True))


@torch.no_grad()
def transformers_logprobs(folder: str, dtype: torch.dtype, texts: list[Text], fp8: bool = False) -> list[Tensor]:
    """With `fp8` the weights are rounded as for a GPU, which shows what that costs without one."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    for values in model.parameters():
        if fp8 and values.dim() == 2:
            values.copy_(quantize(Weights(values), "fp8", None, 1).widened())
    logits = (model(torch.tensor([tokens[:-1]]), logits_to_keep=len(tokens) - start).logits for tokens, start in texts)
    return [row[0].float().log_softmax(-1) for row in logits]


def our_logprobs(folder: str, flags: dict[str, Any], texts: list[Text]) -> tuple[list[Tensor], str]:
    runner = load_runner(RunnerSettings(folder, speculation="off", **flags))
    started = time.perf_counter()
    generate(runner, [Submit(0, [1], 48)])
    rate, resident = 48 / (time.perf_counter() - started), psutil.Process().memory_info().rss
    logprobs = []
    for tokens, start in texts:  # each fits one step, whose logits are still there afterwards
        generate(runner, [Submit(0, tokens, 0, score_prompt=True)])
        logits = torch.as_tensor(runner._backend._logits)  # type: ignore[attr-defined]
        logprobs.append(logits[start - 1 : len(tokens) - 1, : runner.info.vocabulary].log_softmax(-1).cpu())
    return logprobs, f"{resident / 1e9:.2f} | {runner.info.kv_tokens} | {rate:.1f}"


def compare(reference: list[Tensor], other: list[Tensor]) -> str:
    exact = torch.cat(reference[: len(other)])
    ours = torch.cat([rows[: len(kept)] for rows, kept in zip(other, reference, strict=False)])
    chosen = exact.argmax(-1, keepdim=True)
    agreement = (ours.argmax(-1, keepdim=True) == chosen).float().mean()
    divergence = (exact.exp() * (exact - ours)).sum(-1).mean()
    error = (exact - ours).gather(1, chosen).abs()
    return f"{len(exact)} | {agreement:.3f} | {divergence:.1e} | {error.mean():.4f} | {error.max():.3f}"


def in_fresh_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=128, help="in each of 16 answers; at most 180")
    parser.add_argument("--bfloat16-answers", type=int, default=4, help="transformers is slow at these on most CPUs")
    args = parser.parse_args()
    folder = str(find_model(args.model, None, with_weights=True))

    # Tokenmill proposes the answers. Each is kept only as far as float32 would have written the same.
    texts = in_fresh_process(propose_answers, folder, min(args.tokens, 180))
    reference = transformers_logprobs(folder, torch.float32, texts)
    for index, (tokens, start) in enumerate(texts):
        same = reference[index].argmax(-1) == torch.tensor(tokens[start:])
        reference[index] = reference[index][: int(same.cumprod(0).sum()) + 1]

    print("| Setting | Tokens | Agreement | KL | Mean logprob error | Largest | Resident GB | KV tokens | Tokens/s |")
    print("|---" * 9 + "|")
    for name, flags in SETTINGS.items():
        logprobs, cost = in_fresh_process(our_logprobs, folder, flags, texts)
        print(f"| {name} | {compare(reference, logprobs)} | {cost} |", flush=True)
    logprobs = transformers_logprobs(folder, torch.float32, texts, fp8=True)
    print(f"| transformers with fp8 weights | {compare(reference, logprobs)} | | | |")
    logprobs = transformers_logprobs(folder, torch.bfloat16, texts[: args.bfloat16_answers])
    print(f"| transformers in bfloat16 | {compare(reference, logprobs)} | | | |")


if __name__ == "__main__":
    main()
