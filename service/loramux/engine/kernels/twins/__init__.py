"""The back end in plain torch operations. It runs anywhere, and says what the other back ends must compute."""

from torch import Tensor

from loramux.engine.attention.kv_cache import KvCache
from loramux.engine.batch import Batch
from loramux.engine.kernels.stack import FusedBlocks, FusedSeq2Seq, NormWeights, Stack
from loramux.engine.kernels.twins.attention import Attention, TorchAttention
from loramux.engine.kernels.twins.terms import AdapterTerms, normalize
from loramux.engine.lora.table import Run
from loramux.engine.quant.grouped import GroupedMatrix, GroupedWeight
from loramux.engine.quant.int8 import float_columns, torch_int8
from loramux.engine.quant.matrix import FloatMatrix, Matrix
from loramux.engine.transfer import Inputs


class Kernels:
    """`terms` and `attention` add their arrays to the step's inputs."""

    name = "torch"
    overlaps = False  # whether a step should be launched before the last one is recorded
    captures = False  # whether fused steps run as CUDA graphs

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs

    def float_matrix(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        return FloatMatrix(weight, bias)

    def int8_matrix(self, weight: Tensor, bias: Tensor | None, sample: Tensor) -> Matrix:
        """`sample` is [rows, inputs] of what the layer gets from ordinary text."""
        return torch_int8(weight, bias, float_columns(sample))

    def grouped_matrix(self, weight: GroupedWeight, bias: Tensor | None) -> Matrix:
        return GroupedMatrix(weight, bias)

    def normalize(self, norm: NormWeights, x: Tensor) -> Tensor:
        return normalize(norm, x, norm.weight, norm.bias)

    def terms(self, runs: list[Run]) -> AdapterTerms:
        return AdapterTerms(runs)

    def attention(self, batch: Batch, kv_cache: KvCache | None) -> Attention:
        return TorchAttention(batch, kv_cache, self.inputs)

    def fuse(self, stack: Stack) -> FusedBlocks | None:
        """None if the model's own layers must run."""
        return None

    def fuse_seq2seq(self, encoder: Stack, decoder: Stack) -> FusedSeq2Seq | None:
        return None
