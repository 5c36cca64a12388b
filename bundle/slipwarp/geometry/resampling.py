"""Reads voxel arrays at physical positions: the one place where millimetres become kernel matrices."""

import numpy as np
import torch
from torch import Tensor

from slipwarp.geometry.grid import Grid
from slipwarp.kernels import blur, sample, separable
from slipwarp.kernels.constants import made_once

_ROW = 512  # Points are sampled as rows of a volume, which the kernel shares between threads.


def sampling_matrix(source: Grid, target: Grid, vector_edges_mm: np.ndarray | None = None) -> Tensor:
    """The matrix with which `sample` reads `source` at the voxels of `target` plus vectors.

    The columns of `vector_edges_mm` are the vectors' three units; the default is LPS mm.
    """
    to_source = np.linalg.inv(source.affine)[:3]
    units = np.eye(3) if vector_edges_mm is None else vector_edges_mm
    return torch.from_numpy(np.hstack([to_source @ target.affine, to_source[:, :3] @ units]))


def memory_order(values: Tensor) -> list[int]:
    """The last three axes from slowest to fastest. Working in this order spares transposing whole scans."""
    return sorted(range(3), key=lambda axis: -values.stride(axis - 3))


def permute_space(values: Tensor, order: list[int] | tuple[int, ...]) -> Tensor:
    leading = values.ndim - 3
    return values.permute(*range(leading), *(leading + axis for axis in order))


def restore_order(values: Tensor, order: list[int] | tuple[int, ...]) -> Tensor:
    """Undo `permute_space`."""
    return permute_space(values, np.argsort(order).tolist())


def resample(
    values: Tensor,
    source: Grid,
    target: Grid,
    vectors_mm: Tensor | None = None,
    fill: float | None = None,
    nearest: bool = False,
) -> Tensor:
    """Read (C, *source.shape) at each voxel of `target` plus its (3, *target.shape) vector."""
    inner, outer = memory_order(values), [0, 1, 2] if vectors_mm is None else memory_order(vectors_mm)
    source, target = source.permuted(inner), target.permuted(outer)
    ddf = None if vectors_mm is None else permute_space(vectors_mm, outer)[None]
    image = permute_space(values, inner)[None]
    return restore_order(sample(image, ddf, sampling_matrix(source, target), target.shape, fill, nearest)[0], outer)


def look_up(values: Tensor, indices: Tensor) -> Tensor:
    """Interpolate (C, X, Y, Z) at (3, x, y, z) fractional indices."""
    return sample(values[None], indices[None], torch.cat([torch.zeros(3, 4), torch.eye(3)], dim=1))[0]


def values_at(values: Tensor, grid: Grid, points_mm: np.ndarray) -> np.ndarray:
    """Interpolate (C, *grid.shape) at (..., 3) points -> (..., C). Beyond the grid the border repeats."""
    order = memory_order(values)
    indices = grid.permuted(order).to_index(points_mm).reshape(-1, 3)
    rows = torch.zeros(3, (len(indices) // _ROW + 1) * _ROW)
    rows[:, : len(indices)] = torch.from_numpy(indices.T)
    found = look_up(permute_space(values, order), rows.view(3, -1, 1, _ROW)).flatten(1)
    return found[:, : len(indices)].T.detach().cpu().numpy().reshape(*np.shape(points_mm)[:-1], len(values))


def rescale(values: Tensor, source: Grid, target: Grid, cubic: bool = False, sigma: float = 0.0) -> Tensor:
    """Resample (..., *source.shape) between grids with parallel axes, averaging where `target` is coarser.

    `sigma` then blurs the result, in its voxels.
    """
    relation = np.linalg.inv(source.affine) @ target.affine
    steps = np.diag(relation)[:3]
    if not np.allclose(relation[:3, :3], np.diag(steps), atol=1e-5):
        raise ValueError("Only grids with parallel axes can be rescaled.")
    axes = zip(source.shape, target.shape, relation[:3, 3].round(7).tolist(), steps.round(9).tolist(), strict=True)
    return separable(values, [_rescaling(*axis, cubic, sigma) for axis in axes])


@made_once
def _rescaling(size: int, count: int, start: float, step: float, cubic: bool, sigma: float) -> Tensor:
    centres = np.clip(start + step * np.arange(count), 0, size - 1).round(4)
    t = np.abs(centres[:, None] - np.arange(size)) / max(round(abs(step), 4), 1)
    if cubic:  # Catmull-Rom
        weights = np.where(t < 1, (1.5 * t - 2.5) * t**2 + 1, -0.5 * (t - 1) * (t - 2) ** 2 * (t < 2))
    else:
        weights = np.maximum(1 - t, 0)
    matrix = torch.from_numpy(weights / weights.sum(1, keepdims=True)).float()
    return blur(matrix[None], (0, sigma, 0))[0] if sigma else matrix
