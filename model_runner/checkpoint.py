"""Where weights come from. Tensors are read one at a time, so that memory peaks near one packed copy."""

import json
import re
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from model_runner.architecture import Layout
from model_runner.file_formats import refuse_other_formats
from model_runner.settings import StartupError
from model_runner.weights import Weights

DERIVED = r"rotary_emb\.inv_freq$"  # older checkpoints store what the config already says
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Checkpoint(Protocol):
    all_bfloat16: bool  # as to its matrices

    def __contains__(self, name: str) -> bool:
        """Whether there is a tensor that only some checkpoints of the model have."""

    def read(self, name: str, *shape: int) -> Tensor:
        """The tensor on the back end's device, in the type that it was stored in."""

    def matrix(self, name: str, outputs: int, inputs: int) -> Weights:
        """The weights of the layer of that name, without its bias."""

    def check_all_read(self) -> None:
        """A tensor left over means that the checkpoint is of another model than the one computed."""


class SafetensorsCheckpoint:
    def __init__(self, folder: str, device: torch.device, layout: Layout) -> None:
        self._device = device
        self._places: dict[str, tuple[Any, str]] = {}  # a file, and the name there
        self._unread: set[str] = set()
        for file in open_weights(folder):
            for stored in file.keys():  # noqa: SIM118 (a file is no mapping)
                name = stored
                for pattern, replacement in layout.renames:
                    name = re.sub(pattern, replacement, name)
                self._places[name] = file, stored
                if not any(re.search(pattern, stored) for pattern in (DERIVED, *layout.unused)):
                    self._unread.add(name)
        self.all_bfloat16 = all(kind == "BF16" or len(shape) < 2 for shape, kind in map(self.describe, self._unread))

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def unread(self) -> list[str]:
        return sorted(self._unread)

    def describe(self, name: str) -> tuple[tuple[int, ...], str]:
        """A tensor's shape, and safetensors' name for its type, from the header alone."""
        file, stored = self._find(name)
        header = file.get_slice(stored)
        return tuple(header.get_shape()), header.get_dtype()

    def read(self, name: str, *shape: int, types: Collection[torch.dtype] = FLOATS) -> Tensor:
        file, stored = self._find(name)
        self._unread.discard(name)
        tensor: Tensor = file.get_tensor(stored)
        check_shape(stored, tuple(tensor.shape), shape)
        if tensor.dtype not in types:
            raise StartupError(f"{stored} is stored as {tensor.dtype}; supported here: {', '.join(map(str, types))}")
        return tensor.to(self._device)

    def matrix(self, name: str, outputs: int, inputs: int) -> Weights:
        return Weights(self.read(f"{name}.weight", outputs, inputs))

    def check_all_read(self, excused: Callable[[str], bool] = lambda _: False) -> None:
        if left := [self._places[name][1] for name in self.unread() if not excused(name)]:
            raise StartupError(f"config.json has no use for the checkpoint's {some_of(left)}")

    def _find(self, name: str) -> tuple[Any, str]:
        if name not in self:
            raise StartupError(f"the checkpoint has no tensor {name}")
        return self._places[name]


class RandomCheckpoint:
    """The same random weights at every start, for measuring speed without a download."""

    all_bfloat16 = True

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, *shape: int) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        mean, spread = (1.0, 0.1) if len(shape) == 1 else (0.0, shape[-1] ** -0.5)
        return torch.empty(shape, device=self._device).normal_(mean, spread, generator=generator).bfloat16()

    def matrix(self, name: str, outputs: int, inputs: int) -> Weights:
        return Weights(self.read(f"{name}.weight", outputs, inputs))

    def check_all_read(self) -> None:
        pass


def open_weights(folder: str) -> list[Any]:
    files = []
    for path in _weight_files(Path(folder)):
        if not path.exists():
            raise StartupError(f"the weights file {path.name} is missing")
        try:
            # Read rather than mapped: mapped pages would stay resident beside the packed copy.
            files.append(safe_open(path, framework="pt", backend="pread"))
        except (OSError, SafetensorError) as error:
            raise StartupError(f"the weights file {path.name} is cut short or damaged: {error}") from error
    return files


def check_shape(name: str, stored: tuple[int, ...], implied: tuple[int, ...]) -> None:
    if stored != implied:
        raise StartupError(f"{name} has the shape {stored}, but config.json implies {implied}")


def some_of(names: Collection[str]) -> str:
    return f"tensor {min(names)}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _weight_files(folder: Path) -> list[Path]:
    index, single = folder / "model.safetensors.index.json", folder / "model.safetensors"
    if single.exists():
        return [single]
    if not index.exists():
        refuse_other_formats(folder.iterdir())
        raise StartupError(f"{folder} has no {single.name} or {index.name}")
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError) as error:
        raise StartupError(f"{index.name} is damaged: {error}") from error
