"""Work on two scans at once, since unpacking files and labelling regions use one core each."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Value = TypeVar("Value")


def side_by_side(first: Callable[[], Value], second: Callable[[], Value]) -> tuple[Value, Value]:
    """Both results. If both fail, the error is that of `first`."""
    if torch.get_num_threads() == 1:
        return first(), second()
    with ThreadPoolExecutor(1) as other:
        pending = other.submit(second)
        return first(), pending.result()
