"""Several processes that train as one, under `torchrun`. Without it, each function is that of a single process."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from slipwarp.errors import InputError
from slipwarp.kernels import precise

Value = TypeVar("Value")
_LONGEST_VALIDATION = timedelta(hours=12)  # The other processes wait while the first validates.


def join_processes(device: str) -> None:
    """Connect the processes that `torchrun` started."""
    if "RANK" not in os.environ:
        raise InputError("multi_gpu_train.json needs torchrun. Start the command with it, or leave the file out.")
    backend, own = "gloo", torch.device(device)
    if own.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) if own.index is None else own.index)
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count():
            backend = "nccl"  # It cannot serve two processes on one GPU.
    warnings.filterwarnings("ignore", "Grad strides do not match")  # They differ only along axes of length 1.
    if not distributed.is_initialized():
        distributed.init_process_group(backend, timeout=_LONGEST_VALIDATION)


def leave_processes() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def process_count() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if process_count() > 1 else 0


def on_first(work: Callable[..., Value], *arguments: Any) -> Value:
    """Only the first process does the work. All wait for it, and get its result or its `InputError`."""
    if process_count() == 1:
        return work(*arguments)
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome[0] = work(*arguments)
        except InputError as error:
            outcome[0] = error
    distributed.broadcast_object_list(outcome)
    if isinstance(outcome[0], InputError):
        raise outcome[0]
    return outcome[0]


def say(message: str) -> None:
    if rank() == 0:
        print(message, flush=True)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return _Sum.apply(upstream)


def pooled(values: Tensor) -> Tensor:
    """The sum over all processes, with its gradient."""
    return _Sum.apply(values) if process_count() > 1 else values


@contextmanager
def pooled_batch_norm(network: nn.Module) -> Iterator[None]:
    """Batch statistics span all processes. PyTorch's `SyncBatchNorm` would do this on GPUs only."""
    kinds = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
    layers = [layer for layer in network.modules() if isinstance(layer, kinds) and process_count() > 1]
    for layer in layers:
        layer.forward = partial(_normalise, layer)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _normalise(layer: Any, features: Tensor) -> Tensor:
    if not layer.training:
        return type(layer).forward(layer, features)
    values, axes = precise(features), (0, *range(2, features.ndim))
    variance, mean = (part.double() for part in torch.var_mean(values, axes, correction=0))
    own_count = values.numel() // len(mean)
    count, total, squares = pooled(own_count * torch.stack([torch.ones_like(mean), mean, variance + mean**2]))
    mean, variance = total / count, squares / count - (total / count) ** 2
    if layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked += 1
            share = 1 / layer.num_batches_tracked if layer.momentum is None else layer.momentum
            layer.running_mean += share * (mean - layer.running_mean)
            layer.running_var += share * (variance * count / (count - 1) - layer.running_var)
    scale = (variance + layer.eps).rsqrt() * (layer.weight if layer.affine else 1)
    shift = (layer.bias if layer.affine else 0) - mean * scale
    scale, shift = (part.to(values).view(-1, *[1] * (features.ndim - 2)) for part in (scale, shift))
    return torch.addcmul(shift, values, scale).to(features.dtype)
