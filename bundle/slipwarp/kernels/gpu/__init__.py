"""Triton versions of the two primitives that the others are built from. Imported on first use."""

import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch


def on_gpu(name: str) -> Callable[..., Any]:
    """The function `fast` of that module."""

    def run(*arguments: Any) -> Any:
        return import_module(f"{__name__}.{name}").fast(*arguments)

    return run


@cache
def has_triton() -> bool:
    """PyTorch brings it on Linux only, and it needs a C compiler and Python's headers."""
    try:
        on_gpu("separable")(torch.ones(1, 1, 1, device="cuda"), *[torch.ones(1, 1, device="cuda")] * 3)
    except Exception as error:
        warnings.warn(f"Triton does not work here, so slower kernels are used: {error}", stacklevel=1)
        return False
    return True
