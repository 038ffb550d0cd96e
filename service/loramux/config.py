"""The server's settings. Flags beat `LORAMUX_*` variables, which beat the file."""

import contextlib
import dataclasses
import ipaddress
import itertools
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from loramux.engine_settings import Dtype, EngineSettings, KernelBuild, Quantization, Speculation
from loramux.errors import StartupError
from loramux.placeholders import has_placeholder
from loramux.settings_file import read_settings_file

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}"
DEFAULT_BASES = {"bert": "google-bert/bert-base-uncased", "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
LISTENER_VARIABLES = {
    f"LORAMUX_{name.upper()}": name for name in ("host", "http_port", "grpc_port", "metrics_port")
}

_IN_VARIABLES = "the environment"
_BYTE_SIZE = TypeAdapter(ByteSize)


def _read_size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    # ByteSize ignores what follows the part that it can read, so to it `1,5GiB` is one byte.
    if re.fullmatch(r"\d[\d_]*(\.0+)?|\d*\.?\d+\s*[A-Za-z]+", value.strip()):
        with contextlib.suppress(ValidationError):
            return int(_BYTE_SIZE.validate_python(value))
    raise ValueError("it must be a whole number of bytes, or a size such as 500MB or 1.5GiB")


def _not_blank(value: Any) -> Any:
    if isinstance(value, str) and not value.strip():
        raise ValueError("it is empty")
    return value


AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
NotBlank = BeforeValidator(_not_blank)
MayBeEmpty = BeforeValidator(lambda section: {} if section is None else section)  # its lines commented out

Size = Annotated[int, Field(ge=0), BeforeValidator(_read_size)]
PositiveSize = Annotated[int, Field(gt=0), BeforeValidator(_read_size)]
Resources = Annotated[dict[str, PositiveFloat], MayBeEmpty]
Name = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]
Port = Annotated[int, Field(ge=1, le=65535)]
Count = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, str_strip_whitespace=True)


class Autoscaling(_Section):
    min: Count = 1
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
    quantization: Annotated[Quantization | None, AnyCase] = None
    replicas: PositiveInt | Autoscaling = 1

    tensor_parallel: PositiveInt = 1  # devices that a replica spans, with a worker for each

    # What each worker reserves from Ray.
    cpus: Amount = 0
    gpus: Annotated[float, Field(ge=0, le=1)] | None = None  # None is an even share of the cluster's
    resources: Resources = {}

    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    kernels: Annotated[KernelBuild | None, AnyCase] = None
    dtype: Annotated[Dtype | None, AnyCase] = None
    cuda_graphs: bool | None = None
    speculation: Annotated[Speculation | None, AnyCase] = None
    threads: PositiveInt | None = None
    gpu_memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    max_batch_tokens: PositiveInt | None = None
    max_sequences: PositiveInt | None = None
    max_queued_tokens: PositiveInt | None = None
    kv_cache_bytes: PositiveSize | None = None
    kv_page_tokens: PositiveInt | None = None
    adapter_cache_bytes: PositiveSize | None = None
    adapter_host_bytes: Size | None = None
    adapter_spill_bytes: Size | None = None
    stall_seconds: PositiveFloat | None = None

    @property
    def least_replicas(self) -> int:
        return self.replicas if isinstance(self.replicas, int) else self.replicas.min

    @model_validator(mode="after")
    def _check_whole_gpus(self) -> Self:
        if self.tensor_parallel > 1 and self.gpus not in (None, 0, 1):
            raise ValueError("with `tensor_parallel`, each worker takes a whole card, so `gpus` must be 1")
        return self


class StoreConfig(_Section):
    database: SecretStr | None = None  # a URL; None is SQLite in the data folder
    blobs: str | None = None  # s3://bucket/prefix or a folder; None is a folder in the data folder
    s3_endpoint: str | None = None
    max_stale_seconds: PositiveFloat = 60  # how long a gateway serves without reaching the database


class RequestLimits(_Section):
    max_body_bytes: PositiveSize = 8 << 20
    max_inputs: PositiveInt = 1024
    max_text_characters: PositiveInt = 1_000_000
    max_request_tokens: PositiveInt = 1 << 21  # in all of its windows, labels and sequences
    max_answer_bytes: PositiveSize = 32 << 20  # as estimated before the work
    max_adapter_bytes: PositiveSize = 2 << 30  # as sent, and again when unpacked
    max_rank: PositiveInt = 512
    default_timeout_seconds: PositiveFloat = 600
    max_timeout_seconds: PositiveFloat = 3600  # a caller's longer deadline is cut to this
    client_stall_seconds: PositiveFloat = 30  # a client that sends or reads nothing for so long is dropped
    max_pending_bytes: PositiveSize = 512 << 20  # inputs that one gateway holds for unanswered requests


class TenantDefaults(_Section):
    """What a tenant's null limits mean. None is unlimited."""

    weight: PositiveFloat = 1
    requests_per_second: PositiveFloat | None = None
    tokens_per_minute: PositiveInt | None = None
    max_concurrent_requests: PositiveInt | None = 1024
    max_adapters: Count | None = None
    max_storage_bytes: Size | None = None


