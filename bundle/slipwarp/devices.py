"""Where the work runs."""

import os
import warnings
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar, cast

import torch

Item = TypeVar("Item")


def default_device() -> str:
    """A GPU if this process can use one, and under `torchrun` its own. A forked worker may be barred from CUDA."""
    if torch.cuda._is_in_bad_fork() or not torch.cuda.is_available():
        return "cpu"
    device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    try:
        torch.ones(1, device=device)
    except RuntimeError as error:  # Any other fault, such as a full GPU, is reported where the device is used.
        if "no kernel image" in str(error):
            warnings.warn("This build of PyTorch does not support this GPU, so the CPU is used.", stacklevel=1)
            return "cpu"
    return device


def moved(item: Item, device: torch.device | str) -> Item:
    """A tensor, or a dict or dataclass with all the tensors in it, on that device. Nothing is copied needlessly."""
    if isinstance(item, torch.Tensor):
        return cast(Item, item.to(device))
    if isinstance(item, dict):
        return cast(Item, item | changed) if (changed := _moved_parts(item, device)) else item
    if is_dataclass(item) and not isinstance(item, type):
        changed = _moved_parts({part.name: getattr(item, part.name) for part in fields(item)}, device)
        return replace(item, **changed) if changed else item
    return item


def _moved_parts(parts: dict[str, Any], device: torch.device | str) -> dict[str, Any]:
    return {name: new for name, part in parts.items() if (new := moved(part, device)) is not part}
