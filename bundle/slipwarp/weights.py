"""Loads trained weights, and finds the ones that ship with the package."""

import json
import os
from pathlib import Path

import torch
from torch import nn

from slipwarp.errors import InputError

_PACKAGE = Path(__file__).resolve().parent
ROOT = next((folder for folder in (_PACKAGE, *_PACKAGE.parents[:2]) if (folder / "configs").is_dir()), _PACKAGE)
"""Holds `configs` and `models`: the package when installed from a wheel, a downloaded bundle, or the checkout."""


def config_folders(root: Path = ROOT) -> dict[str, Path]:
    """Each model's configs. A wheel or checkout has a folder for each model, and a bundle has one model."""
    files = sorted([*root.glob("configs/metadata.json"), *root.glob("configs/*/metadata.json")])
    return {json.loads(path.read_bytes())["model"]: path.parent for path in files}


def shipped(name: str) -> str:
    """The path of a file in `models`, such as "lung/model.pt"."""
    model, _, file = name.partition("/")
    return str(ROOT / "models" / (file if config_folders().get(model) == ROOT / "configs" else name))


def with_weights(network: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """The network with every one of its weights taken from a bare state dict, ready for inference."""
    path = Path(path).expanduser()
    if not path.is_file():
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
