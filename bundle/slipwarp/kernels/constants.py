"""Small tensors that are made once, and copied to a GPU once. A CUDA graph can record neither."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from slipwarp.kernels.scripting import scripted_as

Maker = TypeVar("Maker", bound=Callable[..., Tensor])

_COPIES = WeakIdKeyDictionary()


def made_once(function: Maker) -> Maker:
    """Cache a function that gives a tensor, which callers must not change."""

    @lru_cache(maxsize=256)
    def make(*arguments: Any, **options: Any) -> Tensor:
        with torch.inference_mode(False):  # The tensor must also serve later calls that need gradients.
            return function(*arguments, **options)

    @wraps(function)  # TorchScript looks for its twin on plain functions only.
    def cached(*arguments: Any, **options: Any) -> Tensor:
        # A trace is checked against a second one, which must record the same steps.
        return (function if torch.jit.is_tracing() else make)(*arguments, **options)

    return scripted_as(function)(cast(Maker, cached))


def constant(values: tuple[Any, ...], like: Tensor) -> Tensor:
    """Numbers in nested tuples, with the type and device of `like`."""
    return _constant(values, like.dtype, like.device)


@made_once
def _constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


def placed(tensor: Tensor, like: Tensor) -> Tensor:
    """With the type and device of `like`. A matrix on the CPU is taken never to change, and keeps its copy."""
    if like.is_cpu or not tensor.is_cpu or tensor.ndim != 2 or tensor.requires_grad:
        return tensor.to(like)
    copies, key = _COPIES.setdefault(tensor, {}), (like.device, like.dtype)
    if key not in copies:
        with torch.inference_mode(False):
            copies[key] = tensor.to(like.dtype).contiguous().to(like.device)
    return copies[key]
