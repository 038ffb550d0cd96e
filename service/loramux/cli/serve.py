"""`loramux serve`."""

import enum
import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from loramux.errors import StartupError
from loramux.serving import DEFAULT_ENGINE

if TYPE_CHECKING:
    from loramux.config import Config


class Quantization(enum.StrEnum):
    auto = "auto"
    nf4 = "nf4"
    int8 = "int8"
    none = "none"


def serve(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", envvar="LORAMUX_CONFIG", help="Settings, as YAML.")
    ] = None,
    base: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=MODEL", help="Serve a Hub model or a folder. May be repeated."),
    ] = None,
    quantization: Annotated[
        Quantization | None, typer.Option(help="For every base.", show_default="auto")
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")
    ] = None,
    http_port: Annotated[int | None, typer.Option(help="For REST.", show_default="8000")] = None,
    grpc_port: Annotated[int | None, typer.Option(help="For gRPC.", show_default="8001")] = None,
    metrics_port: Annotated[int | None, typer.Option(help="For Prometheus.", show_default="8002")] = None,
    data_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where adapters are kept.", show_default="~/.local/share/loramux"),
    ] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Listen beyond loopback without LORAMUX_ADMIN_KEY.")
    ] = False,
    engine: Annotated[
        str, typer.Option(hidden=True, help="A stand-in engine, as module:Class.")
    ] = DEFAULT_ENGINE,
) -> None:
    """Run the server. With no bases given, it serves bert and smollm with two example adapters.

    SIGHUP reads the settings again, and adds, changes or removes bases while the others serve.
    """
    # Imported here, so that other commands start quickly.
    from loramux.config import load_config
    from loramux.serving import launcher

    try:
        flags = {
            "bases": _parse_bases(base) if base else None,
            "quantization": quantization.value if quantization else None,
            "host": host,
            "http_port": http_port,
            "grpc_port": grpc_port,
            "metrics_port": metrics_port,
            "data_dir": data_dir,
            "allow_anonymous": allow_anonymous or None,
        }
        given = {name: value for name, value in flags.items() if value is not None}
        read_config = functools.partial(load_config, config, given)
        settings = read_config()
        launcher.run(settings, read_config, engine, functools.partial(_show_progress, settings))
    except StartupError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None


def _parse_bases(flags: list[str]) -> dict[str, dict[str, str]]:
    bases = {}
    for flag in flags:
        name, _, model = flag.partition("=")
        if not model:
            raise StartupError(
                f"--base takes NAME=MODEL, as in bert=google-bert/bert-base-uncased, not {flag}."
            )
        if name in bases:
            raise StartupError(f"--base names `{name}` twice.")
        bases[name] = {"model": model}
    return bases


def _show_progress(config: "Config", event: str, fields: dict[str, Any]) -> None:
    match event:
        case "starting":
            text = f"Starting Ray, with data in {config.data_dir}"
        case "fetching":
            text = f"Finding {fields['base']} ({fields['model']})"
        case "loading":
            text = f"Loading {', '.join(config.bases)}"
        case "base_loaded":
            size = f"{fields['weight_bytes'] / 2**20:,.0f} MiB"
            text = "Loaded {base}: quantization {quantization}, {size} on {device}".format(
                size=size, **fields
            )
        case "ready":
            text = _welcome(config, fields["tasks"])
        case _:
            return
    print(text, flush=True)


def _welcome(config: "Config", tasks: dict[str, list[str]]) -> str:
    from loramux.serving.sockets import address

    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
    url = f"{'https' if config.tls else 'http'}://{address(host, config.http_port)}"
    texts = {"fill-mask": "Paris is the [MASK] of France.", "text-generation": "Once upon a time"}
    examples = [
        f"""curl {url}/v1/models/{base}/{task} -d '{{"inputs": "{text}"}}'"""
        for task, text in texts.items()
        for base in tasks
        if task in tasks[base]
    ]
    if config.admin_key is not None:
        key = '-H "Authorization: Bearer $LORAMUX_ADMIN_KEY"'
        examples = [f"""curl {url}/v1/tenants {key} -d '{{"name": "acme"}}'"""]
    lines = [
        "",
        "loramux is ready. Ctrl-C stops it.",
        f"  REST     {url}",
        f"  gRPC     {address(host, config.grpc_port)}",
        f"  Metrics  http://{address(host, config.metrics_port)}/metrics",
        "",
        "Try:",
        f"  {next(iter(examples), f'curl {url}/v1/models')}",
        "",
    ]
    return "\n".join(lines)
