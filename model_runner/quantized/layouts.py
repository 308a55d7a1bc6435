"""How each format lays out one quantised layer. Making a layout reads little; `read` unpacks the codes."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from model_runner.checkpoint import SafetensorsCheckpoint
from model_runner.quantized.scheme import Scheme
from model_runner.settings import StartupError
from model_runner.weights import Weights

AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight neighbouring outputs lies
SCALE_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float8_e8m0fnu)


class LayerLayout(ABC):
    kind: str  # int4, int8 or fp8

    def __init__(self, files: SafetensorsCheckpoint, name: str, inputs: int, scheme: Scheme) -> None:
        self._files, self._name, self.inputs, self._scheme = files, name, inputs, scheme
        self.outputs, self.kind, (self._rows, self._groups) = self._describe()
        self.bits = int(self.kind[-1])
        self._height, self.group = self._find_block()
        order = self._group_of_each_input()
        self.act_order = order is not None and not torch.equal(order, torch.arange(inputs).to(order) // self.group)

    @abstractmethod
    def _describe(self) -> tuple[int, str, tuple[int, int]]:
        """The number of outputs, the kind, and how many scales there are along the outputs and the inputs."""

    @abstractmethod
    def _unpack(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Values, scales and zeros, each with the outputs first."""

    def read(self) -> Weights:
        values, *grids = self._unpack()
        scales, zeros = (
            None if grid is None else grid.float().repeat_interleave(self._height, 0)[: self.outputs] for grid in grids
        )
        units = None if scales is None or self._groups > 1 else scales[:, 0].where(scales[:, 0] != 0, 1)
        weights = Weights(values, None, scales, zeros, self.bits, self.group, units)
        if not self.act_order:
            return weights
        order = self._group_of_each_input()
        assert scales is not None and order is not None
        if order.min() < 0 or order.max() >= self._groups:
            raise StartupError(f"the g_idx of {self._name} names a group that has no scale")
        return replace(weights, scales=scales[:, order], zeros=None if zeros is None else zeros[:, order], group=1)

    def _find_block(self) -> tuple[int, int]:
        fitting = {
            (min(height, self.outputs), min(width, self.inputs))
            for height, width in [*self._scheme.blocks, (1, self.inputs), (self.outputs, self.inputs)]
            if (-(-self.outputs // height), -(-self.inputs // width)) == (self._rows, self._groups)
        }
        if len(fitting) != 1:
            raise StartupError(
                f"{self._name} has {self._rows} by {self._groups} scales, which fit "
                f"{'more than one' if fitting else 'none'} of the group or block sizes that config.json implies"
            )
        return fitting.pop()

    def _group_of_each_input(self) -> Tensor | None:
        for part in filter(self._has, ("g_idx", "weight_g_idx")):
            order = self._read(part, (self.inputs,), torch.int32, torch.int64)
            return None if (order == -1).all() else order  # compressed-tensors' mark for one never filled in
        return None

    def _has(self, part: str) -> bool:
        return f"{self._name}.{part}" in self._files

    def _grid(self, part: str) -> tuple[int, int]:
        """A tensor's shape, taking a scalar or a vector as one column."""
        rows, columns, *_ = *self._files.describe(f"{self._name}.{part}")[0], 1, 1
        return rows, columns

    def _read(self, part: str, shape: tuple[int, ...], *types: torch.dtype) -> Tensor:
        return self._files.read(f"{self._name}.{part}", *shape, types=types)

    def _read_grid(self, part: str, *types: torch.dtype) -> Tensor:
        grid = self._rows, self._groups
        shape = self._files.describe(f"{self._name}.{part}")[0] if self._grid(part) == grid else grid
        return self._read(part, shape[:2], *types).view(grid)

    def _words(self, count: int) -> int:
        return -(-count * self.bits // 32)

    def _kind_in(self, words: int) -> str:
        """Layers of one checkpoint may differ in bits. Any other width fails the check of shapes."""
        return "int8" if words == -(-self.inputs // 4) else "int4"

    def _codes(self, words: Tensor, count: int) -> Tensor:
        """The first `count` codes in each row of words, which hold them lowest bits first."""
        codes = words.flatten().view(torch.uint8).view(len(words), -1)
        return (torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1) if self.bits == 4 else codes)[:, :count]


class Gptq(LayerLayout):
    def _describe(self) -> tuple[int, str, tuple[int, int]]:
        words, outputs = self._grid("qweight")
        return outputs, self._kind_in(words), (outputs, self._grid("scales")[0])

    def _unpack(self) -> tuple[Tensor, Tensor, Tensor | None]:
        values = self._read("qweight", (self._words(self.inputs), self.outputs), torch.int32)
        zeros = self._read("qzeros", (self._groups, self._words(self.outputs)), torch.int32)
        if self._scheme.method == "gptq":
            # Each is stored less one. GPTQModel subtracts by the word, so that a zero of 0 borrows from the next.
            zeros = zeros + (0x11111111 if self.bits == 4 else 0x01010101)
        scales = self._read("scales", (self._groups, self.outputs), *SCALE_TYPES)
        return self._codes(values.T, self.inputs), scales.T, self._codes(zeros, self.outputs).T


class Awq(LayerLayout):
    def _describe(self) -> tuple[int, str, tuple[int, int]]:
        groups, outputs = self._grid("scales")
        return outputs, "int4", (outputs, groups)

    def _unpack(self) -> tuple[Tensor, Tensor, Tensor | None]:
        def codes(part: str, rows: int) -> Tensor:
            words = self._read(part, (rows, self._words(self.outputs)), torch.int32)
            by_output = self._codes(words.T, 8 * rows).view(-1, rows, 8).transpose(1, 2)
            return by_output[:, AWQ_PLACES].flatten(0, 1)[: self.outputs]

        scales = self._read("scales", (self._groups, self.outputs), *SCALE_TYPES)
        return codes("qweight", self.inputs), scales.T, codes("qzeros", self._groups)


class Integers(LayerLayout):
    """compressed-tensors' signed integers: a byte each, or shifted to start at 0 and packed in words."""

    def _describe(self) -> tuple[int, str, tuple[int, int]]:
        if self._has("weight_packed"):
            outputs, words = self._grid("weight_packed")
            return outputs, self._kind_in(words), self._grid("weight_scale")
        outputs, kind = self._grid("weight")[0], "int8"
        if self._scheme.int4_in_bytes:
            values = self._read("weight", (outputs, self.inputs), torch.int8)
            kind = "int4" if values.min() >= -8 and values.max() < 8 else "int8"
        return outputs, kind, self._grid("weight_scale")

    def _unpack(self) -> tuple[Tensor, Tensor, Tensor | None]:
        middle, zeros = 2 ** (self.bits - 1), "weight_zero_point"
        if self._has("weight_packed"):
            words = self._read("weight_packed", (self.outputs, self._words(self.inputs)), torch.int32)
            values = self._codes(words, self.inputs)
        else:
            values = self._read("weight", (self.outputs, self.inputs), torch.int8).view(torch.uint8) + middle  # wraps
        scales = self._read_grid("weight_scale", *SCALE_TYPES)
        if not self._has(zeros):
            return values, scales, torch.full(scales.shape, middle, device=scales.device)
        if self._files.describe(f"{self._name}.{zeros}")[1] != "I32":
            return values, scales, self._read_grid(zeros, torch.int8).float() + middle
        words = self._read(zeros, (self._words(self._rows), self._groups), torch.int32)
        return values, scales, self._codes(words.T, self._rows).T


class Floats(LayerLayout):
    def _describe(self) -> tuple[int, str, tuple[int, int]]:
        # Despite its name, weight_scale_inv multiplies too.
        self._scales = "weight_scale_inv" if self._has("weight_scale_inv") else "weight_scale"
        return self._grid("weight")[0], "fp8", self._grid(self._scales)

    def _unpack(self) -> tuple[Tensor, Tensor, Tensor | None]:
        zeros = "weight_zero_point"
        if self._has(zeros) and self._read_grid(zeros, torch.float8_e4m3fn, torch.int8).float().any():
            raise StartupError(f"FP8 weights with zero points are not supported, and {self._name} has them")
        values = self._read("weight", (self.outputs, self.inputs), torch.float8_e4m3fn)
        return values, self._read_grid(self._scales, *SCALE_TYPES), None


def find_layout(files: SafetensorsCheckpoint, name: str, inputs: int, scheme: Scheme) -> LayerLayout | None:
    """None for a layer that is not quantised, or not in a way that the scheme's method has."""
    layout: type[LayerLayout] | None = None
    stored = files.describe(f"{name}.weight")[1] if f"{name}.weight" in files else ""
    if scheme.method in ("awq", "gptq", "gptq_v2"):
        layout = None if f"{name}.qweight" not in files else Awq if scheme.method == "awq" else Gptq
    elif stored.startswith("F8"):
        layout = Floats
    elif scheme.method == "compressed-tensors" and (stored == "I8" or f"{name}.weight_packed" in files):
        layout = Integers
    return layout(files, name, inputs, scheme) if layout else None
