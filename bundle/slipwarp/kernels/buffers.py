"""Memory for the kernels' outputs. A fresh page costs more to map than a kernel spends on filling it."""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

_SPARE: ContextVar[defaultdict[int, list[np.ndarray]] | None] = ContextVar("spare", default=None)


@contextmanager
def reusing_buffers() -> Iterator[None]:
    """Within a loop that repeats its shapes, give each kernel the memory that the last round is done with."""
    spare: defaultdict[int, list[np.ndarray]] = defaultdict(list)
    token = _SPARE.set(spare)
    try:
        yield
    finally:
        _SPARE.reset(token)
        for buffers in spare.values():
            buffers.clear()


def empty(*shape: int) -> Tensor:
    """An uninitialised float32 tensor. It comes from NumPy, which asks the system for huge pages."""
    spare = _SPARE.get()
    if spare is None:
        return torch.from_numpy(np.empty(shape, np.float32))
    buffers = spare[math.prod(shape)]
    buffer = buffers.pop() if buffers else np.empty(math.prod(shape), np.float32)
    view = buffer.reshape(shape)  # Lives exactly as long as the tensor's storage.
    weakref.finalize(view, buffers.append, buffer)
    return torch.from_numpy(view)


def zeros(*shape: int) -> Tensor:
    return empty(*shape).zero_()
