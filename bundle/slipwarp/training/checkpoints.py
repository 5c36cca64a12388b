"""A training run's folder, which one run holds at a time and whose checkpoints are always whole."""

import hashlib
import io
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from slipwarp.data.outputs import check_writable, recover, staged
from slipwarp.describing import described
from slipwarp.errors import InputError
from slipwarp.training.processes import on_first
from slipwarp.weights import shipped

BEST, LAST = "model.pt", "last.pt"
VERSION = 1
_LATER_OPTIONS: dict[str, dict[str, Any]] = {}
"""For each class, the options it gained since version 0.1, with the value at which it acts as it did then."""


def recipe_of(*parts: Any) -> str:
    """A fingerprint of the data and settings that a resumed run must share with its checkpoint."""

    def as_first_released(options: dict[str, Any]) -> dict[str, Any]:
        later = _LATER_OPTIONS.get(str(options.get("type")), {})
        return {key: value for key, value in options.items() if key not in later or value != later[key]}

    recipe = json.loads(json.dumps(described(parts)), object_hook=as_first_released)
    return hashlib.sha256(json.dumps(recipe).encode()).hexdigest()


def weights_of(network: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.cpu() for name, tensor in network.state_dict().items()}


@contextmanager
def held(folder: Path, weights: str | None, signs_of_own_run: list[str]) -> Iterator[None]:
    """Keep other runs out of the folder. A `model.pt` there is another run's, unless one of the signs is there too."""
    with ExitStack() as stack:

        def take() -> None:
            if folder.resolve().is_relative_to(shipped("")):
                raise InputError(
                    f"Cannot train into {folder}: it holds the shipped weights. Choose another output_dir."
                )
            check_writable(folder, [BEST, LAST], [] if weights is None else [Path(weights)])
            try:
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(folder / ".training.lock", timeout=0))
            except Timeout:
                raise InputError(
                    f"Cannot train into {folder}: another run is training there. "
                    "Choose another output_dir or, under torchrun, add multi_gpu_train.json."
                ) from None
            if (folder / BEST).exists() and not any((folder / name).exists() for name in signs_of_own_run):
                raise InputError(
                    f"Cannot train into {folder}: it holds another run's {BEST}. Choose another output_dir."
                )
            recover(folder)

        try:
            on_first(take)
            yield
        except OSError as error:  # The logs, too, can meet a full disk.
            raise InputError(f"Cannot train into {folder}: {error}.") from error


def save_checkpoint(content: dict[str, Any], path: Path) -> None:
    buffer = io.BytesIO()  # Writing to a file, torch.save hides a full disk behind an error of its own.
    torch.save(content, buffer)
    with staged(path.parent, [path.name]) as scratch:
        (scratch / path.name).write_bytes(buffer.getbuffer())
