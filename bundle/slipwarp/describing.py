"""A component's class and options as JSON. Read from the objects, it is the same however they were configured."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

_NOT_OPTIONS = ("training", "progress", "R")


def described(part: Any) -> Any:
    if isinstance(part, str | int | float | None):
        return part
    if isinstance(part, Path):
        return part.name
    if isinstance(part, np.ndarray | set):
        return part.tolist() if isinstance(part, np.ndarray) else sorted(part)
    if isinstance(part, list | tuple):
        return [described(item) for item in part]
    if isinstance(part, dict | nn.ModuleDict):
        return {str(key): described(value) for key, value in part.items()}
    options = getattr(part, "__dict__", {}) | dict(part.named_children() if isinstance(part, nn.Module) else ())
    public = {key: value for key, value in options.items() if key[0] != "_" and key not in _NOT_OPTIONS}
    return {"type": type(part).__name__, **described(public)}
