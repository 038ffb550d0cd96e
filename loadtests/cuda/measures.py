"""One engine's answers and rates."""

import functools
import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch

from loadtests.cuda import checkpoints, inputs
from loadtests.cuda.reference import reference_file
from loadtests.cuda.report import Result, against_aim
from loadtests.cuda.shapes import Shape
from loadtests.local_engine import Call, LocalEngine

# Rounding differs by shape and type, so an error is judged against what the wrong adapter would give.
MOST_ERROR = 0.25


def measure(shape: Shape, folder: Path, device: str, cold: bool, **settings: Any) -> Iterator[Result]:
    """With `cold`, it also loads `many_adapters`, which takes longer than all the rest."""
    peft = json.loads(reference_file(folder, settings["quantization"] == "nf4").read_text())
    adapters = checkpoints.adapter_folders(shape, folder)
    room = max(shape.many_adapters // 10, shape.adapters + 1)
    cache_bytes = room * (adapters[0] / "adapter_model.safetensors").stat().st_size
    started = perf_counter()
    with LocalEngine(folder, device=device, adapter_cache_bytes=cache_bytes, **settings) as engine:
        info = engine.engine.info
        seconds = perf_counter() - started
        yield Result("start", f"{seconds:.0f} s; {info.weight_bytes / 2**30:.2f} GiB as {info.quantization}")
        load = _Load(shape, engine, [engine.upload(adapter) for adapter in adapters])
        yield _parity(load, peft)
        for streams in shape.streams:
            rate, theirs = load.rate(streams, load.digests), peft["rates"].get(str(streams))
            compared = f", {rate / theirs:.1f}× PEFT" if theirs else ""
            yield Result(f"{streams} at once", f"{rate:,.0f} tokens/s{compared}")
        if shape.generates and not engine.workers:
            yield _bandwidth_share(load, device)
        share = load.rate(shape.adapters, load.digests) / load.rate(shape.adapters, [None])
        name = f"{shape.adapters} rank-{checkpoints.RANK} adapters, of the bare base's rate"
        yield against_aim(name, f"{share:.0%}", "90%", share >= 0.9)
        if cold:
            yield _cold_start(load)


class _Load:
    def __init__(self, shape: Shape, engine: LocalEngine, digests: list[str]) -> None:
        self.shape, self.engine, self.digests = shape, engine, digests

    def start(self, digest: str | None, new_tokens: int) -> Call:
        text = inputs.text(inputs.PROMPT_TOKENS)
        if not self.shape.generates:
            return self.engine.start("text-classification", text, digest=digest, top_k=1)
        options = {"max_new_tokens": new_tokens, "ignore_eos": True}
        return self.engine.start("text-generation", text, digest=digest, **options)

    def wave(self, streams: int, digests: Sequence[str | None], new_tokens: int) -> None:
        for call in [self.start(digests[n % len(digests)], new_tokens) for n in range(streams)]:
            call.done()

    def seconds(self, streams: int, digests: Sequence[str | None], new_tokens: int) -> float:
        return inputs.fastest(functools.partial(self.wave, streams, digests, new_tokens))

    def rate(self, streams: int, digests: Sequence[str | None]) -> float:
        seconds = self.seconds(streams, digests, self.shape.new_tokens)
        return inputs.tokens_in_wave(self.shape, streams) / seconds


def _parity(load: _Load, peft: dict[str, Any]) -> Result:
    """The worst text's error, as a share of its distance from another adapter's answer."""
    shape = load.shape
    task, options = "text-classification", {"function_to_apply": "none"}
    if shape.generates:
        task = "text-generation"
        options = {"max_new_tokens": shape.new_tokens, "prompt_logprobs": True}
        options["logit_bias"] = {inputs.FORCED_TOKEN: 100}
    texts = zip(inputs.checked_texts(shape), load.digests, strict=False)
    calls = [load.engine.start(task, text, digest=digest, **options) for text, digest in texts]
    errors = []
    for call, right, wrong in zip(calls, peft["right"], peft["wrong"], strict=True):
        result = call.result()
        if shape.generates:
            ours = [token.logprob for token in result[0].prompt[1:] + result[0].tokens]
        else:
            scores = {item["label"]: item["score"] for item in result}
            ours = [scores[f"LABEL_{index}"] for index in range(len(scores))]
        errors.append(np.abs(np.subtract(ours, right)).mean() / np.abs(np.subtract(wrong, right)).mean())
    error = np.max(errors)
    verdict = "right" if error < MOST_ERROR else "WRONG"
    return Result("parity with PEFT", f"error {error:.3f}", f"under {MOST_ERROR}", verdict)


def _bandwidth_share(load: _Load, device: str) -> Result:
    """The weights that a token reads, times tokens a second, over what a large copy reads and writes."""
    shape, digests = load.shape, load.digests[:1]
    long, short = (load.seconds(1, digests, tokens) for tokens in (2 * shape.new_tokens + 1, 1))
    table_bytes = shape.vocabulary * shape.hidden * 2  # A token reads one row of it.
    read = (load.engine.engine.info.weight_bytes - table_bytes) * 2 * shape.new_tokens / (long - short)

    source, target = torch.rand((2, 1 << (27 if device == "cuda" else 20)), device=device)

    def copy() -> None:
        for _ in range(20):
            target.copy_(source)
        target[0].item()

    bandwidth = 20 * 2 * source.nbytes / inputs.fastest(copy)
    measured = f"{read / bandwidth:.0%} of {bandwidth / 1e9:,.0f} GB/s"
    return against_aim("one stream, of the memory's bandwidth", measured, "70%", read >= 0.7 * bandwidth)


def _cold_start(load: _Load) -> Result:
    """Each adapter is used once. Then the first of them, long evicted, are asked for twice in a row."""
    shape, engine = load.shape, load.engine
    many = [f"copy-{n}" for n in range(shape.many_adapters)]
    for n, digest in enumerate(many):
        engine.stored(digest).symlink_to(engine.stored(load.digests[n % len(load.digests)]))
    for first in range(0, len(many), shape.adapters):
        some = many[first : first + shape.adapters]
        load.wave(len(some), some, 1)
    pairs = [
        [inputs.fastest(functools.partial(load.wave, 1, [digest], 1), 1) for _ in range(2)]
        for digest in many[: len(many) // 2 : max(1, len(many) // 100)]
    ]
    evicted, resident = map(statistics.median, zip(*pairs, strict=True))
    measured = f"{evicted * 1e3:.1f} ms against {resident * 1e3:.1f} ms"
    name = f"first token, {len(many):,} adapters: evicted against resident"
    return against_aim(name, measured, "under 2×", evicted < 2 * resident)
