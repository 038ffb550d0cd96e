"""CUDA graphs: a step's launches are recorded once for each of a few sizes, and then replayed."""

from collections.abc import Callable

import torch
from torch import Tensor

from loramux.engine.batch import Batch
from loramux.engine.kernels.triton.launch import Capacity
from loramux.engine.transfer import STAGING_BYTES

Work = Callable[[], Tensor]
# Records some work, and returns a function that does it again on the same memory and returns the same tensor.
Capture = Callable[[Work], Work]

_MAX_DECODE_SEQUENCES = 256
# Past these many tokens, the device takes longer than the host needs to launch its kernels one by one.
_MAX_PREFILL_TOKENS = 1024
_MAX_ENCODER_TOKENS = 8192
_SHORT_TEXT_TOKENS = 8  # An encoder's step of shorter texts takes a larger graph.


class CudaCapture:
    """Its graphs share their memory, so one's output must be read before another is replayed."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, work: Work) -> Work:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()  # Kernels are compiled, and cuBLAS gets its workspace, outside the graph.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            output = work()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def capacities(causal: bool, max_tokens: int, max_sequences: int) -> list[Capacity]:
    """In the order in which a step should try them."""
    if not causal:
        sizes = _sizes(16, min(max_tokens, _MAX_ENCODER_TOKENS))
        return [Capacity(tokens, tokens // _SHORT_TEXT_TOKENS, False) for tokens in sizes]
    decodes = [Capacity(rows, rows, True) for rows in _sizes(1, min(max_sequences, _MAX_DECODE_SEQUENCES))]
    sizes = _sizes(32, min(max_tokens, _MAX_PREFILL_TOKENS))
    return decodes + [Capacity(tokens, min(tokens, max_sequences), False) for tokens in sizes]


def fits(batch: Batch, capacity: Capacity) -> bool:
    tokens, sequences = len(batch.token_ids), len(batch.lengths)
    return (
        tokens <= capacity.tokens
        and sequences <= capacity.sequences
        and (tokens == sequences or not capacity.decode)
        and batch.pages.nbytes <= STAGING_BYTES // 2
    )


def _sizes(smallest: int, largest: int) -> list[int]:
    """Powers of two, with the sizes half way between them from 24 on, up to the first that holds `largest`."""
    sizes = [smallest] if largest else []
    while sizes and (last := sizes[-1]) < largest:
        sizes.append(last * 2 if last < 16 else last // 3 * 4 if last % 3 == 0 else last * 3 // 2)
    return sizes
