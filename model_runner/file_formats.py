"""Names the formats of weights that we do not read. Free of torch, so that the HTTP process can import it."""

from collections.abc import Iterable
from pathlib import PurePath

from model_runner.settings import StartupError


def refuse_other_formats(files: Iterable[str | PurePath]) -> None:
    suffixes = {PurePath(file).suffix for file in files}
    if ".safetensors" in suffixes:
        return
    if ".gguf" in suffixes:
        raise StartupError("GGUF checkpoints are not supported; use the model's safetensors checkpoint")
    if suffixes & {".bin", ".pt", ".pth"}:
        raise StartupError("the weights are only pickled, and a pickle can run code; convert them to safetensors")
