"""llama.cpp's server on Q8_0 weights, with an adapter named in each request or with one merged into them."""

import os
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from pathlib import Path
from typing import Any

from loadtests.adapters import Writers, checkpoint
from loadtests.hardware import physical_cores
from loadtests.http_client import LOOPBACK, HttpClient, encode_post
from loadtests.merging import converted, save_merged
from loadtests.options import Options
from loadtests.processes import ServerProcess, free_ports
from loadtests.systems.base import Prompt, System, Writer

ADAPTERS = 16
SLOTS = 16
SLOT_TOKENS = 768  # holds the longest prompt and its answer


def convert(script: Path, source: Path, target: Path, *arguments: object) -> Path:
    if not target.exists():
        draft = target.with_suffix(".draft")
        command = [str(part) for part in (sys.executable, script, source, "--outfile", draft, *arguments)]
        finished = subprocess.run(command, capture_output=True, text=True, timeout=600)
        if finished.returncode:
            raise RuntimeError(f"{script.name} failed: {finished.stderr[-1000:]}")
        draft.rename(target)
    return target


def convert_all(options: Options, family: Writers) -> tuple[Path, list[Path]]:
    """The base and the adapters as GGUF files, by llama.cpp's own scripts."""
    assert options.llama_source
    folder, base = options.work_folder("gguf"), checkpoint(family.model)
    script = options.llama_source / "convert_hf_to_gguf.py"
    model = convert(script, base, folder / f"{family.prefix}.gguf", "--outtype", "q8_0")
    script = options.llama_source / "convert_lora_to_gguf.py"
    arguments = ("--base", base, "--outtype", "f32")
    return model, [
        convert(script, family.folder(index), folder / f"{family.name(index)}.gguf", *arguments)
        for index in range(ADAPTERS)
    ]


def convert_merged(options: Options, family: Writers, folder: Path, scratch: Path) -> None:
    assert options.llama_source
    script, merged = options.llama_source / "convert_hf_to_gguf.py", save_merged(family, scratch / "merged")
    convert(script, merged, folder / "model.gguf", "--outtype", "q8_0")


async def complete(http: HttpClient, prompt: Prompt, **more: Any) -> list[tuple[float, int]]:
    body = {
        "prompt": prompt.text,
        "n_predict": prompt.new_tokens,
        "ignore_eos": True,
        "samplers": ["top_k"],  # greedy, without the default chain's work
        "top_k": 1,
        "stream": True,
    }
    response = await http.send(encode_post("/completion", body | more, {}))
    events = [(time, event) for time, event in response.events() if not event["stop"]]
    return [(time, token) for time, event in events for token in event["tokens"]]


@asynccontextmanager
async def serve(
    options: Options, name: str, model: Path, *arguments: object
) -> AsyncIterator[tuple[ServerProcess, HttpClient]]:
    [port] = free_ports(1)
    command = [
        *(options.llama_server, "--model", model, "--host", LOOPBACK, "--port", port, "--offline"),
        *("--parallel", SLOTS, "--ctx-size", SLOTS * SLOT_TOKENS, "--threads", physical_cores()),
        *("--cache-ram", 0),  # no prompt repeats, so saving them would only cost time
        *arguments,
    ]
    process = ServerProcess(command, options.work_folder("logs") / f"{name}.log", dict(os.environ))
    try:
        await process.wait_until_ready(port, "/health")
        with closing(HttpClient(port)) as http:
            yield process, http
    finally:
        process.stop()


class LlamaCpp(System):
    name = "llama.cpp"

    def __init__(self, process: ServerProcess, http: HttpClient) -> None:
        self.process, self.http = process, http

    async def writer(self, family: Writers, adapters: int) -> Writer:
        if adapters > ADAPTERS:
            raise ValueError(f"llama.cpp was started with {ADAPTERS} adapters.")
        return lambda prompt: complete(self.http, prompt, lora=[{"id": prompt.adapter, "scale": 1.0}])


class MergedLlamaCpp(System):
    """Each family has a merged model of its own, so each writer gets a new server."""

    name, merged = "llama.cpp-merged", True

    def __init__(self, options: Options, running: AsyncExitStack) -> None:
        self.options, self.running = options, running

    async def writer(self, family: Writers, adapters: int) -> Writer:
        await self.running.aclose()
        folder = self.options.work_folder("merged") / f"{family.prefix}-q8_0"
        model = converted(folder, partial(convert_merged, self.options, family)) / "model.gguf"
        self.process, http = await self.running.enter_async_context(serve(self.options, self.name, model))
        return partial(complete, http)


@asynccontextmanager
async def start(options: Options, family: Writers) -> AsyncIterator[LlamaCpp]:
    model, adapters = convert_all(options, family)
    arguments = ("--lora", ",".join(map(str, adapters)), "--lora-init-without-apply")
    async with serve(options, LlamaCpp.name, model, *arguments) as (process, http):
        yield LlamaCpp(process, http)


@asynccontextmanager
async def start_merged(options: Options) -> AsyncIterator[MergedLlamaCpp]:
    async with AsyncExitStack() as running:
        yield MergedLlamaCpp(options, running)
