"""Moves volumes between the levels of a pyramid. Voxel i of a level lies on voxel 2 i of the next finer one."""

import torch
from torch import Tensor

from slipwarp.kernels import separable
from slipwarp.kernels.constants import made_once
from slipwarp.kernels.scripting import Shape
from slipwarp.kernels.separable import windows


def _tents(size: int) -> Tensor:
    return 2 * windows(size + 1 - size % 2, [1.0, 2.0, 1.0], 2)[:, :size]


@made_once
def _halving(size: int) -> Tensor:
    tents = _tents(size)
    return tents / tents.sum(1, keepdim=True)


@made_once
def _doubling(size: int) -> Tensor:
    return _tents(size).T.contiguous()


def halved(volume: Tensor) -> Tensor:
    """Averaged onto every second voxel."""
    return separable(volume, [_halving(size) for size in volume.shape[-3:]])


def every_second(volume: Tensor) -> Tensor:
    """As `halved`, without blurring a discontinuity."""
    for axis, size in enumerate(volume.shape[-3:], start=-3):
        volume = volume.index_select(axis, torch.arange(0, size + 1, 2, device=volume.device).clamp(max=size - 1))
    return volume


def doubled(nodes: Tensor, shape: Shape) -> Tensor:
    """Interpolated linearly to the finer level, whose shape is given."""
    return separable(nodes, [_doubling(size) for size in shape])
