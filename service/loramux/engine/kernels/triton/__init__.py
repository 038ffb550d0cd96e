"""The back end in Triton, for a GPU. Scales, norms and softmax accumulate in float32.

No kernel's launch depends on which adapters are in a step, or on its sequences' lengths: they read those from the
step's inputs. So a step can be replayed as a CUDA graph.
"""

from collections.abc import Callable

from torch import Tensor

from loramux.engine.attention.kv_cache import KvCache
from loramux.engine.batch import Batch
from loramux.engine.kernels.stack import FusedBlocks, Stack
from loramux.engine.kernels.triton.attention import TritonAttention
from loramux.engine.kernels.triton.blocks import TritonBlocks
from loramux.engine.kernels.triton.graphs import Capture
from loramux.engine.kernels.triton.grouped import TritonGrouped
from loramux.engine.kernels.triton.int8 import WeightOnlyInt8
from loramux.engine.kernels.triton.launch import Launcher
from loramux.engine.kernels.triton.lora import TritonTerms
from loramux.engine.kernels.twins import Kernels
from loramux.engine.lora.table import Run
from loramux.engine.quant.grouped import GroupedWeight
from loramux.engine.quant.matrix import Matrix
from loramux.engine.transfer import Inputs


class TritonKernels(Kernels):
    name = "triton"
    overlaps = True

    def __init__(
        self, inputs: Inputs, max_rank: int, multiprocessors: int, new_capture: Callable[[], Capture] | None
    ) -> None:
        super().__init__(inputs)
        self._launcher, self._new_capture = Launcher(inputs, max_rank, multiprocessors), new_capture
        self.captures = new_capture is not None

    def int8_matrix(self, weight: Tensor, bias: Tensor | None, sample: Tensor) -> Matrix:
        return WeightOnlyInt8.quantize(weight, bias)

    def grouped_matrix(self, weight: GroupedWeight, bias: Tensor | None) -> Matrix:
        return TritonGrouped(weight, bias)

    def terms(self, runs: list[Run]) -> TritonTerms:
        return TritonTerms(runs, self._launcher)

    def attention(self, batch: Batch, kv_cache: KvCache | None) -> TritonAttention:
        return TritonAttention(batch, kv_cache, self._launcher)

    def fuse(self, stack: Stack) -> FusedBlocks:
        return TritonBlocks(stack, self._launcher, self._new_capture)
