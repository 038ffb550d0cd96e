"""The keys and values of a decoder's earlier tokens. `PagePool` says which pages are whose."""

import torch


class KvCache:
    """A token's slot is its page times `page_tokens`, plus its place in the page."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        pages: int,
        page_tokens: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        layers, key_heads, size = shape
        # No kernel reads a slot before it is written. On a CPU, such memory is never taken from the system.
        self.tensor = torch.empty(
            (layers, 2, pages * page_tokens, key_heads, size), device=device, dtype=dtype
        )
        self.layers = [(layer[0], layer[1]) for layer in self.tensor]
        self.page_tokens = page_tokens
