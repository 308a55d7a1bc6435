"""Every flag, defined once. The command line, the TOKENMILL_ variables and the help all come from here."""

import re
from typing import Annotated, Literal

from pydantic import Field, FilePath, PositiveInt, field_validator
from pydantic_settings import BaseSettings, CliPositionalArg, NoDecode, SettingsConfigDict

from model_runner.settings import RunnerSettings, StartupError


def _unwrapped(text: str, opening: str, closing: str) -> str:
    """Only a pair is taken off: a key may itself start or end with one of the two."""
    text = text.strip()
    return text[1:-1] if text.startswith(opening) and text.endswith(closing) else text


class Settings(BaseSettings):
    """Serve a model over an OpenAI-compatible API. Each flag is also a variable, such as TOKENMILL_MAX_MODEL_LEN."""

    model_config = SettingsConfigDict(
        env_prefix="TOKENMILL_",
        env_ignore_empty=True,
        cli_prog_name="tokenmill serve",
        cli_kebab_case=True,
        cli_hide_none_type=True,
        cli_implicit_flags="toggle",
    )

    model: CliPositionalArg[str] = Field(description="a Hugging Face model id, or a folder")
    host: str = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="the port to listen on; 0 takes a free one")
    served_model_name: str | None = Field(None, description="the model's name in the API, if not MODEL")
    revision: str | None = Field(None, description="the branch, tag or commit to download")
    chat_template: FilePath | None = Field(None, description="a Jinja file to use in place of the model's template")
    draft_model: str | None = Field(None, description="a smaller model with the same tokenizer, to draft tokens")

    api_key: Annotated[list[str], NoDecode] = Field([], repr=False, description="a key to accept; repeat for more")
    api_key_file: FilePath | None = Field(None, description="a file with a key on each line")
    no_auth: bool = Field(False, description="let anyone who can reach the address call it with no key")
    allowed_origins: Annotated[list[str], NoDecode] = Field([], description="other sites whose pages may call, or *")
    max_queued_requests: PositiveInt = Field(2048, description="how many may wait before more get 429")
    drain_seconds: float = Field(120, ge=0, description="how long open requests may go on after SIGTERM")
    stall_seconds: float = Field(300, gt=0, description="exit if the engine makes no progress for this long")
    sse_ping_seconds: float | None = Field(None, gt=0, description="write a comment into a stream silent for this long")
    log_format: Literal["text", "json"] = Field("text", description="of the line written for each request")

    # Each of these goes to the field of the same name in RunnerSettings.
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto takes the fastest present")
    backend: Literal["auto", "cpu", "triton", "torch"] = Field("auto", description="torch is the slow reference")
    load_format: Literal["auto", "dummy"] = Field("auto", description="dummy makes random weights")
    max_model_len: PositiveInt | None = Field(None, description="the most tokens in a prompt and its reply together")
    max_num_seqs: PositiveInt | None = Field(None, description="the most sequences that run at once")
    max_num_batched_tokens: PositiveInt | None = Field(None, description="the most tokens computed in one step")
    kv_cache_tokens: PositiveInt | None = Field(None, description="the size of the KV pool, if not what fits")
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1, description="the share of the GPU's memory to use")
    threads: PositiveInt | None = Field(None, description="threads for CPU kernels, if not one for each core allowed")
    quantization: Literal["int8", "int4", "fp8"] | None = Field(None, description="quantise the weights as they load")
    kv_cache_dtype: Literal["auto", "int8", "int4"] = Field("auto", description="auto keeps 16 bits")
    speculation: Literal["auto", "off", "ngram", "self"] = Field("auto", description="where drafted tokens come from")

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, port: object) -> object:
        """Kubernetes sets TOKENMILL_PORT to an address in every pod beside a service named tokenmill."""
        return cls.model_fields["port"].default if str(port).startswith("tcp://") else port

    @field_validator("api_key", "allowed_origins", mode="before")
    @classmethod
    def _split_list(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        return [_unwrapped(item, '"', '"') for item in _unwrapped(value, "[", "]").split(",")]

    @field_validator("allowed_origins")
    @classmethod
    def _spell_as_browsers_do(cls, origins: list[str]) -> list[str]:
        origins = [
            re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", each.lower().rstrip("/")) for each in origins
        ]
        if not all(re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+", origin) for origin in origins):
            raise ValueError("an origin is a scheme and a host with no path, such as https://app.example.com")
        return origins

    def keys(self) -> list[str]:
        """Those of the flag and then those of the file. No message may show one."""
        keys = self.api_key
        if self.api_key_file:
            try:
                lines = [line.strip() for line in self.api_key_file.read_text("utf-8-sig", "replace").splitlines()]
            except OSError as error:
                raise StartupError(f"cannot read --api-key-file: {error}") from error
            if not (listed := [line for line in lines if line and not line.startswith("#")]):
                raise StartupError(f"{self.api_key_file} holds no key")
            keys = keys + listed
        if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
            raise StartupError("an API key must be printable ASCII with no spaces, and not empty")
        return list(dict.fromkeys(keys))

    def for_runner(self, folder: str, draft_folder: str | None) -> RunnerSettings:
        flags = self.model_dump(include=set(RunnerSettings.__struct_fields__))
        return RunnerSettings(folder=folder, draft_folder=draft_folder, **flags)
