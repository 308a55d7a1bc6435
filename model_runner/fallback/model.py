"""A transformers model as a function from tokens and one sequence's cache to logits."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation.utils import ALL_CACHE_NAMES

from model_runner import host
from model_runner.checkpoint import check_shape, open_weights, some_of
from model_runner.config import one_line
from model_runner.fallback.threads import share_linear_layers
from model_runner.settings import RunnerSettings, StartupError

TRIAL_PROMPT, TRIAL_MORE = 8, 3  # tokens


@dataclass
class Cache:
    """All that the model remembers of one sequence."""

    tokens: int = 0
    state: Any = None


class TransformersModel:
    def __init__(self, config: Any, settings: RunnerSettings, progress: Callable[[str], None]) -> None:
        self.device, self._kind = torch.device(settings.device), config.model_type
        try:
            self._module = _load(config, settings, progress).to(self.device).eval().requires_grad_(False)
            self.dtype: torch.dtype = self._module.dtype
            if self.device.type == "cpu":
                share_linear_layers(self._module, settings.threads or 1)
            self._options = inspect.signature(self._module.forward).parameters
            self._cache_name = next((name for name in ALL_CACHE_NAMES if name in self._options), "")
            self._try_out()
        except StartupError:
            raise
        except Exception as error:  # each of some 200 models fails in its own way
            raise StartupError(f"transformers cannot run this {self._kind!r} model: {one_line(error)}") from error

    def logits(self, tokens: Tensor, cache: Cache, outputs: int) -> Tensor:
        """Add tokens to a sequence, and return the logits of the last `outputs` of them."""
        if self._resumes_chunks or not cache.tokens:
            return self._run(tokens, cache, outputs)
        silent = len(tokens) - outputs
        return torch.cat([self._run(token, cache, int(index >= silent)) for index, token in enumerate(tokens[:, None])])

    @torch.no_grad()
    def _run(self, tokens: Tensor, cache: Cache, outputs: int) -> Tensor:
        start, cache.tokens = cache.tokens, cache.tokens + len(tokens)
        if not start and self._cache_name == "cache" and self._module._supports_default_dynamic_cache():
            cache.state = transformers.DynamicCache(config=self._module.config.get_text_config(decoder=True))
        offered = {
            self._cache_name: cache.state,
            "position_ids": torch.arange(start, cache.tokens, device=self.device)[None],
            "logits_to_keep": max(outputs, 1),  # 0 would mean all
        }
        options = {name: value for name, value in offered.items() if name in self._options}
        result = self._module(input_ids=tokens.long()[None], use_cache=True, return_dict=True, **options)
        cache.state = result.get(self._cache_name, cache.state)
        logits: Tensor = result.logits[0]
        return logits[len(logits) - outputs :].float()

    def _try_out(self) -> None:
        """Check that a text in parts gives what it does in one pass, and measure how a cache grows."""
        embeddings = len(self._module.get_input_embeddings().weight)
        tokens = (torch.arange(TRIAL_PROMPT + TRIAL_MORE, device=self.device) * 37 + 101) % embeddings
        prompt, more = tokens[:TRIAL_PROMPT], tokens[TRIAL_PROMPT:]
        whole = self._run(tokens, Cache(), TRIAL_MORE)
        self.vocabulary = min(embeddings, whole.shape[1])

        def resume(part_size: int, interrupted: bool = False) -> Tensor:
            cache = Cache()
            self._run(prompt, cache, 0)
            before = _bytes_within(cache.state, {id(self._module)})
            if interrupted:
                self._run(more, Cache(), 0)
            logits = torch.cat([self._run(part, cache, len(part)) for part in torch.split(more, part_size)])
            self.token_bytes = max(_bytes_within(cache.state, {id(self._module)}) - before, 0) // TRIAL_MORE
            self.sequence_bytes = max(before - self.token_bytes * TRIAL_PROMPT, 0)
            return logits

        refusal, rounding = f"this {self._kind!r} model cannot be served", max(torch.finfo(self.dtype).eps, 1e-5)
        token_by_token = resume(1)
        error = _difference(token_by_token, whole)
        if not error < (0.001 if self.dtype == torch.float32 else 0.2):
            raise StartupError(f"{refusal}: it is not causal, or cannot go on from a cache")
        if _difference(resume(1, interrupted=True), token_by_token) > rounding:
            raise StartupError(f"{refusal}: it keeps state outside its cache, so requests would change each other")
        # Mamba and its kin silently drop their state when several tokens follow it at once.
        self._resumes_chunks = _difference(resume(TRIAL_MORE), whole) <= 4 * error + rounding


def _difference(logits: Tensor, right: Tensor) -> float:
    """Of the median row: rounding may send a token to another expert, so the worst proves nothing."""
    return float(((logits - right).std(-1) / right.std(-1)).median())


def _load(config: Any, settings: RunnerSettings, progress: Callable[[str], None]) -> Any:
    loader: Any
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        loader = transformers.AutoModelForCausalLM
    elif type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        loader = transformers.AutoModelForImageTextToText
    else:
        loader = None
    if not loader or getattr(config, "is_encoder_decoder", False):
        raise StartupError(f"models of type {config.model_type!r} are not causal language models")

    # Most processors multiply 16-bit floats far more slowly than 32-bit ones.
    dtype = torch.float32 if settings.device == "cpu" else config.dtype or torch.bfloat16
    if settings.device == "cpu":
        with torch.device("meta"):
            host.require_memory(4 * loader.from_config(config).num_parameters(), "the weights, in float32,")
    if settings.load_format == "dummy":
        torch.manual_seed(0)
        return loader.from_config(config, dtype=dtype)

    open_weights(settings.folder)  # for its messages about missing and damaged files
    progress("Loading weights")
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    module, report = loader.from_pretrained(
        settings.folder,
        config=config,
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    # transformers would fill these with random values.
    if report["missing_keys"]:
        raise StartupError(f"the checkpoint has no {some_of(report['missing_keys'])}")
    for name, stored, implied in report["mismatched_keys"]:
        check_shape(name, tuple(stored), tuple(implied))
    if report["unexpected_keys"]:  # often a part that text does not need, such as an image encoder
        progress(f"Warning: the model has no use for the checkpoint's {some_of(report['unexpected_keys'])}")
    return module


def _bytes_within(thing: Any, seen: set[int]) -> int:
    """The size of all tensors that can be reached from something, whatever class a model keeps them in."""
    if id(thing) in seen:
        return 0
    seen.add(id(thing))
    if isinstance(thing, Tensor):
        return thing.nbytes
    if not isinstance(thing, list | tuple):
        thing = (thing if isinstance(thing, dict) else getattr(thing, "__dict__", {})).values()
    return sum(_bytes_within(part, seen) for part in thing)