class TlsConfig(_Section):
    certificate: Path  # PEM, with its chain
    key: Path


class Config(_Section):
    bases: dict[Name, BaseConfig] = {}  # none given: DEFAULT_BASES, with the example adapters
    quantization: Annotated[Quantization, AnyCase] = "auto"  # for bases that name none
    examples: bool = False  # give a new store's `default` tenant the example adapters

    host: Annotated[str, NotBlank] = "127.0.0.1"
    http_port: Port = 8000
    grpc_port: Port = 8001
    metrics_port: Port = 8002
    metrics_key_file: Annotated[Path | None, NotBlank] = None  # None is a file in the data folder
    tls: TlsConfig | None = None
    admin_key: SecretStr | None = None
    allow_anonymous: bool = False
    gateways: PositiveInt = 1  # at most one on each node
    gateway_resources: Resources = {}

    data_dir: Annotated[Path, NotBlank, Field(validate_default=True)] = Path("~/.local/share/loramux")
    store: Annotated[StoreConfig, MayBeEmpty] = StoreConfig()
    limits: Annotated[RequestLimits, MayBeEmpty] = RequestLimits()
    tenant_defaults: Annotated[TenantDefaults, MayBeEmpty] = TenantDefaults()

    drain_seconds: Amount = 30
    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = "info"
    access_log: bool = False  # log successful requests too

    @model_validator(mode="before")
    @classmethod
    def _fill_bases(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("bases") in (None, {}):
            bases = {name: {"model": model} for name, model in DEFAULT_BASES.items()}
            return {"examples": True, **values, "bases": bases}
        return values

    @field_validator("data_dir", "metrics_key_file")
    @classmethod
    def _make_absolute(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().absolute()

    @field_validator("admin_key")
    @classmethod
    def _check_admin_key(cls, key: SecretStr | None) -> SecretStr | None:
        if key is None:
            return None
        text = key.get_secret_value().strip()  # Secrets read from files often end in a newline.
        if not text:
            raise ValueError("it is empty. Give a key, or leave the setting out to serve without keys")
        if not all("!" <= character <= "~" for character in text):
            raise ValueError("it must be printable ASCII without spaces")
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
            max_request_tokens=self.limits.max_request_tokens,
            max_answer_bytes=self.limits.max_answer_bytes,
        )


class _Variables(BaseSettings, Config):
    model_config = SettingsConfigDict(env_prefix="LORAMUX_", env_nested_delimiter="__")


class _VariableSource(EnvSettingsSource):
    def decode_complex_value(self, field_name: str, field: Any, value: Any) -> Any:
        def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            names = [name for name, _ in pairs]
            for name in names:
                if names.count(name) > 1:
                    raise StartupError(f"The LORAMUX_* variable for `{field_name}` gives `{name}` twice.")
            return dict(pairs)

        return json.loads(value, object_pairs_hook=without_repeats)


def load_config(file: dict[str, Any] | Path | None = None, flags: dict[str, Any] | None = None) -> Config:
    """Merge a YAML file (or its content), the environment and flags. Raises a one-line `StartupError`."""
    values = read_settings_file(file) if isinstance(file, Path) else file or {}
    try:
        variables = _VariableSource(_Variables)()
    except SettingsError as error:
        raise StartupError(f"Bad LORAMUX_* variable: {error}. Give it as JSON.") from None
    _refuse_placeholders(values, str(file) if isinstance(file, Path) else "the application's `args`")
    _refuse_placeholders(variables, _IN_VARIABLES)
    _refuse_placeholders(flags, "a flag")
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
    _refuse_placeholders(own, _IN_VARIABLES)
    try:
        return Config.model_validate(dict(config) | own)
    except ValidationError as error:
        raise StartupError(_describe(error)) from None


def _refuse_placeholders(value: Any, source: str, path: tuple[str, ...] = ()) -> None:
    if isinstance(value, dict):
        for name, inner in value.items():
            if path or name in Config.model_fields:  # Any other is refused as unknown, and has no variable.
                _refuse_placeholders(inner, source, (*path, str(name)))
    elif isinstance(value, str | Path) and has_placeholder(str(value)):
        remedy = "Put" if source == _IN_VARIABLES else "Remove it, and put"
        raise StartupError(
            f"`{'.'.join(path)}` in {source} holds a placeholder, and loramux fills in none. "
            f"{remedy} the value itself in {_variable_for(path)}."
        )


def _variable_for(path: tuple[str, ...]) -> str:
    # A variable's name cannot spell a base's capitals, dots or hyphens.
    spelled = list(itertools.takewhile(re.compile("[a-z0-9]+(_[a-z0-9]+)*").fullmatch, path))
    return f"LORAMUX_{'__'.join(spelled).upper()}{'' if len(spelled) == len(path) else ' (as JSON)'}"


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
