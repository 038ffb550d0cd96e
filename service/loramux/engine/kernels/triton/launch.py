"""What the kernels' launches have in common."""

from typing import NamedTuple

import numpy as np

from loramux.engine.transfer import Inputs


class Launcher(NamedTuple):
    inputs: Inputs
    max_rank: int
    multiprocessors: int

    def splits(self, programs: int, each: int, most: int) -> int:
        """Into how many parts to cut each program's work, so that a multiprocessor has about `each` programs."""
        return max(1, min(most, each * self.multiprocessors // programs))


class Capacity(NamedTuple):
    """The fixed sizes of a step that is a graph. Its arrays are padded to these."""

    tokens: int
    sequences: int
    decode: bool  # every sequence has one token


def tiles_of(counts: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Cuts groups of rows into tiles of at most `size`. Returns each tile's group, and its first row in the group."""
    tiles = -(-counts // size)
    groups = np.repeat(np.arange(len(counts)), tiles)
    return groups, (np.arange(len(groups)) - (tiles.cumsum() - tiles)[groups]) * size


def padded(array: np.ndarray, rows: int, fill: int = 0) -> np.ndarray:
    result = np.full((rows, *array.shape[1:]), fill, dtype=array.dtype)
    result[: len(array)] = array
    return result


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
