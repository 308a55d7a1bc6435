"""What the choice of kernels needs to know about a GPU."""

from dataclasses import dataclass

import torch
import triton

from model_runner.settings import StartupError


@dataclass(frozen=True)
class Card:
    name: str
    capability: int  # 80 for an A100, 90 for an H100, 0 for the interpreter
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one program may use

    @property
    def interpreted(self) -> bool:
        return self.capability == 0

    @property
    def copy_engine(self) -> bool:
        return self.capability >= 90

    @property
    def overlaps(self) -> bool:
        """Whether a kernel can start before its inputs are ready."""
        return self.capability >= 90

    @property
    def fp8(self) -> bool:
        return self.capability >= 89 or self.interpreted


def find_card(device: torch.device) -> Card:
    if (device.type == "cpu") != triton.knobs.runtime.interpret:
        raise StartupError("--backend triton needs TRITON_INTERPRET=1 on --device cpu, and needs it unset on a GPU")
    if device.type == "cpu":
        return Card("cpu (Triton's interpreter)", 0, multiprocessors=2, shared_bytes=1 << 20)
    try:
        driver = triton.runtime.driver.active  # builds a C module the first time
        limits = driver.utils.get_device_properties(driver.get_current_device())
    except Exception as error:
        raise StartupError(f"Triton cannot start; it needs a C compiler and Python's headers: {error}") from error
    gpu = torch.cuda.get_device_properties(device)
    return Card(gpu.name, 10 * gpu.major + gpu.minor, gpu.multi_processor_count, limits["max_shared_mem"])
