"""How large the KV pool is, and how long a context it allows."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from model_runner.architecture import Architecture
from model_runner.backend import Backend
from model_runner.settings import RunnerSettings, StartupError
from scheduler.plan import PAGE_TOKENS, Capacity, pages_for

DRAFT_POOL_SHARE = 0.2  # of a default pool, so that the model's own still fits


def fit_capacity(
    model: Architecture, settings: RunnerSettings, backend: Backend[Any, Any], forward: Callable[[], None]
) -> Capacity:
    wanted, asked, groups = _wanted(model, settings, backend), settings.kv_cache_tokens, len(model.windows)
    pages = backend.affordable_pages(forward, wanted, asked is not None)
    check_room(pages // groups * PAGE_TOKENS, asked)
    capacity = _with_pool(wanted, groups * pages_for(asked) if asked else pages)
    check_context(settings, capacity.context)
    return capacity


def fit_draft_capacity(
    model: Architecture, settings: RunnerSettings, backend: Backend[Any, Any], forward: Callable[[], None]
) -> Capacity:
    """The settings' pool and context are only the most that is of use: with less, fewer streams get drafts."""
    wanted, groups = _wanted(model, settings, backend), len(model.windows)
    pages = int(backend.affordable_pages(forward, wanted, False) * DRAFT_POOL_SHARE)
    check_room(pages // groups * PAGE_TOKENS, None)
    return _with_pool(wanted, min(pages, groups * pages_for(settings.kv_cache_tokens or wanted.context)))


def kv_tokens(capacity: Capacity) -> int:
    """How many tokens the pool holds, in sequences of the whole context."""
    return capacity.pages * pages_for(capacity.context) // capacity.most_pages(capacity.context) * PAGE_TOKENS


def check_length(settings: RunnerSettings, limit: int) -> None:
    if (settings.max_model_len or 0) > limit:
        raise StartupError(f"--max-model-len is {settings.max_model_len}, but the model's limit is {limit}")


def check_room(fitting: int, asked: int | None) -> None:
    if fitting < max(asked or 0, PAGE_TOKENS):
        raise StartupError(
            f"too little memory: after the weights, there is room for only {max(fitting, 0)} tokens of KV cache"
        )


def check_context(settings: RunnerSettings, longest: int) -> None:
    if longest < (settings.max_model_len or 0):
        raise StartupError(f"--max-model-len is {settings.max_model_len}, but the KV cache holds only {longest} tokens")


def _wanted(model: Architecture, settings: RunnerSettings, backend: Backend[Any, Any]) -> Capacity:
    """Everything but the pages."""
    preferred = backend.preferred_capacity()
    step_tokens = settings.max_num_batched_tokens or max(preferred.step_tokens, settings.max_num_seqs or 0)
    slots = min(settings.max_num_seqs or preferred.slots, step_tokens)
    return replace(
        preferred,
        slots=slots,
        context=settings.max_model_len or model.context,
        step_tokens=step_tokens,
        step_outputs=max(slots, min(preferred.step_outputs, step_tokens)),
        windows=model.windows,
    )


def _with_pool(wanted: Capacity, pages: int) -> Capacity:
    """The context shrinks to the longest sequence that the pool holds."""
    longest = bisect_right(range(1, wanted.context + 1), pages, key=wanted.most_pages)
    return replace(wanted, pages=pages, context=longest)
