"""The server's settings. Flags beat `LORAMUX_*` variables, which beat the file."""

import dataclasses
import ipaddress
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from loramux.engine.settings import Dtype, EngineSettings, KernelBuild, Quantization
from loramux.errors import StartupError

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}"
DEFAULT_BASES = {"bert": "google-bert/bert-base-uncased", "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
LISTENER_VARIABLES = {
    f"LORAMUX_{name.upper()}": name for name in ("host", "http_port", "grpc_port", "metrics_port")
}

Name = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]
Port = Annotated[int, Field(ge=1, le=65535)]
Count = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Autoscaling(_Section):
    min: PositiveInt = 1
    max: PositiveInt
    target_requests: PositiveFloat = 64  # waiting plus running, for each replica
    upscale_seconds: Amount = 10
    downscale_seconds: Amount = 300

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self


class BaseConfig(_Section):
    """One base. A field left as None takes the default in `EngineSettings`."""

    model: Annotated[str, Field(min_length=1)]
    revision: str | None = None
    quantization: Quantization | None = None
    replicas: PositiveInt | Autoscaling = 1

    # What each replica reserves from Ray.
    cpus: Amount = 0
    gpus: Annotated[float, Field(ge=0, le=1)] | None = None  # None is an even share of the cluster's
    resources: dict[str, PositiveFloat] = {}

    device: Literal["auto", "cpu", "cuda"] = "auto"
    kernels: KernelBuild | None = None
    dtype: Dtype | None = None
    cuda_graphs: bool | None = None
    threads: PositiveInt | None = None
    gpu_memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    max_batch_tokens: PositiveInt | None = None
    max_sequences: PositiveInt | None = None
    max_queued_tokens: PositiveInt | None = None
    kv_cache_bytes: PositiveInt | None = None
    kv_page_tokens: PositiveInt | None = None
    adapter_cache_bytes: PositiveInt | None = None
    adapter_host_bytes: Count | None = None
    adapter_spill_bytes: Count | None = None
    stall_seconds: PositiveFloat | None = None


class StoreConfig(_Section):
    database: SecretStr | None = None  # a URL; None is SQLite in the data folder
    blobs: str | None = None  # s3://bucket/prefix or a folder; None is a folder in the data folder
    s3_endpoint: str | None = None
    max_stale_seconds: PositiveFloat = 900  # how long a gateway serves without reaching the database


class RequestLimits(_Section):
    max_body_bytes: PositiveInt = 8 << 20
    max_inputs: PositiveInt = 1024
    max_text_characters: PositiveInt = 1_000_000
    max_adapter_bytes: PositiveInt = 2 << 30  # as sent, and again when unpacked
    max_rank: PositiveInt = 512
    default_timeout_seconds: PositiveFloat = 600
    max_timeout_seconds: PositiveFloat = 3600  # a caller's longer deadline is cut to this
    client_stall_seconds: PositiveFloat = 30  # a client that sends or reads nothing for so long is dropped
    max_pending_bytes: PositiveInt = 512 << 20  # inputs that one gateway holds for unanswered requests


class TenantDefaults(_Section):
    """What a tenant's null limits mean. None is unlimited."""

    weight: PositiveFloat = 1
    requests_per_second: PositiveFloat | None = None
    max_concurrent_requests: PositiveInt | None = 1024
    max_adapters: Count | None = None
    max_storage_bytes: Count | None = None


class TlsConfig(_Section):
    certificate: Path  # PEM, with its chain
    key: Path


