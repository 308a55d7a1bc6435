"""Tiny random checkpoints of any family, saved by transformers, and ways to change them."""

import json
import random

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from model_runner.load import load_runner
from tests.model_runner import harness

# The first passes every window, original context and page boundary in these tests.
PROMPTS = [harness.random_tokens(length, seed) for seed, length in enumerate([140, 2, 17])]
TEXT = harness.TINY | {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
CLOSE_ROUTE = 0.08 if torch.cuda.is_available() else 0.02  # in router logits
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def save(folder, model_type, text=TEXT, **changes):
    """A change to None leaves an option out."""
    options = {name: value for name, value in (text | changes).items() if value is not None or name == "pad_token_id"}
    save_config(folder, AutoConfig.for_model(model_type, **options))


def save_config(folder, config, loader=AutoModelForCausalLM, **saving):
    torch.manual_seed(0)
    model = loader.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
        else:
            parameter.data.normal_(0, (2 if "q_proj" in name else 1) * parameter.shape[-1] ** -0.5)
    model.bfloat16().save_pretrained(folder, **saving)


def edit_config(folder, *removed, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({name: config[name] for name in config.keys() - removed}))


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in edit(load_file(path)).items()}, path, {"format": "pt"})


def start(folder, backend="cpu", progress=lambda _: None, **flags):
    return load_runner(harness.settings(backend, folder, **flags), progress)


def expected(folder, prompts=PROMPTS, loader=AutoModelForCausalLM):
    return harness.score_with_transformers(loader.from_pretrained(folder, dtype=torch.float32), *prompts)


@torch.no_grad()
def without_close_routes(folder, prompts=PROMPTS):
    """Change each token whose choice of experts is so nearly a tie that rounding would decide it."""
    model, rng, gaps = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), random.Random(0), []

    def note_gaps(router, _, outputs):
        last, runner_up = outputs[0].topk(router.top_k + 1).values.T[-2:]
        gaps.append(last - runner_up)

    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    for router in routers:
        router.register_forward_hook(note_gaps)
    prompts = [prompt.copy() for prompt in prompts]
    for prompt in prompts if routers else []:
        while True:
            gaps.clear()
            model(torch.tensor([prompt]))
            if not (close := (torch.stack(gaps) < CLOSE_ROUTE).any(0).nonzero().flatten().tolist()):
                break
            for position in close:
                prompt[position] = rng.randrange(model.config.vocab_size)
    return prompts


def assert_matches(runner, right, tolerance, prompts=PROMPTS):
    np.testing.assert_allclose(harness.score(runner, *prompts), right, atol=tolerance)
