"""The back end in C, for float32 on x86-64. A row gets the same bits whatever else is in its batch.

One call does what takes torch a dozen, and on small batches the calls are most of the cost.
"""

from torch import Tensor

from loramux.engine.attention.kv_cache import KvCache
from loramux.engine.batch import Batch
from loramux.engine.kernels.cpu.blocks import CpuSeq2Seq, fuse, has_own_matrices
from loramux.engine.kernels.cpu.library import KernelLibrary
from loramux.engine.kernels.cpu.matrices import CpuFloat, CpuInt8
from loramux.engine.kernels.cpu.operations import CpuAttention, CpuTerms, normalize
from loramux.engine.kernels.stack import FusedBlocks, FusedSeq2Seq, NormWeights, Stack
from loramux.engine.kernels.twins import Kernels
from loramux.engine.lora.table import Run
from loramux.engine.quant.int8 import float_columns
from loramux.engine.quant.matrix import Matrix
from loramux.engine.transfer import Inputs


class CpuKernels(Kernels):
    def __init__(self, inputs: Inputs, library: KernelLibrary) -> None:
        super().__init__(inputs)
        self.name, self._library = library.name, library

    def float_matrix(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        return CpuFloat(weight, bias, self._library)

    def int8_matrix(self, weight: Tensor, bias: Tensor | None, sample: Tensor) -> Matrix:
        return CpuInt8(weight, bias, float_columns(sample), self._library, sample)

    def normalize(self, norm: NormWeights, x: Tensor) -> Tensor:
        return normalize(self._library, norm, x, None, 1)

    def terms(self, runs: list[Run]) -> CpuTerms:
        return CpuTerms(runs, self._library)

    def attention(self, batch: Batch, kv_cache: KvCache | None) -> CpuAttention:
        return CpuAttention(batch, kv_cache, self._library)

    def fuse(self, stack: Stack) -> FusedBlocks | None:
        return fuse(stack, self._library)

    def fuse_seq2seq(self, encoder: Stack, decoder: Stack) -> FusedSeq2Seq | None:
        return (
            CpuSeq2Seq(encoder, decoder, self._library)
            if has_own_matrices(encoder) and has_own_matrices(decoder)
            else None
        )
