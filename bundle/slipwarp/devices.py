"""Where the work runs."""

import os

import torch


def default_device() -> str:
    """A GPU if there is one, and under `torchrun` this process's own."""
    if not torch.cuda.is_available():
        return "cpu"
    return f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
