"""Where the work runs."""

import os
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar, cast

import torch

Item = TypeVar("Item")


def default_device() -> str:
    """A GPU if there is one, and under `torchrun` this process's own."""
    if not torch.cuda.is_available():
        return "cpu"
    return f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"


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