class Config(_Section):
    bases: dict[Name, BaseConfig] = {}  # none given: DEFAULT_BASES, with the example adapters
    quantization: Quantization = "auto"  # for bases that name none
    examples: bool = False  # give a new store's `default` tenant the example adapters

    host: str = "127.0.0.1"
    http_port: Port = 8000
    grpc_port: Port = 8001
    metrics_port: Port = 8002
    tls: TlsConfig | None = None
    admin_key: SecretStr | None = None
    allow_anonymous: bool = False
    gateways: PositiveInt = 1  # at most one on each node
    gateway_resources: dict[str, PositiveFloat] = {}

    data_dir: Annotated[Path, Field(validate_default=True)] = Path("~/.local/share/loramux")
    store: StoreConfig = StoreConfig()
    limits: RequestLimits = RequestLimits()
    tenant_defaults: TenantDefaults = TenantDefaults()

    drain_seconds: Amount = 30
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    access_log: bool = False  # log successful requests too

    @model_validator(mode="before")
    @classmethod
    def _fill_bases(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("bases") in (None, {}):
            bases = {name: {"model": model} for name, model in DEFAULT_BASES.items()}
            return {"examples": True, **values, "bases": bases}
        return values

    @field_validator("data_dir")
    @classmethod
    def _make_absolute(cls, folder: Path) -> Path:
        return folder.expanduser().absolute()

    @field_validator("admin_key")
    @classmethod
    def _check_admin_key(cls, key: SecretStr | None) -> SecretStr | None:
        if key is None:
            return None
        text = key.get_secret_value().strip()  # Secrets read from files often end in a newline.
        if not text or not all("!" <= character <= "~" for character in text):
            raise ValueError("it must be printable ASCII without spaces, and not empty")
        return SecretStr(text)

    @model_validator(mode="after")
    def _check_listeners(self) -> Self:
        if len({self.http_port, self.grpc_port, self.metrics_port}) < 3:
            raise ValueError("http_port, grpc_port and metrics_port must differ")
        if self.admin_key is None and not self.allow_anonymous and not _is_loopback(self.host):
            raise ValueError(
                f"host {self.host} is beyond loopback and callers need no key. "
                "Set LORAMUX_ADMIN_KEY, or pass --allow-anonymous"
            )
        return self

    def engine_settings(self, base: str) -> EngineSettings:
        known = {field.name for field in dataclasses.fields(EngineSettings)}
        given = self.bases[base].model_dump(include=known, exclude_none=True)
        return EngineSettings(
            **{"quantization": self.quantization, **given},
            max_rank=self.limits.max_rank,
            max_text_characters=self.limits.max_text_characters,
        )


class _Variables(BaseSettings, Config):
    model_config = SettingsConfigDict(env_prefix="LORAMUX_", env_nested_delimiter="__")


def load_config(file: dict[str, Any] | Path | None = None, flags: dict[str, Any] | None = None) -> Config:
    """Merge a YAML file (or its content), the environment and flags. Raises a one-line `StartupError`."""
    values = _read_file(file) if isinstance(file, Path) else file or {}
    try:
        variables = EnvSettingsSource(_Variables)()
    except SettingsError as error:
        raise StartupError(f"Bad LORAMUX_* variable: {error}. Give it as JSON.") from None
    for layer in (variables, flags or {}):
        values = _merge(values, layer)
        if "quantization" in layer and isinstance(values.get("bases"), dict):
            # A stronger layer's choice for every base beats a weaker layer's choice for one.
            chosen = {name: {"quantization": layer["quantization"]} for name in values["bases"]}
            values = _merge(values, {"bases": _merge(chosen, layer.get("bases") or {})})
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise StartupError(_describe(error)) from None


def with_node_listeners(config: Config) -> Config:
    """Let the node that a gateway lands on choose its own host and ports, through its own variables."""
    own = {name: os.environ[each] for each, name in LISTENER_VARIABLES.items() if each in os.environ}
    try:
        return Config.model_validate(dict(config) | own)
    except ValidationError as error:
        raise StartupError(_describe(error)) from None


def _read_file(path: Path) -> dict[str, Any]:
    try:
        values = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)  # The full message would quote the line, secrets too.
        raise StartupError(
            f"{path} is not valid YAML{f' at line {mark.line + 1}' if mark else ''}."
        ) from None
    if not isinstance(values, dict | None):
        raise StartupError(f"{path} must hold a mapping of settings.")
    return values or {}


def _merge(weaker: Any, stronger: Any) -> Any:
    if not (isinstance(weaker, dict) and isinstance(stronger, dict)):
        return stronger
    return weaker | {key: _merge(weaker.get(key), value) for key, value in stronger.items()}


def _describe(error: ValidationError) -> str:
    # For a union pydantic reports each member; the deepest report is the one that fits what was written.
    problem = max(
        error.errors(),
        key=lambda each: (each["type"] == "extra_forbidden", len(each["loc"]), each["type"] == "value_error"),
    )
    setting = ".".join(
        str(part) for part in problem["loc"] if "[" not in str(part) and part != "constrained-int"
    )
    if problem["type"] == "extra_forbidden":
        return f"Unknown setting `{setting}`."
    reason = problem["msg"].removeprefix("Value error, ")
    return f"Bad setting `{setting}`: {reason}." if setting else f"Bad settings: {reason}."


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
