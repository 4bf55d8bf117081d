"""Tensors as Torch stores them: a size, a stride and an offset into a flat array."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def view(
    storage: NDArray[Any], size: Sequence[int], stride: Sequence[int], offset: int
) -> NDArray[Any]:
    """The tensor, without a copy. Raises ValueError if it would reach outside the storage."""
    size, stride = list(map(operator.index, size)), list(map(operator.index, stride))
    if len(size) != len(stride) or min([offset, *size, *stride]) < 0:
        raise ValueError("a tensor has an impossible size, stride or offset")
    end = offset + sum((count - 1) * step for count, step in zip(size, stride, strict=True)) + 1
    if math.prod(size) and max(end, math.prod(size)) > len(storage):
        raise ValueError(f"a tensor reaches beyond the {len(storage):,} stored weights")
    strides = [step * storage.itemsize for step in stride]
    return np.lib.stride_tricks.as_strided(storage[offset:], size, strides)
