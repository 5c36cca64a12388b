"""Where the work runs."""

import os
from dataclasses import is_dataclass, replace
from typing import TypeVar, cast

import torch

Item = TypeVar("Item")


def default_device() -> str:
    """A GPU if there is one, and under `torchrun` this process's own."""
    if not torch.cuda.is_available():
        return "cpu"
    return f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"


def moved(item: Item, device: torch.device | str) -> Item:
    """A tensor, or a dataclass with all the tensors in it, on that device. What is there already is not copied."""
    if isinstance(item, torch.Tensor):
        return cast(Item, item.to(device))
    if not is_dataclass(item) or isinstance(item, type):
        return item
    parts = {name: part for name, part in vars(item).items() if name in item.__dataclass_fields__}
    changed = {name: new for name, part in parts.items() if (new := moved(part, device)) is not part}
    return replace(item, **changed) if changed else item
