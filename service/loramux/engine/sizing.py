"""How large a base's steps, KV cache and queue are. On a GPU, memory is measured by running the largest step."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from loramux.adapters.blueprint import LANGUAGE_MODEL
from loramux.engine import resources
from loramux.engine.attention.kv_cache import KvCache
from loramux.engine.batch import Batch, BatchFormat, batch_of_texts
from loramux.engine.model_runner import ModelRunner
from loramux.engine.models.base import Base
from loramux.engine.models.families import Shape
from loramux.engine.resources import GIB
from loramux.engine.sampling_batch import SamplingBatch
from loramux.engine_settings import EngineSettings
from loramux.errors import StartupError
from loramux.parameters import MAX_ALTERNATIVES
from loramux.tasks.work import PromptLogprobs

_GPU_STEP_TOKENS = 8192
_GPU_SEQUENCES = 256
_TOKENS_A_SEQUENCE = 512  # of the KV cache, by which a small cache gets fewer sequences
_QUEUED_TOKENS = 65_536


@dataclass(frozen=True)
class Limits:
    step_tokens: int
    sequences: int  # that run at once
    kv_pages: int  # 0 for an encoder
    window: int  # so that any one sequence fits in the KV cache
    queued_tokens: int
    adapter_bytes: int
    draft_rows: int  # drafts fill a step up to this many tokens


def make_ready(base: Base, settings: EngineSettings) -> Limits:
    """Gives a base that has just loaded its KV cache and its CUDA graphs. A split base's workers all call it."""
    limits, form = choose_limits(base, settings), base.batch_format(settings.kv_page_tokens)
    attach_kv_cache(base, form, limits.kv_pages, limits.step_tokens, limits.sequences)
    base.backbone.reserve(limits.kv_pages * settings.kv_page_tokens)
    if base.backend.kernels.captures:
        base.check_graphs()
    return limits


def choose_limits(base: Base, settings: EngineSettings) -> Limits:
    on_gpu, encoder = base.backend.on_gpu, base.backbone.shape is Shape.ENCODER
    # On a CPU, larger steps are hardly more efficient, and a new request waits for two of them.
    step_tokens = settings.max_batch_tokens or (_GPU_STEP_TOKENS if on_gpu else 256 if encoder else 192)
    sequences = settings.max_sequences or (_GPU_SEQUENCES if on_gpu else 64)
    free = resources.free_bytes(settings, base.backend)
    adapter_bytes = min(settings.adapter_cache_bytes, free // 4)
    window, pages, kv_tokens = base.blueprint.window, 0, 0
    if not encoder:
        pages = base.backend.group.least(
            _kv_pages(base, settings, step_tokens, sequences, free, adapter_bytes)
        )
        kv_tokens = pages * settings.kv_page_tokens
        window = min(window, kv_tokens)
        if on_gpu and not settings.max_sequences:
            sequences = min(sequences, max(16, kv_tokens // _TOKENS_A_SEQUENCE))
    # On a GPU, a few seconds of work: 64 full steps of an encoder, or what would fill a decoder's KV cache twice.
    queued = min(64 * step_tokens, 2 * kv_tokens or 64 * step_tokens) if on_gpu else 0
    queued = settings.max_queued_tokens or max(queued, _QUEUED_TOKENS)
    # Up to about here, a step's time goes to reading the weights, and another row adds little. Each row is sampled,
    # and a GPU's memory was measured for `sequences` of those.
    draft_rows = min(step_tokens, min(64, sequences) if on_gpu else 16)
    return Limits(step_tokens, sequences, pages, window, queued, adapter_bytes, draft_rows)


def attach_kv_cache(base: Base, form: BatchFormat, pages: int, step_tokens: int, sequences: int) -> None:
    backbone, backend = base.backbone, base.backend
    kv_cache = None
    if form.page_tokens:
        kv_cache = KvCache(backbone.kv_shape, pages, form.page_tokens, backend.device, backend.dtype)
    backbone.attach(kv_cache, step_tokens, sequences)


def _kv_pages(
    base: Base, settings: EngineSettings, step_tokens: int, sequences: int, free: int, adapter_bytes: int
) -> int:
    page_tokens, nbytes = settings.kv_page_tokens, settings.kv_cache_bytes
    token_bytes = 2 * math.prod(base.backbone.kv_shape) * base.backend.dtype.itemsize
    longest = base.blueprint.window + page_tokens
    if not base.packed:  # Padding may double what is held, and a source comes on top.
        token_bytes, longest = 2 * token_bytes, 2 * longest
    if nbytes is None and base.backend.on_gpu:
        nbytes = (
            free - adapter_bytes - step_bytes(base, base.batch_format(page_tokens), step_tokens, sequences)
        )
    elif nbytes is None:
        nbytes = min(
            free // 4, max(2 * GIB, longest * token_bytes)
        )  # Other bases and programs share the host.
    elif nbytes > free:
        raise StartupError(
            f"Too little memory: `kv_cache_bytes` is {nbytes / GIB:.1f} GiB, and {free / GIB:.1f} GiB is free."
        )
    pages = min(nbytes // token_bytes, longest * sequences) // page_tokens
    if pages < 1:
        raise StartupError(
            f"Too little memory for a KV cache: a page needs {page_tokens * token_bytes} bytes. Lower "
            "`max_batch_tokens` or `adapter_cache_bytes`, or choose a smaller model."
        )
    return pages


def step_bytes(base: Base, form: BatchFormat, step_tokens: int, sequences: int) -> int:
    """The GPU memory that the CUDA graphs and the largest step take together."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    runner = ModelRunner(base, {})
    try:
        attach_kv_cache(base, form, 1, step_tokens, sequences)
        runner.run(largest_step(base, form, step_tokens, sequences)).wait()
    except torch.OutOfMemoryError:
        raise StartupError(
            f"Too little memory for a step of {step_tokens} tokens. Lower `max_batch_tokens`."
        ) from None
    peak = torch.cuda.max_memory_reserved() - before
    attach_kv_cache(base, form, 1, 0, 0)
    runner.recover()
    return peak


def largest_step(base: Base, form: BatchFormat, step_tokens: int, sequences: int) -> Batch:
    """Prompts that are scored, then single tokens. Every sequence samples, and all share one page."""
    lengths: list[int] = []
    while len(lengths) < sequences and (left := step_tokens - sum(lengths)):
        lengths.append(max(1, min(base.blueprint.window, left - (sequences - len(lengths) - 1))))
    batch = batch_of_texts([[0] * length for length in lengths], form)
    batch.pages[:] = 0
    batch.kv_slots %= form.page_tokens or 1
    if LANGUAGE_MODEL in base.heads:
        reduce, lines = PromptLogprobs(MAX_ALTERNATIVES), np.arange(len(lengths))
        batch.reads = [
            read._replace(head=LANGUAGE_MODEL, reduce=reduce, next_ids=(0,) * len(read.rows))
            for read in batch.reads
        ]
        draws = np.tile(np.array([[1], [0.5], [1], [0], [0.5]], dtype=np.float32), len(lines))
        rows = batch.query_starts[1:] - 1
        batch.sampling = [
            SamplingBatch([], [], rows, 0, MAX_ALTERNATIVES, drawn=lines, draws=draws, truncates=True)
        ]
    return batch
