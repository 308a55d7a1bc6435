"""Which packed copies of the weights are made: the model's, and perhaps a low-bit one to draft with."""

from collections.abc import Mapping

from model_runner import host
from model_runner.architecture import Architecture
from model_runner.cpu.layout import FLOAT_BITS
from model_runner.devices import require_gpu_memory
from model_runner.rounding import DRAFTING
from model_runner.settings import RunnerSettings, StartupError

BYTES_PER_WEIGHT = {None: 2, "fp8": 1, "int8": 8.5 / 8, "int4": 5 / 8, DRAFTING: 4.5 / 8}
CPU_BFLOAT16_BYTES = FLOAT_BITS / 8


def choose_copies(
    model: Architecture, settings: RunnerSettings, narrow: Mapping[str, int], bfloat16: bool = False
) -> list[str | None]:
    """How the model is quantised and then, if it is to draft for itself, how its copy is."""
    scheme = settings.quantization
    if scheme == "fp8" and settings.backend == "cpu":
        raise StartupError("--quantization fp8 needs a GPU that has it; on a CPU use int8")
    if settings.speculation == "self" and scheme == "int4":
        raise StartupError("--speculation self drafts with a 4-bit copy, so it cannot help with --quantization int4")
    if settings.speculation == "self" and narrow:
        raise StartupError("--speculation self cannot be used with a checkpoint that is already quantised")
    copy_scheme = DRAFTING if settings.backend == "cpu" else "int4"
    weights, copy = (int(model.parameters * BYTES_PER_WEIGHT[name]) for name in (scheme, copy_scheme))
    weights -= int(sum(count * (BYTES_PER_WEIGHT[None] - BYTES_PER_WEIGHT[kind]) for kind, count in narrow.items()))
    if bfloat16 and settings.backend == "cpu" and not scheme:
        weights = int(model.parameters * CPU_BFLOAT16_BYTES)
    # Only a CPU gains enough by default, and only if the copy is much smaller than the model and leaves room to spare.
    pays = (
        settings.backend == "cpu" and not scheme and not settings.draft_folder and 2 * weights + copy < host.memory()[1]
    )
    drafts = settings.speculation == "self" or (settings.speculation == "auto" and pays and not narrow)
    if settings.backend == "torch":
        weights = copy = 4 * model.parameters  # it widens every format to float32
    head = 2 * model.vocabulary * model.hidden  # is held as it was read until all layers are packed
    require = host.require_memory if settings.device == "cpu" else require_gpu_memory
    require(weights + drafts * copy + head, "the weights")
    return [scheme, copy_scheme] if drafts else [scheme]
