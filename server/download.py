"""Finds a model's folder, downloading only the files that are needed."""

import json
import sys
from contextlib import suppress
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, snapshot_download

from model_runner.file_formats import refuse_other_formats
from model_runner.settings import StartupError

LONGEST_WAIT_SECONDS = 86400
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
VOCABULARIES = ["tokenizer.json", "tokenizer.model", "vocab.json"]
SMALL_FILES = [
    *VOCABULARIES,
    WEIGHTS_INDEX,
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
]


def find_model(model: str, revision: str | None, with_weights: bool) -> Path:
    folder = Path(model).expanduser()
    if folder.is_dir():
        if with_weights:
            refuse_other_formats(folder.iterdir())
        _require(model, folder, "config.json")
        _require(model, folder, *VOCABULARIES)
        return folder
    if folder.exists():
        refuse_other_formats([folder])
        raise StartupError(f"{model} is a file; give the folder that holds config.json and the safetensors files")
    # Users of a mirror set these to decades, to mean no limit. The HTTP library overflows past 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_WAIT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, LONGEST_WAIT_SECONDS)
    try:
        with suppress(errors.LocalEntryNotFoundError, StartupError):
            return _snapshot(model, revision, with_weights, cached_only=True)
        if with_weights:
            refuse_other_formats(HfApi().list_repo_files(model, revision=revision))
        print(f"Downloading {model}", file=sys.stderr)
        return _snapshot(model, revision, with_weights, cached_only=False)
    except errors.GatedRepoError as error:
        raise StartupError(f"{model} is gated: ask for access on its Hugging Face page, then set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"{model} has no revision {revision}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartupError(
            f"{model} is neither a folder nor a model on Hugging Face (a private model needs HF_TOKEN)"
        ) from error
    except StartupError:
        raise
    except Exception as error:  # the hub client, its HTTP library and its transfer library share no other base
        raise StartupError(f"{model} is not a folder, and downloading it failed: {error.__cause__ or error}") from error


def _snapshot(model: str, revision: str | None, with_weights: bool, cached_only: bool) -> Path:
    folder = Path(snapshot_download(model, revision=revision, allow_patterns=SMALL_FILES, local_files_only=cached_only))
    _require(model, folder, "config.json")
    _require(model, folder, *VOCABULARIES)
    if with_weights:
        weights = _weight_files(folder)
        # The folder is named after its commit, so the weights match the config even if the branch has just moved.
        snapshot_download(model, revision=folder.name, allow_patterns=weights, local_files_only=cached_only)
        for name in weights:
            _require(model, folder, name)
    return folder


def _weight_files(folder: Path) -> list[str]:
    index = folder / WEIGHTS_INDEX
    if not index.exists():
        return [WEIGHTS]
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError) as error:
        raise StartupError(f"{index} is not a safetensors index: {error}") from error


def _require(model: str, folder: Path, *alternatives: str) -> None:
    if not any((folder / name).exists() for name in alternatives):
        raise StartupError(f"{model} has no {alternatives[0]}; only transformers models in safetensors can be served")
