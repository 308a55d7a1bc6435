"""For runs that load the server more than the model: a tiny random Llama with a real tokenizer."""

import json
import shutil
from pathlib import Path

import aiohttp

from benchmarks.servers import tokenmill_command
from server.download import find_model

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def write_tiny(folder: Path) -> Path:
    """To be served with `--load-format dummy`."""
    for file in find_model(TOKENIZER, None, with_weights=False).glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | SIZES))
    return folder


def serve_command(model: str | None, empty_folder: Path, *flags: str) -> tuple[str, ...]:
    """Serves the model or, with none, the tiny one. It lacks only the port's number."""
    if model is None:
        model, flags = str(write_tiny(empty_folder)), (*flags, "--load-format=dummy")
    return tokenmill_command(model, *flags)


async def read_metrics(session: aiohttp.ClientSession, url: str) -> dict[str, float]:
    async with session.get(f"{url}/metrics") as response:
        samples = (line.rpartition(" ") for line in (await response.text()).splitlines() if not line.startswith("#"))
        return {name: float(value) for name, _, value in samples}
