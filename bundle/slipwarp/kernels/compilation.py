"""Numba settings shared by every kernel."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, wraps
from types import FunctionType
from typing import Any

import numba
import torch
from torch import Tensor

# Everything in `fastmath` except the promise that no value is NaN or infinite.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "no_cfunc_wrapper": True,
    "error_model": "numpy",
    "fastmath": {"contract", "reassoc", "nsz", "arcp"},
}
_ONE_AT_A_TIME = threading.Lock()


def _jit(function: Callable[..., Any], parallel: bool = False) -> Callable[..., Any]:
    try:
        return numba.njit(cache=True, parallel=parallel, **_OPTIONS)(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache folder can be written.
        return numba.njit(parallel=parallel, **_OPTIONS)(function)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a single-threaded function, which kernels may call."""
    return _jit(function)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a `prange` loop that takes tensors and uses as many threads as PyTorch does."""

    @cache
    def build(parallel: bool) -> Callable[..., None]:
        twin = FunctionType(function.__code__, function.__globals__, function.__name__)
        # Numba files its cache by name, and would otherwise mistake one build for the other.
        twin.__qualname__ = f"{function.__qualname__}_{'parallel' if parallel else 'serial'}"
        return _jit(twin, parallel)

    @wraps(function)
    def launch(*arguments: Any) -> None:
        threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
        # Forked DataLoader workers have one thread, and OpenMP aborts if they enter it at all.
        if threads > 1:
            numba.set_num_threads(threads)
        # Without OpenMP or TBB, Numba aborts if two threads launch at once.
        with _ONE_AT_A_TIME if threads > 1 and numba.threading_layer() == "workqueue" else nullcontext():
            build(threads > 1)(*(a.detach().numpy() if isinstance(a, Tensor) else a for a in arguments))

    return launch
