"""What a runner is started with. Free of torch, so that the HTTP process can import it."""

from typing import Literal

from msgspec import Struct


class StartupError(Exception):
    """A reason not to start that the user can act on. Its message is one line, shown with no traceback."""


class RunnerSettings(Struct, frozen=True):
    """The flags of the same names. None leaves the choice to the runner."""

    folder: str
    device: Literal["auto", "cpu", "cuda"] = "auto"
    backend: Literal["auto", "cpu", "triton", "torch"] = "auto"
    load_format: Literal["auto", "dummy"] = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    threads: int | None = None
    quantization: Literal["int8", "int4", "fp8"] | None = None
    kv_cache_dtype: Literal["auto", "int8", "int4"] = "auto"
    speculation: Literal["auto", "off", "ngram", "self"] = "auto"
    draft_folder: str | None = None

    @property
    def kv_bits(self) -> int:
        return {"auto": 16, "int8": 8, "int4": 4}[self.kv_cache_dtype]


class RunnerInfo(Struct, frozen=True):
    """What a loaded runner says about itself."""

    device: str  # such as "cpu (2 threads, avx2)"
    backend: str
    vocabulary: int  # token ids run from 0 to below this
    context: int
    model_context: int  # more than `context` when a flag or the KV pool cut it short
    kv_tokens: int
    fingerprint: str  # changes with anything in the runner that an answer's bits depend on


class NotTuned(StartupError):
    """The decoder cannot compute this model, though transformers may."""
