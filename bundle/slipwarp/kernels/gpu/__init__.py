"""Triton versions of the two primitives that the others are built from. Imported on first use."""

import threading
import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch

LAUNCHING = threading.Lock()
"""Triton compiles and loads a kernel at its first launch, which two threads must not do at once."""


def on_gpu(name: str) -> Callable[..., Any]:
    """The function `fast` of that module."""

    def run(*arguments: Any) -> Any:
        return import_module(f"{__name__}.{name}").fast(*arguments)

    return run


@cache
def has_triton(device: torch.device) -> bool:
    """PyTorch brings it on Linux only, and it needs a C compiler, Python's headers and a recent GPU."""
    volume, matrix = torch.ones(1, 3, 1, 1, 1, device=device), torch.ones(3, 7, device=device)
    try:
        on_gpu("separable")(volume, *[matrix[:1, :1]] * 3)
        values, pullback = on_gpu("sampling")(volume, volume, matrix, [1, 1, 1], None, False)
        pullback(values, [True, True])
    except Exception as error:
        warnings.warn(f"Triton does not work here, so slower kernels are used: {error}", stacklevel=1)
        return False
    return True
