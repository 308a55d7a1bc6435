"""How many sequences and tokens the slow path takes. Its pages hold nothing: they count what caches may grow to."""

import torch

from model_runner import host
from model_runner.capacity import check_context, check_room
from model_runner.fallback.model import TransformersModel
from model_runner.settings import RunnerSettings, StartupError
from scheduler.plan import PAGE_TOKENS, Capacity, pages_for

SLOTS = 16  # sequences take turns, so more of them add no speed
CHUNK_TOKENS = {"cpu": 64, "cuda": 256}
# A request with no token limit reserves a whole context, so a long default context leaves room for this many.
WHOLE_CONTEXTS = 4
LONG_CONTEXT = 4096


def fit_caches(model: TransformersModel, model_context: int, settings: RunnerSettings) -> Capacity:
    asked, chunk = settings.kv_cache_tokens, CHUNK_TOKENS[settings.device]
    if settings.device == "cuda":
        free, total = torch.cuda.mem_get_info()
        # The rest is for logits, activations, and the copy that a cache makes of itself to grow.
        room = int(0.7 * (free - (0 if asked else total * (1 - settings.gpu_memory_utilization))))
    else:
        room = host.pool_bytes(asked is not None)
    slots = settings.max_num_seqs or max(1, min(SLOTS, room // 2 // max(model.sequence_bytes, 1)))
    fitting = max(room - slots * model.sequence_bytes, 0) // max(model.token_bytes, 1) // PAGE_TOKENS * PAGE_TOKENS
    context = settings.max_model_len or model_context
    tokens = asked or min(fitting, slots * pages_for(context) * PAGE_TOKENS)
    check_room(fitting, asked)
    check_context(settings, tokens)
    if not settings.max_model_len:
        context = min(context, tokens, max(tokens // min(slots, WHOLE_CONTEXTS), LONG_CONTEXT))
    step_tokens = settings.max_num_batched_tokens or slots + 2 * chunk
    if step_tokens < slots + chunk:
        raise StartupError(f"on the slow path, --max-num-batched-tokens must be at least {slots + chunk}")
    return Capacity(pages_for(tokens), slots, context, step_tokens, slots + chunk, own_cache_chunk=chunk)
