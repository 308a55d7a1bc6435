"""From settings to a ready runner."""

import dataclasses
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from msgspec import msgpack
from msgspec.structs import replace

from model_runner import host
from model_runner.architecture import Architecture
from model_runner.assembly import load_decoders
from model_runner.backend import Backend
from model_runner.capacity import check_length, fit_capacity, fit_draft_capacity, kv_tokens
from model_runner.checkpoint import Checkpoint, RandomCheckpoint, SafetensorsCheckpoint
from model_runner.devices import choose_device, make_backend
from model_runner.disk_cache import cache_folder, kept
from model_runner.fingerprint import fingerprint
from model_runner.quantized.checkpoint import QuantizedCheckpoint
from model_runner.quantized.scheme import Scheme, read_scheme
from model_runner.reading import Reader
from model_runner.runner import ModelRunner
from model_runner.settings import NotTuned, RunnerInfo, RunnerSettings, StartupError
from model_runner.weight_budget import choose_copies
from scheduler.plan import Capacity
from scheduler.speculation import Speculation
lazy from model_runner.config import read_config
lazy from model_runner.fallback.runner import load_fallback  # transformers' modelling code is slow to import
lazy from model_runner.families import read_architecture

# Drafts pay only for a few streams at a time, so a draft model needs little room.
DRAFT_SLOTS, DRAFT_STEP_TOKENS, DRAFT_KV_TOKENS = 32, 256, 32768


def load_runner(settings: RunnerSettings, progress: Callable[[str], None] = lambda _: None) -> ModelRunner:
    try:
        model = _describe(settings.folder, settings.max_model_len)
    except NotTuned as reason:
        if read_scheme(settings.folder):
            raise StartupError(f"the slow path cannot serve a quantised checkpoint, and {reason}") from reason
        config, context = read_config(settings.folder, settings.max_model_len)
        check_length(settings, context)
        return load_fallback(config, context, str(reason), choose_device(settings), progress)
    return build_runner(model, settings, progress, scheme=read_scheme(settings.folder))


def build_runner(
    model: Architecture, settings: RunnerSettings, progress: Callable[[str], None], scheme: Scheme | None = None
) -> ModelRunner:
    check_length(settings, model.context)
    settings = choose_device(settings)
    load_drafter = _prepare_draft_model(model, settings, progress) if settings.draft_folder else None
    backend, (forward, *copies) = _load_weights(model, model, scheme, settings, progress)
    drafter = load_drafter() if load_drafter else None  # after the weights, and before the pool takes what is left
    runner = _make_runner(model, settings, backend, forward, fit_capacity(model, settings, backend, forward))
    runner.speculation = Speculation(
        ngram=settings.speculation in ("auto", "ngram"),
        self_runner=runner.as_drafter(copies[0]) if copies else None,
        draft_runner=drafter,
    )
    return runner


def _describe(folder: str, max_model_len: int | None) -> Architecture:
    """Kept from one start to the next, which then saves two seconds by not importing transformers."""

    def read() -> bytes:
        return msgpack.encode(read_architecture(folder, max_model_len))

    try:
        configs = [path.read_bytes() for path in sorted(Path(folder).glob("config*.json"))]
    except OSError as error:
        raise StartupError(f"cannot read the model's config.json: {error}") from error
    causes = configs, max_model_len, version("transformers"), torch.__version__
    return msgpack.decode(kept(cache_folder(Path(__file__).parent), causes, read), type=Architecture, strict=False)


def _prepare_draft_model(
    served: Architecture, settings: RunnerSettings, progress: Callable[[str], None]
) -> Callable[[], ModelRunner]:
    """Refuses at once what cannot work, and returns what loads it."""
    assert settings.draft_folder
    if settings.speculation == "off":
        raise StartupError("--draft-model cannot be used with --speculation off")
    try:
        stored = _describe(settings.draft_folder, None)
    except NotTuned as reason:
        raise StartupError(f"this --draft-model would need the slow path: {reason}") from reason
    model = dataclasses.replace(stored, vocabulary=served.vocabulary)  # its tables may be padded otherwise
    context = min(model.context, settings.max_model_len or served.context, DRAFT_KV_TOKENS)
    scheme = read_scheme(settings.draft_folder)
    own = replace(
        settings,
        folder=settings.draft_folder,
        draft_folder=None,
        speculation="off",
        quantization=None if scheme else "int8",  # faster, and it changes only what is drafted
        max_model_len=context,
        max_num_seqs=DRAFT_SLOTS,
        max_num_batched_tokens=DRAFT_STEP_TOKENS,
        kv_cache_tokens=min(4 * context, DRAFT_KV_TOKENS),
    )

    def load() -> ModelRunner:
        backend, [forward] = _load_weights(model, stored, scheme, own, lambda line: progress(f"Draft model: {line}"))
        return _make_runner(model, own, backend, forward, fit_draft_capacity(model, own, backend, forward)).as_drafter()

    return load


def _load_weights(
    model: Architecture,
    stored: Architecture,
    scheme: Scheme | None,
    settings: RunnerSettings,
    progress: Callable[[str], None],
) -> tuple[Backend[Any, Any], list[Callable[[], None]]]:
    """A back end, and the forward pass of each copy of the weights that it holds."""
    backend = make_backend(model, settings, progress)
    checkpoint, narrow = _open_checkpoint(stored, scheme, settings, backend, progress)
    copies = choose_copies(model, settings, narrow, checkpoint.all_bfloat16)
    with host.reusing_memory():
        decoders = load_decoders(model, Reader(stored, checkpoint), backend, copies, settings.threads or 1, progress)
    checkpoint.check_all_read()
    return backend, [decoder.forward for decoder in decoders]


def _make_runner(
    model: Architecture,
    settings: RunnerSettings,
    backend: Backend[Any, Any],
    forward: Callable[[], None],
    capacity: Capacity,
) -> ModelRunner:
    # The inputs' sizes that guide 4-bit rounding are summed in torch, in an order that follows the processor.
    fitting = torch.backends.cpu.get_cpu_capability() if settings.quantization == "int4" else None
    causes = settings.backend, backend.arithmetic, settings.quantization, fitting, settings.kv_bits
    info = RunnerInfo(
        device=backend.description,
        backend=settings.backend,
        vocabulary=model.vocabulary,
        context=capacity.context,
        model_context=model.context,
        kv_tokens=kv_tokens(capacity),
        fingerprint=fingerprint(model, *causes),
    )
    return ModelRunner(backend, forward, capacity, info)


def _open_checkpoint(
    model: Architecture,
    scheme: Scheme | None,
    settings: RunnerSettings,
    backend: Backend[Any, Any],
    progress: Callable[[str], None],
) -> tuple[Checkpoint, Mapping[str, int]]:
    """The checkpoint, and how many of its weights stay in each narrow format."""
    dummy, device = settings.load_format == "dummy", backend.device
    if not scheme:
        return RandomCheckpoint(device) if dummy else SafetensorsCheckpoint(settings.folder, device, model.layout), {}
    if settings.quantization or dummy:
        flag = "--load-format dummy" if dummy else "--quantization"
        raise StartupError(f"{flag} cannot be used with a checkpoint that is already quantised")
    checkpoint = QuantizedCheckpoint(settings.folder, device, model, scheme, backend.formats)
    if notice := checkpoint.notice():
        progress(notice)
    return checkpoint, checkpoint.narrow
