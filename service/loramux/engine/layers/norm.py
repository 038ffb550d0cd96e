"""RMS normalization in one call instead of seven."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loramux.engine.layers.backend import Backend

# These compute weight * x / rms(x). Other families' classes of a like name differ: Gemma's adds 1 to the weight.
PLAIN_RMS_NORMS = frozenset(
    {"LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "T5LayerNorm", "MT5LayerNorm"}
)


class RmsNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, epsilon: float, backend: Backend) -> None:
        super().__init__()
        self.weight = weight
        self._epsilon, self._kernels = epsilon, backend.kernels

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        size = x.shape[-1]
        if self._kernels is None or size != weight.numel():
            return F.rms_norm(x, weight.shape, weight, self._epsilon)
        x = x.contiguous()
        y = torch.empty_like(x)
        self._kernels.rms_norm(
            x.data_ptr(), weight.data_ptr(), y.data_ptr(), x.numel() // size, size, self._epsilon
        )
        return y
