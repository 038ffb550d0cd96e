"""The experts of a mixture-of-experts layer, as a quantized matrix for each. The router stays the model's own."""

from typing import Any

import torch
from torch import Tensor, nn

from loramux.engine.backend import Backend
from loramux.engine.models.layers import make_matrix
from loramux.engine.quant.matrix import Matrix

_ROLES = ("gate_up_proj", "down_proj")  # each [experts, outputs, inputs]


class Experts(nn.Module):
    """Quantized by its first call, as `Linear` is. Adapters do not change it."""

    def __init__(self, source: Any, quantization: str, backend: Backend) -> None:
        super().__init__()
        self._quantization, self._backend = quantization, backend
        self._gate = source._apply_gate  # transformers' hook for a family's own gating
        self._pending = vars(source).pop("stored", None) or {
            role: getattr(source, role).data for role in _ROLES
        }
        for role in _ROLES:
            delattr(source, role)
        # By expert. The outputs of an expert's matrices lie side by side.
        self._up: list[list[Matrix]] = []
        self._down: list[list[Matrix]] = []

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for expert in (*self._up, *self._down) for matrix in expert)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[tokens, hidden], and each token's experts and their weights, [tokens, k]."""
        if not self._up:
            self._convert(hidden_states)
        chosen = top_k_index.flatten()
        counts = chosen.bincount(minlength=len(self._up)).tolist()  # On a GPU, this waits for the device.
        y = hidden_states.new_zeros((len(chosen), hidden_states.shape[1]))
        # An index past the last expert chooses none.
        for up, down, places in zip(self._up, self._down, chosen.argsort().split(counts), strict=False):
            if len(places):
                x = hidden_states[places // top_k_index.shape[1]]
                y[places] = _multiply(down, self._gate(_multiply(up, x)))
        weighted = y.view(*top_k_index.shape, -1).float() * top_k_weights[..., None]
        return weighted.sum(1).to(y.dtype)

    def _convert(self, sample: Tensor) -> None:
        """Every expert is shown the whole sample, since the router may give one none of it."""
        for up, down in zip(*map(self._pending.pop, _ROLES), strict=True):
            self._up.append(self._matrices(up, sample))
            self._down.append(self._matrices(down, self._gate(_multiply(self._up[-1], sample))))

    def _matrices(self, source: Any, sample: Tensor) -> list[Matrix]:
        """From a float weight, or from a pre-quantized checkpoint's layers."""
        backend = self._backend
        if isinstance(source, Tensor):
            return [make_matrix(source, None, self._quantization, sample, backend)]
        return [backend.kernels.grouped_matrix(layer.read().to(backend.device), None) for layer in source]


def is_plain_experts(module: Any) -> bool:
    """transformers sets these flags on the classes that compute as `Experts` does."""
    return (
        getattr(module, "has_gate", False)
        and not any(getattr(module, flag, False) for flag in ("is_transposed", "has_post_expert_norm"))
        and {name for name, _ in module.named_parameters()} == set(_ROLES)
        and not any(True for _ in module.buffers())
        and len(module.gate_up_proj) == len(module.down_proj) == module.num_experts
    )


def _multiply(matrices: list[Matrix], x: Tensor) -> Tensor:
    return matrices[0](x) if len(matrices) == 1 else torch.cat([matrix(x) for matrix in matrices], dim=1)
