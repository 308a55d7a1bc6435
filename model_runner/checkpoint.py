"""Where weights come from. Tensors are read one at a time, so that memory peaks near one packed copy."""

import json
import zlib
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from model_runner.settings import StartupError


class Checkpoint(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor:
        """The tensor on the back end's device, in the type that it was stored in."""


class SafetensorsCheckpoint:
    def __init__(self, folder: str, device: torch.device) -> None:
        self._device = device
        self._files: dict[str, Any] = {}
        for path in _weight_files(Path(folder)):
            try:
                # Read rather than mapped: mapped pages would stay resident beside the packed copy.
                file = safe_open(path, framework="pt", backend="pread")
            except (OSError, SafetensorError) as error:
                raise StartupError(f"the weights file {path.name} is missing, cut short or damaged: {error}") from error
            self._files.update(dict.fromkeys(file.keys(), file))

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise StartupError(f"the checkpoint has no tensor {name}")
        tensor: Tensor = self._files[name].get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(f"{name} has the shape {tuple(tensor.shape)}, but config.json implies {shape}")
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise StartupError(f"{name} is stored as {tensor.dtype}; only bfloat16, float16 and float32 are supported")
        return tensor.to(self._device)


class RandomCheckpoint:
    """The same random weights at every start, for measuring speed without a download."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __contains__(self, name: str) -> bool:
        return not name.endswith(".bias")

    def read(self, name: str, *shape: int) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        mean, spread = (1.0, 0.1) if len(shape) == 1 else (0.0, shape[-1] ** -0.5)
        return torch.empty(shape, device=self._device).normal_(mean, spread, generator=generator).bfloat16()


def _weight_files(folder: Path) -> list[Path]:
    index, single = folder / "model.safetensors.index.json", folder / "model.safetensors"
    if single.exists():
        return [single]
    if not index.exists():
        raise StartupError(f"{folder} has no model.safetensors; pickled and GGUF checkpoints are not supported")
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError) as error:
        raise StartupError(f"{index.name} is damaged: {error}") from error
