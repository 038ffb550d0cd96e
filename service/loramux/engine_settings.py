"""How one base is loaded and run. `config.py` makes these settings, and the engine reads them."""

from dataclasses import dataclass
from typing import Literal

Quantization = Literal["auto", "nf4", "int8", "none"]
KernelBuild = Literal["auto", "amx", "avx512", "avx2", "triton", "torch"]
Speculation = Literal["auto", "none"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    model: str  # Hub id or folder
    revision: str | None = None
    quantization: Quantization = "auto"
    device: str = "auto"  # "cpu", "cuda", or CUDA when there is one
    kernels: KernelBuild = "auto"  # "torch" uses plain torch operations only
    dtype: Dtype = "auto"
    tensor_parallel: int = 1  # devices. Sizes and threads below are for each.
    cuda_graphs: bool = True
    speculation: Speculation = "auto"
    threads: int | None = None  # None is every core that the process may use
    gpu_memory_fraction: float = 0.9  # of the card, for weights, adapters and the KV cache together

    max_batch_tokens: int | None = None  # a step's budget; None is chosen by device
    max_sequences: int | None = None  # generations that run at once; None is chosen by device
    # Past this, tenants that hold more than their share are refused. None is chosen by device.
    max_queued_tokens: int | None = None
    kv_cache_bytes: int | None = None  # None is sized from free memory
    kv_page_tokens: int = 16
    adapter_cache_bytes: int = 2 << 30
    adapter_host_bytes: int = 16 << 30  # on a GPU, pinned host memory that adapters are copied from
    adapter_spill_bytes: int = 8 << 30  # local disk for evicted adapters, kept ready to run

    max_rank: int = 512
    max_text_characters: int = 1_000_000
    max_request_tokens: int = 1 << 21
    max_answer_bytes: int = 32 << 20
    stall_seconds: float = 300.0  # a step that takes longer makes the engine unhealthy
