"""Which device and back end serve a model."""

from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace

from model_runner import host
from model_runner.architecture import Architecture
from model_runner.backend import Backend
from model_runner.settings import RunnerSettings, StartupError
lazy from model_runner.cpu.backend import CpuBackend
lazy from model_runner.cpu.jit import CACHED
lazy from model_runner.gpu.backend import TritonBackend
lazy from model_runner.reference.backend import TorchBackend


def choose_device(settings: RunnerSettings) -> RunnerSettings:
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


def require_gpu_memory(needed: int, use: str) -> None:
    torch.cuda.empty_cache()
    if needed > (free := torch.cuda.mem_get_info()[0]):
        raise StartupError(
            f"too little GPU memory: {use} need {needed / 1e9:.1f} GB, "
            f"and {free / 1e9:.1f} GB is free on the {torch.cuda.get_device_name()}"
        )


def make_backend(model: Architecture, settings: RunnerSettings, progress: Callable[[str], None]) -> Backend[Any, Any]:
    # Imported lazily: each brings its own compiler, which takes time to load and may not be installed.
    if settings.backend == "cpu":
        progress("Preparing kernels (the first start on a processor compiles them)")
        if not CACHED:
            progress("Warning: every start will compile them, until XDG_CACHE_HOME names a folder that can be written")
        return CpuBackend(model, settings)
    if settings.backend == "triton":
        return TritonBackend(model, settings, progress)
    return TorchBackend(model, settings)
