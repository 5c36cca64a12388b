"""Keeps the cores on useful work."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

Value = TypeVar("Value")


def side_by_side(first: Callable[[], Value], second: Callable[[], Value]) -> tuple[Value, Value]:
    """Both results: unpacking a scan or labelling its regions uses one core. If both fail, the first error counts."""
    if torch.get_num_threads() == 1:
        return first(), second()
    with ThreadPoolExecutor(1) as other:
        pending = other.submit(second)
        return first(), pending.result()


def one_blas_thread() -> AbstractContextManager[Any]:
    """NumPy's and SciPy's threads gain nothing on our small matrices, and then spin on the kernels' cores."""
    return _pools().limit(limits=1, user_api="blas")


@cache
def _pools() -> ThreadpoolController:
    return ThreadpoolController()
