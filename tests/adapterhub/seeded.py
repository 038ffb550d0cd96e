"""Weights that follow from their names, so that the recorded answers need no weight files beside them."""

import zlib

import numpy as np
import torch


def values(name, shape):
    # RandomState's stream is the same in every version of numpy.
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(tuple(shape))
    is_gain = name.endswith("scaling") or (len(shape) == 1 and name.endswith("weight")) or shape[-1] == 1
    return torch.tensor(0.1 * noise + is_gain, dtype=torch.float32)
