"""A run's curves and pictures, for TensorBoard."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


class Log:
    def __init__(self, writer: Any) -> None:
        self._writer = writer

    def numbers(self, group: str, values: Mapping[str, float], step: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(f"{group}/{name}", value, step)

    def picture(self, volumes: Tensor, step: int) -> None:
        """The middle coronal slices of (3, X, Y, Z), side by side."""
        coronal = torch.cat(volumes[:, :, volumes.shape[2] // 2].float().cpu().flip(1).unbind(), dim=1)
        self._writer.add_image("input, output, target", (coronal[None].clamp(-1, 0.5) + 1) / 1.5, step)


@contextmanager
def logging_to(folder: Path, first_step: int) -> Iterator[Log]:
    """What an interrupted run logged from `first_step` on is hidden."""
    from torch.utils.tensorboard import SummaryWriter

    previous = threading.excepthook

    def hook(failure: threading.ExceptHookArgs) -> None:
        """TensorBoard's thread hands a full disk's error to the caller, and need not print a traceback as well."""
        if not (isinstance(failure.exc_value, OSError) and type(failure.thread).__module__.startswith("tensorboard")):
            previous(failure)

    threading.excepthook = hook
    try:
        with SummaryWriter(str(folder), purge_step=first_step) as writer:
            yield Log(writer)
    finally:
        threading.excepthook = previous
