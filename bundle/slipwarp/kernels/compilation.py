"""Compiles the kernels with Numba, and shares their loops between threads."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch
from numba import prange, types
from torch import Tensor

Part = tuple[int, int]
"""Which of how many equal parts of a loop."""

# Everything in `fastmath` except the promise that no value is NaN or infinite.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz", "arcp"}}
_ONE_AT_A_TIME = threading.Lock()


def _cached(decorator: Callable[..., Any], function: Callable[..., Any], *signature: Any, **options: Any) -> Any:
    try:
        return decorator(*signature, cache=True, **_OPTIONS, **options)(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache folder can be written.
        return decorator(*signature, **_OPTIONS, **options)(function)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a single-threaded function, which kernels may call."""
    # Not inlined, it would have two builds that round differently, and the state of the cache would pick one.
    return _cached(numba.njit, function, nogil=True, no_cfunc_wrapper=True, forceinline=True)


@compiled
def tasks(part: Part, count: int) -> range:
    return range(count * part[0] // part[1], count * (part[0] + 1) // part[1])


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a loop over `tasks(part, ...)`. The result takes tensors, and uses as many threads as PyTorch does.

    Threads reach the loop through a pointer. Inside a `prange`, Numba would compile all of it four times.
    """
    builds: dict[tuple[Any, ...], tuple[Any, Callable[..., None]]] = {}

    @wraps(function)
    def launch(*arguments: Any) -> None:
        values = tuple(a.detach().numpy() if isinstance(a, Tensor) else a for a in arguments)
        threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
        # Forked DataLoader workers have one thread, and OpenMP aborts if they enter it at all.
        if threads > 1:
            numba.set_num_threads(threads)
        key = threads > 1, *map(_kind, values)
        if key not in builds:
            builds[key] = _build(function, values, threads > 1)
        loop, share = builds[key]
        # Without OpenMP or TBB, Numba aborts if two threads launch at once.
        with _ONE_AT_A_TIME if threads > 1 and numba.threading_layer() == "workqueue" else nullcontext():
            share(loop, threads, values)

    return launch


def _kind(value: Any) -> Any:
    """As fine as Numba's type, and quicker to find."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim, value.flags.c_contiguous, value.flags.f_contiguous, value.flags.writeable
    return type(value)


def _share(loop: Callable[..., None], threads: int, values: tuple[Any, ...]) -> None:
    for thread in prange(threads):
        loop((np.int64(thread), threads), *values)


def _build(function: Callable[..., None], values: tuple[Any, ...], parallel: bool) -> tuple[Any, Callable[..., None]]:
    kinds = numba.typeof(values)
    signature = types.void(types.UniTuple(types.int64, 2), *kinds)
    share = FunctionType(_share.__code__, _share.__globals__)
    # Numba files its cache by name, and processes that fill one file at once can mix up its entries.
    share.__qualname__ = f"{function.__module__}.{function.__name__}_{'parallel' if parallel else 'serial'}"
    outer = types.void(types.FunctionType(signature), types.int64, kinds)
    dispatcher = _cached(numba.njit, share, outer, parallel=parallel, nogil=True, no_cfunc_wrapper=True)
    return _cached(numba.cfunc, function, signature), dispatcher.overloads[outer.args].entry_point
