"""Loads trained weights, and finds the ones that ship with the package."""

import os
from pathlib import Path

import torch
from torch import nn

from slipwarp.errors import InputError

_PACKAGE = Path(__file__).resolve().parent
ROOT = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1]
"""Holds `configs` and `models`: the package itself when installed from a wheel, else the checkout."""


def shipped(name: str) -> str:
    """The path of a file in `models`, such as "lung/model.pt"."""
    return str(ROOT / "models" / name)


def with_weights(network: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """The network with every one of its weights taken from a bare state dict, ready for inference."""
    if not Path(path).is_file():
        raise InputError(f"Cannot use the weights {path}: there is no such file.")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(f"Cannot use the weights {path}: the file is damaged, or holds more than tensors.") from error
    try:
        network.load_state_dict(state)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"Cannot use the weights {path}: they do not fit this {type(network).__name__}.") from error
    return network.eval()
