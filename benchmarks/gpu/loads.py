"""The loads of the GPU benchmark, and the least time in which a card could do each."""

import random
from dataclasses import dataclass

from model_runner.architecture import Architecture


@dataclass(frozen=True)
class Load:
    """Requests with distinct prompts, all sent at once."""

    streams: int
    read: int
    written: int
    sampled: bool = False
    decoding_only: bool = False  # whether the clock starts at the first token

    def show(self, name: str, rate: float, remark: str) -> None:
        notes = ", top-k and top-p" * self.sampled + ", after the prompt" * self.decoding_only
        load = f"{self.streams} x ({self.read} in, {self.written} out){notes}"
        print(f"{name:<16}{load:<42}{rate:8,.0f} tokens/s  {remark}".rstrip(), flush=True)

    def prompts(self, vocabulary: int) -> list[list[int]]:
        rng = random.Random(repr(self))
        return [rng.choices(range(2, vocabulary), k=self.read) for _ in range(self.streams)]

    def limit(self, model: Architecture, bandwidth: float, peak: float, weight_size: float) -> float:
        """Output tokens a second. Arithmetic may hide the reading of weights, but not that of keys and values."""
        layers, head = len(model.layers), model.vocabulary * model.hidden
        body = model.active_parameters - head
        flops = 2 * self.written * (body + head)
        if not self.decoding_only:
            flops += 2 * self.read * (body + self.read * layers * model.heads * model.head_size)
        weight_bytes = weight_size * self.written * (body + head)
        kv_bytes = self.written * (self.read + self.written / 2) * 4 * layers * model.kv_heads * model.head_size
        seconds = max(self.streams * flops / peak, weight_bytes / bandwidth) + self.streams * kv_bytes / bandwidth
        return self.streams * self.written / seconds


SINGLE, FEW, SHORT, LONG = Load(1, 128, 256), Load(32, 128, 128), Load(1024, 128, 128), Load(128, 2048, 128)
LOADS = (SINGLE, Load(1, 128, 256, sampled=True), Load(1, 32768, 64, decoding_only=True), FEW, SHORT, LONG)
QUANTIZED_LOADS = (SINGLE, FEW)
PEER_LOADS = (SINGLE, SHORT, LONG)
HTTP_LOAD = Load(256, 128, 400)
