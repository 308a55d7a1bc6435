"""Tiny random models, and ways to drive a runner."""

import dataclasses
import random

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from model_runner.architecture import Architecture, Rotary, group_layers
from model_runner.load import build_runner
from model_runner.settings import RunnerSettings
from scheduler.engine import Engine
from scheduler.messages import Sampling, Submit

# No tile divides any of these sizes.
TINY = {
    "vocab_size": 331,
    "hidden_size": 72,
    "intermediate_size": 300,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 1024,
}


def save_tiny(folder, model_type="llama", dtype=torch.bfloat16, shard_size="1GB", **config):
    """Save a model whose norms and biases are random too, and return it in float32."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY | config))
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
        else:
            parameter.data.normal_(0, (2 if "q_proj" in name else 1) * parameter.shape[-1] ** -0.5)
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def architecture(layers=None, rotary_pairs=None, **changes):
    """For shapes and arithmetic that no config gives. `layers` is a window, or None, for each layer."""
    sizes = {"vocabulary": 331, "hidden": 72, "intermediate": 300, "heads": 6, "kv_heads": 2, "head_size": 24}
    model = Architecture(**sizes, context=1024, layers=(), norm_epsilon=1e-5, attention_scale=0.4)
    model = dataclasses.replace(model, **changes)
    pairs = model.head_size // 2 if rotary_pairs is None else rotary_pairs
    rotary = Rotary(tuple(np.float32(0.7) ** np.arange(pairs, dtype=np.float32))) if pairs else None
    return dataclasses.replace(model, layers=group_layers([(rotary, window) for window in layers or [None, None]]))


def settings(backend, folder="", **flags):
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    defaults = {
        "device": device,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 128,
        "kv_cache_tokens": 4096,
        "speculation": "off",
    }
    return RunnerSettings(str(folder), backend=backend, **defaults | flags)


def random_runner(model, backend, **flags):
    return build_runner(model, settings(backend, load_format="dummy", **flags), lambda _: None)


def random_tokens(count, seed=0, vocabulary=331):
    return random.Random(seed).choices(range(vocabulary), k=count)


@dataclasses.dataclass
class Answer:
    tokens: list = dataclasses.field(default_factory=list)
    logprobs: list = dataclasses.field(default_factory=list)
    prompt_logprobs: list = dataclasses.field(default_factory=list)
    cached_tokens: int = dataclasses.field(default=0, compare=False)


def generate(engine, *submits):
    answers = {submit.id: Answer() for submit in submits}
    for submit in submits:
        engine.submit(submit)
    while engine.busy:
        report = engine.step()
        for started in report.started:
            answers[started.id].cached_tokens = started.cached_tokens
        for output in report.outputs:
            answers[output.id].tokens += output.tokens
            answers[output.id].logprobs += output.logprobs or []
            answers[output.id].prompt_logprobs += output.prompt_logprobs or []
    return list(answers.values())


def score(runner, *prompts):
    """The logprob of every token but the first, for prompts that run together."""
    submits = [Submit(i, prompt, 0, Sampling(logprobs=0), score_prompt=True) for i, prompt in enumerate(prompts)]
    return np.array([entry.value for answer in generate(Engine(runner), *submits) for entry in answer.prompt_logprobs])


@torch.no_grad()
def score_with_transformers(model, *prompts):
    def one(ids):
        return model(ids[None]).logits[0, :-1].float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]

    return torch.cat([one(torch.tensor(prompt)) for prompt in prompts]).numpy()
