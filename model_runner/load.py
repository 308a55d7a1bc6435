"""From settings to a ready runner."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from model_runner import host
from model_runner.architecture import Architecture
from model_runner.backend import Backend
from model_runner.checkpoint import Checkpoint, RandomCheckpoint, SafetensorsCheckpoint
from model_runner.config import read_config
from model_runner.families import NotTuned, read_architecture
from model_runner.packing import load_decoders
from model_runner.quantized.checkpoint import QuantizedCheckpoint
from model_runner.quantized.scheme import Scheme, read_scheme
from model_runner.reading import Reader
from model_runner.runner import ModelRunner
from model_runner.settings import RunnerInfo, RunnerSettings, StartupError
from scheduler.plan import PAGE_TOKENS, Capacity
from scheduler.speculation import Speculation

BYTES_PER_WEIGHT = {None: 2, "fp8": 1, "int8": 8.5 / 8, "int4": 5 / 8}
KERNELS = {"cpu": ("int4", "int8"), "triton": (), "torch": ()}  # for narrow weights
# Drafts pay only for a few streams at a time, so a draft model needs little room.
DRAFT_SLOTS, DRAFT_STEP_TOKENS, DRAFT_KV_TOKENS = 32, 256, 32768


def load_runner(settings: RunnerSettings, progress: Callable[[str], None] = lambda _: None) -> ModelRunner:
    try:
        model = read_architecture(settings.folder, settings.max_model_len)
    except NotTuned as reason:
        if read_scheme(settings.folder):
            raise StartupError(f"the slow path cannot serve a quantised checkpoint, and {reason}") from reason
        from model_runner.fallback.runner import load_fallback  # imports transformers' modelling code, which is slow

        config, context = read_config(settings.folder, settings.max_model_len)
        _check_length(settings, context)
        return load_fallback(config, context, str(reason), _choose_device(settings), _fingerprint, progress)
    return build_runner(model, settings, progress, scheme=read_scheme(settings.folder))


def build_runner(
    stored: Architecture,
    settings: RunnerSettings,
    progress: Callable[[str], None],
    vocabulary: int | None = None,
    scheme: Scheme | None = None,
) -> ModelRunner:
    """A draft model is given the `vocabulary` of the model that it serves, whose tables may be padded otherwise."""
    model = dataclasses.replace(stored, vocabulary=vocabulary or stored.vocabulary)
    _check_length(settings, model.context)
    settings = _choose_device(settings)
    drafter = _load_draft_model(model, settings, progress) if settings.draft_folder else None
    backend = _make_backend(model, settings, progress)
    checkpoint, narrow = _open_checkpoint(stored, scheme, settings, backend.device, progress)
    decoder, *copies = load_decoders(
        model,
        Reader(stored, checkpoint),
        backend,
        _choose_copies(model, settings, narrow),
        settings.threads or 1,
        progress,
    )
    checkpoint.check_all_read()
    host.return_freed_memory()
    capacity = _fit_capacity(model, settings, backend, decoder.forward)
    info = RunnerInfo(
        device=backend.description,
        backend=settings.backend,
        vocabulary=model.vocabulary,
        context=capacity.context,
        model_context=model.context,
        kv_tokens=capacity.pages // len(capacity.windows) * PAGE_TOKENS,
        fingerprint=_fingerprint(model, settings.backend, backend.arithmetic, settings.quantization, settings.kv_bits),
    )
    runner = ModelRunner(backend, decoder.forward, capacity, info)
    runner.speculation = Speculation(
        ngram=settings.speculation in ("auto", "ngram"),
        self_runner=runner.as_drafter(copies[0].forward) if copies else None,
        draft_runner=drafter,
    )
    return runner


def _open_checkpoint(
    model: Architecture,
    scheme: Scheme | None,
    settings: RunnerSettings,
    device: torch.device,
    progress: Callable[[str], None],
) -> tuple[Checkpoint, Mapping[str, int]]:
    """The checkpoint, and how many of its weights stay in each narrow format."""
    dummy = settings.load_format == "dummy"
    if not scheme:
        return RandomCheckpoint(device) if dummy else SafetensorsCheckpoint(settings.folder, device, model.layout), {}
    if settings.quantization or dummy:
        flag = "--load-format dummy" if dummy else "--quantization"
        raise StartupError(f"{flag} cannot be used with a checkpoint that is already quantised")
    checkpoint = QuantizedCheckpoint(settings.folder, device, model, scheme, KERNELS[settings.backend])
    if notice := checkpoint.notice():
        progress(notice)
    return checkpoint, checkpoint.narrow


def _choose_copies(model: Architecture, settings: RunnerSettings, narrow: Mapping[str, int]) -> list[str | None]:
    """How the model is quantised and then, if it is to draft for itself, how its copy is."""
    scheme = settings.quantization
    if scheme == "fp8" and settings.backend == "cpu":
        raise StartupError("--quantization fp8 needs a GPU that has it; on a CPU use int8")
    if settings.speculation == "self" and scheme == "int4":
        raise StartupError("--speculation self drafts with a 4-bit copy, so it cannot help with --quantization int4")
    if settings.speculation == "self" and narrow:
        raise StartupError("--speculation self cannot be used with a checkpoint that is already quantised")
    weights, copy = (int(model.parameters * BYTES_PER_WEIGHT[name]) for name in (scheme, "int4"))
    weights -= int(sum(count * (BYTES_PER_WEIGHT[None] - BYTES_PER_WEIGHT[kind]) for kind, count in narrow.items()))
    # Only a CPU gains enough by default, and only if the copy is much smaller than the model and leaves room to spare.
    pays = (
        settings.backend == "cpu" and not scheme and not settings.draft_folder and 2 * weights + copy < host.memory()[1]
    )
    drafts = settings.speculation == "self" or (settings.speculation == "auto" and pays and not narrow)
    if settings.device == "cpu":
        host.require_memory(weights + drafts * copy, "the weights")
    return [scheme, "int4"] if drafts else [scheme]


def _load_draft_model(served: Architecture, settings: RunnerSettings, progress: Callable[[str], None]) -> ModelRunner:
    assert settings.draft_folder
    if settings.speculation == "off":
        raise StartupError("--draft-model cannot be used with --speculation off")
    try:
        model = read_architecture(settings.draft_folder, None)
    except NotTuned as reason:
        raise StartupError(f"this --draft-model would need the slow path: {reason}") from reason
    context = min(model.context, settings.max_model_len or served.context, DRAFT_KV_TOKENS)
    scheme = read_scheme(settings.draft_folder)
    draft_settings = replace(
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
    return build_runner(
        model, draft_settings, lambda line: progress(f"Draft model: {line}"), served.vocabulary, scheme
    ).as_drafter()


def _check_length(settings: RunnerSettings, limit: int) -> None:
    if (settings.max_model_len or 0) > limit:
        raise StartupError(f"--max-model-len is {settings.max_model_len}, but the model's limit is {limit}")


def _choose_device(settings: RunnerSettings) -> RunnerSettings:
    device, backend = settings.device, settings.backend
    if device == "auto":
        device = "cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        raise StartupError(f"--device cuda was given, but torch {torch.__version__} finds no GPU")
    if device == "cuda" and backend == "cpu":
        raise StartupError("--backend cpu cannot run on --device cuda")
    if backend == "auto":
        backend = "triton" if device == "cuda" else "cpu"
    if (device, backend) == ("cuda", "triton") and (torch.version.hip or torch.cuda.get_device_capability() < (8, 0)):
        raise StartupError(
            "the GPU kernels need an NVIDIA card of the Ampere generation or later, "
            f"not {torch.cuda.get_device_name()}; use --device cpu, or the slow --backend torch"
        )
    return replace(settings, device=device, backend=backend, threads=settings.threads or host.allowed_cores())


def _make_backend(model: Architecture, settings: RunnerSettings, progress: Callable[[str], None]) -> Backend[Any, Any]:
    # Imported late: each brings its own compiler, which takes time to load and may not be installed.
    if settings.backend == "cpu":
        progress("Preparing kernels (the first start on a processor compiles them)")
        from model_runner.cpu.backend import CpuBackend

        return CpuBackend(model, settings)
    if settings.backend == "triton":
        from model_runner.gpu.backend import TritonBackend

        return TritonBackend(model, settings, progress)
    from model_runner.reference.backend import TorchBackend

    return TorchBackend(model, settings)


def _fit_capacity(
    model: Architecture, settings: RunnerSettings, backend: Backend[Any, Any], forward: Callable[[], None]
) -> Capacity:
    preferred, groups = backend.preferred_capacity(), len(model.windows)
    step_tokens = settings.max_num_batched_tokens or max(preferred.step_tokens, settings.max_num_seqs or 0)
    slots = min(settings.max_num_seqs or preferred.slots, step_tokens)
    capacity = replace(
        preferred,
        slots=slots,
        context=settings.max_model_len or model.context,
        step_tokens=step_tokens,
        step_outputs=max(slots, min(preferred.step_outputs, step_tokens)),
        windows=model.windows,
    )
    asked = settings.kv_cache_tokens
    fitting = max(0, backend.affordable_pages(forward, capacity, asked is not None)) // groups * PAGE_TOKENS
    tokens = asked or fitting
    if fitting < max(tokens, PAGE_TOKENS):
        raise StartupError(f"too little memory: after the weights, there is room for only {fitting} tokens of KV cache")
    if tokens < (settings.max_model_len or 0):
        raise StartupError(f"--max-model-len is {settings.max_model_len}, but the KV cache holds only {tokens} tokens")
    return replace(capacity, pages=groups * -(-tokens // PAGE_TOKENS), context=min(capacity.context, tokens))


def _fingerprint(*causes: object) -> str:
    digest = hashlib.sha256(repr((*causes, version("torch"))).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]
