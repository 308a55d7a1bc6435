"""Decides from the files' headers which layers stay narrow, so that memory is known before any is filled."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection

import torch
from torch import Tensor

from model_runner.architecture import Architecture
from model_runner.checkpoint import SafetensorsCheckpoint, check_shape
from model_runner.quantized.layouts import LayerLayout, find_layout
from model_runner.quantized.scheme import Scheme
from model_runner.rounding import GROUPS
from model_runner.weights import Weights

MATRIX = re.compile(r"(.*(?:_proj|\.gate|embed_tokens|lm_head))\.(?:weight|qweight|weight_packed)")
# Activations, keys and values are not rounded as the checkpoint's maker planned, so their scales have no use.
UNUSED = re.compile(r"\.((input|output|activation|q|k|v|kv|prob)_(scale|scale_ub|zero_point)|weight_shape)$")


class QuantizedCheckpoint:
    all_bfloat16 = False

    def __init__(
        self, folder: str, device: torch.device, model: Architecture, scheme: Scheme, kinds: Collection[str]
    ) -> None:
        """`kinds` are those of int4, int8 and fp8 that the back end has kernels for."""
        self._files = files = SafetensorsCheckpoint(folder, device, model.layout)
        names = sorted({match[1] for match in map(MATRIX.fullmatch, files.unread()) if match})
        found = {name: find_layout(files, name, _inputs(model, name), scheme) for name in names}
        self._layouts = {name: layout for name, layout in found.items() if layout}
        forms = defaultdict(set)
        for name, layout in found.items():
            forms[_packed_with(name)].add(layout and (layout.kind, layout.group, layout.act_order))

        self._widened: dict[str, str] = {}  # and why
        self.narrow: Counter[str] = Counter()  # how many weights are kept as each kind
        for name, layout in self._layouts.items():
            if reason := _reason_to_widen(name, layout, kinds, mixed=len(forms[_packed_with(name)]) > 1):
                self._widened[name] = reason
            elif not (name == "lm_head" and model.tied_embeddings):  # `parameters` counts one table, as wide
                self.narrow[layout.kind] += layout.outputs * layout.inputs

    def notice(self) -> str | None:
        if not self._widened:
            return None
        return (
            f"Widening {len(self._widened)} of {len(self._layouts)} quantised layers to 16 bits, which costs memory "
            f"and speed: this back end has no kernels for {' or '.join(sorted(set(self._widened.values())))}"
        )

    def __contains__(self, name: str) -> bool:
        return name in self._files or name.removesuffix(".weight") in self._layouts

    def read(self, name: str, *shape: int) -> Tensor:
        return self._files.read(name, *shape)

    def matrix(self, name: str, outputs: int, inputs: int) -> Weights:
        if name not in self._layouts:
            return self._files.matrix(name, outputs, inputs)
        weights = self._layouts[name].read()
        check_shape(name, tuple(weights.values.shape), (outputs, inputs))
        return Weights(weights.widened()) if name in self._widened else weights

    def check_all_read(self) -> None:
        self._files.check_all_read(excused=self._has_no_effect)

    def _has_no_effect(self, name: str) -> bool:
        if layout := self._layouts.get(name.removesuffix(".bias")):
            return not self.read(name, layout.outputs).any()  # AutoGPTQ stores zeros where the model has no bias
        return bool(UNUSED.search(name))


def _inputs(model: Architecture, name: str) -> int:
    if name.endswith("down_proj"):
        return model.mixture.intermediate if model.mixture and ".experts." in name else model.intermediate
    return model.heads * model.head_size if name.endswith("o_proj") else model.hidden


def _packed_with(name: str) -> str:
    """The same for all the layers that a back end joins in one matrix."""
    return re.sub(r"(?<=experts\.)\d+|\b([qkv]|gate|up)(?=_proj)", "", name)


def _reason_to_widen(name: str, layout: LayerLayout, kinds: Collection[str], mixed: bool) -> str | None:
    if layout.kind not in kinds:
        return layout.kind
    if layout.act_order:
        return "act-order groups"
    if layout.group < layout.inputs and layout.group % GROUPS[layout.bits]:
        return f"{layout.kind} in groups of {layout.group}"
    if name.endswith(("embed_tokens", ".gate")):
        return "quantised embeddings and routers"
    return "joined layers of different formats" if mixed else None
