"""Moves volumes between the levels of a pyramid. Voxel i of a level lies on voxel 2 i of the next finer one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from slipwarp.kernels import separable, window_matrix

_POOL = (1.0, 2.0, 1.0)


def _pooling(size: int) -> Tensor:
    return window_matrix(size + 1 - size % 2, _POOL, 2)[:, :size]


def halved(volume: Tensor) -> Tensor:
    """Averaged onto every second voxel."""
    return separable(volume, [weights / weights.sum(1, keepdim=True) for weights in map(_pooling, volume.shape[-3:])])


def every_second(volume: Tensor) -> Tensor:
    """As `halved`, without blurring a discontinuity."""
    for axis, size in enumerate(volume.shape[-3:], start=-3):
        volume = volume.index_select(axis, torch.arange(0, size + 1, 2, device=volume.device).clamp(max=size - 1))
    return volume


def doubled(nodes: Tensor, shape: Sequence[int]) -> Tensor:
    """Interpolated linearly to the finer level, whose shape is given."""
    return separable(nodes, [2 * _pooling(size).T for size in shape])
