"""One banded matrix along each axis: blurring, pooling and axis-aligned resampling."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numba import uint64
from torch import Tensor

from slipwarp.kernels.buffers import empty
from slipwarp.kernels.compilation import Part, compiled, kernel, tasks
from slipwarp.kernels.constants import made_once
from slipwarp.kernels.gpu import on_gpu
from slipwarp.kernels.operators import Pullback, define, precise
from slipwarp.kernels.scripting import Taps, scripted_as

Array = np.ndarray


def separable(volume: Tensor, matrices: list[Tensor]) -> Tensor:
    """Multiply the last three axes by three (out, in) matrices. Time grows with their non-zero entries."""
    if [m.shape[1] for m in matrices] != list(volume.shape[-3:]):
        raise ValueError(f"The matrices do not fit a volume of shape {list(volume.shape)}.")
    return _separable(volume, matrices[0], matrices[1], matrices[2])


def _blur_evenly(volume: Tensor, sigma_voxels: float) -> Tensor:
    return separable(volume, [_gaussian(n, sigma_voxels) for n in volume.shape[-3:]])


@scripted_as(_blur_evenly)
def blur(volume: Tensor, sigma_voxels: float | Sequence[float]) -> Tensor:
    """Gaussian blur of the last three axes, which keeps a constant volume constant up to its border."""
    if isinstance(sigma_voxels, float | int):
        return _blur_evenly(volume, sigma_voxels)
    return separable(volume, [_gaussian(n, float(s)) for n, s in zip(volume.shape[-3:], sigma_voxels, strict=True)])


def locally_normalised(volume: Tensor, sigma_voxels: float, noise: float) -> Tensor:
    """Zero mean and nearly unit variance around each voxel, so that squared differences measure correlation."""
    detail = volume - blur(volume, sigma_voxels)
    return detail * (blur(detail * detail, sigma_voxels) + noise**2).rsqrt()


def _gaussian_taps(sigma_voxels: float) -> list[float]:
    radius = int(2.5 * sigma_voxels + 0.5)
    return [math.exp(-0.5 * (step / max(sigma_voxels, 1e-3)) ** 2) for step in range(-radius, radius + 1)]


def gaussian_taps(sigma_voxels: float) -> tuple[float, ...]:
    return tuple(_gaussian_taps(sigma_voxels))


def windows(size: int, taps: Taps, stride: int = 1) -> Tensor:
    """An odd window centred on every `stride`-th voxel and cut off at the border: (windows, size)."""
    tap = torch.arange(size) - torch.arange(0, size, stride)[:, None] + len(taps) // 2
    weights = torch.tensor([0.0] + list(taps) + [0.0], dtype=torch.float64)  # noqa: RUF005  TorchScript has no `*`.
    return (weights / weights.sum()).float()[(tap + 1).clamp(0, len(taps) + 1)]


window_matrix = made_once(windows)


@made_once
def _gaussian(size: int, sigma_voxels: float) -> Tensor:
    weights = windows(size, _gaussian_taps(sigma_voxels))
    return weights / weights.sum(1, keepdim=True)


def separable_definition(volume: Tensor, along_x: Tensor, along_y: Tensor, along_z: Tensor) -> Tensor:
    volume = precise(volume)
    planes = along_y.to(volume) @ volume @ along_z.to(volume).T
    return (along_x.to(volume) @ planes.flatten(-2)).unflatten(-1, planes.shape[-2:])


def _apply(volume: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    shape = [len(m) for m in matrices]
    out = empty(*volume.shape[:-3], *shape)
    _filter(volume.view(-1, *volume.shape[-3:]), *matrices, out.view(-1, *shape))
    return out


def _separable_fast(volume: Tensor, *matrices: Tensor) -> tuple[Tensor, Pullback]:
    return _apply(volume, matrices), lambda upstream, _: [_apply(upstream, [m.T.contiguous() for m in matrices])]


_separable = define(
    "separable(Tensor volume, Tensor along_x, Tensor along_y, Tensor along_z) -> Tensor",
    separable_definition,
    _separable_fast,
    on_gpu("separable"),
)


@compiled
def bands(matrix: Array) -> Array:
    """For each row, the range of columns that holds its non-zero entries."""
    out = np.zeros((len(matrix), 2), np.uint64)
    for row in range(len(matrix)):
        start, stop = 0, matrix.shape[1]
        while start < stop and matrix[row, start] == 0:
            start += 1
        while start < stop and matrix[row, stop - 1] == 0:
            stop -= 1
        out[row, 0], out[row, 1] = start, stop
    return out


@compiled
def mix_rows(rows: Array, matrix: Array, band: Array, first: int, out: Array) -> None:
    """out = matrix[first : first + len(out)] @ rows, four rows at a pass."""
    one, two, three, four = uint64(1), uint64(2), uint64(3), uint64(4)
    for i in range(len(out)):
        row = uint64(first + i)
        t, stop = band[row, 0], band[row, 1]
        for k in range(out.shape[1]):
            out[i, k] = 0
        while t + four <= stop:
            a, b, c, d = matrix[row, t], matrix[row, t + one], matrix[row, t + two], matrix[row, t + three]
            for k in range(out.shape[1]):
                out[i, k] += a * rows[t, k] + b * rows[t + one, k] + c * rows[t + two, k] + d * rows[t + three, k]
            t += four
        while t < stop:
            a = matrix[row, t]
            for k in range(out.shape[1]):
                out[i, k] += a * rows[t, k]
            t += one


@compiled
def transpose(plane: Array, out: Array) -> None:
    """Filtering along rows does not vectorise, so planes are turned to filter across them."""
    blocked = len(plane) // 4 * 4
    for block in range(len(plane) // 4):
        j = 4 * block
        for k in range(plane.shape[1]):
            out[k, j], out[k, j + 1] = plane[j, k], plane[j + 1, k]
            out[k, j + 2], out[k, j + 3] = plane[j + 2, k], plane[j + 3, k]
    for j in range(blocked, len(plane)):
        for k in range(plane.shape[1]):
            out[k, uint64(j)] = plane[uint64(j), k]


@compiled
def _filter_plane(
    volume: Array, mx: Array, my: Array, mz: Array, bx: Array, by: Array, bz: Array, i: int, out: Array
) -> None:
    _, ny, nz = volume.shape
    plane, narrowed = np.empty((ny, nz), np.float32), np.empty((len(my), nz), np.float32)
    turned, finished = np.empty((nz, len(my)), np.float32), np.empty((len(mz), len(my)), np.float32)
    mix_rows(volume.reshape(len(volume), -1), mx, bx, i, plane.reshape(1, -1))
    mix_rows(plane, my, by, 0, narrowed)
    transpose(narrowed, turned)
    mix_rows(turned, mz, bz, 0, finished)
    transpose(finished, out)


@kernel
def _filter(part: Part, volumes: Array, mx: Array, my: Array, mz: Array, out: Array) -> None:
    bx, by, bz = bands(mx), bands(my), bands(mz)
    for task in tasks(part, len(out) * out.shape[1]):
        b, i = divmod(task, out.shape[1])
        _filter_plane(volumes[b], mx, my, mz, bx, by, bz, i, out[b, i])
