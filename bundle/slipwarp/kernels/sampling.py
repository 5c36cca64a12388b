"""Trilinear and nearest-neighbour sampling at displaced, affinely mapped voxel positions."""

from collections.abc import Sequence

import numpy as np
import torch
from numba import uint64
from torch import Tensor
from torch.nn import functional

from slipwarp.kernels.buffers import empty, zeros
from slipwarp.kernels.compilation import Part, compiled, kernel, tasks
from slipwarp.kernels.constants import made_once
from slipwarp.kernels.gpu import on_gpu
from slipwarp.kernels.operators import Pullback, define, precise
from slipwarp.kernels.scripting import Shape

Array = np.ndarray
_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)


@made_once
def _same_grid() -> Tensor:
    return torch.cat([torch.eye(3, 4), torch.eye(3)], dim=1)


def sample(
    image: Tensor,
    ddf: Tensor | None = None,
    matrix: Tensor | None = None,
    shape: Shape | None = None,
    fill: float | None = None,
    nearest: bool = False,
) -> Tensor:
    """out[x] = image[matrix @ (x, 1, ddf[x])]: (B, C, X, Y, Z) -> (B, C, *shape).

    Args:
        ddf: (B, 3, *shape) displacements; without them, give `shape`.
        matrix: (3, 7), to voxels of `image`. The default is x + ddf[x], MONAI's convention.
        fill: the value more than half a voxel outside `image`, as in ITK. None repeats the border.
    """
    if ddf is not None:
        if ddf.ndim != 5 or list(ddf.shape[:2]) != [len(image), 3]:
            raise ValueError(f"Expected a field of shape ({len(image)}, 3, X, Y, Z), got {list(ddf.shape)}.")
        shape = ddf.shape[2:]
    if shape is None:
        raise ValueError("Give either a field or an output shape.")
    return _sample(image, ddf, _same_grid() if matrix is None else matrix, list(shape), fill, nearest)


def sample_definition(
    image: Tensor, ddf: Tensor | None, matrix: Tensor, shape: list[int], fill: float | None, nearest: bool
) -> Tensor:
    image = precise(image)
    matrix = matrix.to(image)
    axes = [torch.arange(n, dtype=image.dtype, device=image.device) for n in shape]
    # Sums of products, not a matrix product, which GPUs may round to TensorFloat-32.
    points = matrix[:, 3] + axes[0].view(1, -1, 1, 1, 1) * matrix[:, 0]
    points = points + axes[1].view(-1, 1, 1) * matrix[:, 1] + axes[2].view(-1, 1) * matrix[:, 2]
    if ddf is not None:
        u, v, w = ddf.unsqueeze(-1).unbind(1)
        points = points + u * matrix[:, 4] + v * matrix[:, 5] + w * matrix[:, 6]
    size = torch.stack([matrix.new_full([], n) for n in image.shape[2:]])  # A CUDA graph cannot copy from the CPU.
    inside = ((points >= -0.5) & (points < size - 0.5)).all(-1).unsqueeze(1)
    if nearest:
        points = torch.floor(points + 0.5)
    grid = (2 * points / (size - 1).clamp(min=1) - 1).flip(-1).expand(image.shape[0], -1, -1, -1, -1)
    mode = "nearest" if nearest else "bilinear"
    values = functional.grid_sample(image, grid, mode=mode, padding_mode="border", align_corners=True)
    return values if fill is None else torch.where(inside, values, fill)


def _sample_fast(
    image: Tensor, ddf: Tensor | None, matrix: Tensor, shape: list[int], fill: float | None, nearest: bool
) -> tuple[Tensor, Pullback]:
    vectors = empty(len(image), 0, 0, 0, 0) if ddf is None else ddf
    where = vectors, matrix, fill is not None, nearest
    values = empty(*image.shape[:2], *shape)
    # With one channel, the slopes take no more room than the field, and spare the gradient a second reading.
    slopes = empty(*vectors.shape) if vectors.requires_grad and image.shape[1] == 1 else None
    if slopes is None:
        _gather(image, *where, np.float32(fill or 0), values)
    else:
        _slopes(image, *where, np.float32(fill or 0), True, values, slopes)

    def pullback(upstream: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        to_image = zeros(*image.shape) if wanted[0] else None
        to_ddf = empty(*vectors.shape) if wanted[1] else None
        if to_image is not None:
            _scatter(upstream, *where, to_image)
        if to_ddf is not None and slopes is not None:
            torch.mul(slopes, upstream, out=to_ddf)
        elif to_ddf is not None:
            _slopes(image, *where, _ZERO, False, upstream, to_ddf)
        return [to_image, to_ddf]

    return values, pullback


_sample = define(
    "sample(Tensor image, Tensor? ddf, Tensor matrix, int[] shape, float? fill, bool nearest) -> Tensor",
    sample_definition,
    _sample_fast,
    on_gpu("sampling"),
)

# Each output row takes three passes, so that only the copying of corner values is left unvectorised.
# Rows of the `cell` buffer: three fractions, three flags for "free to move", and one for "in view".


@compiled
def locate(
    size: tuple[int, int, int],
    ddf: Array,
    matrix: Array,
    bounded: bool,
    nearest: bool,
    i: int,
    j: int,
    first: Array,
    cell: Array,
) -> None:
    """Flat index of each sample's first corner, and its place in that cell."""
    n = len(first)
    for k in range(n):
        first[k] = 0
        cell[6, k] = _ONE
    for axis in range(3):
        start = np.float32(matrix[axis, 0] * i + matrix[axis, 1] * j + matrix[axis, 3])
        step, mx, my, mz = matrix[axis, 2], matrix[axis, 4], matrix[axis, 5], matrix[axis, 6]
        for k in range(n):
            cell[axis, k] = start + step * np.float32(np.int32(k))
        if ddf.size:
            for k in range(n):
                cell[axis, k] += mx * ddf[0, i, j, k] + my * ddf[1, i, j, k] + mz * ddf[2, i, j, k]
        last = np.float32(size[axis] - 1)
        last_cell = max(last - _ONE, _ZERO)
        if bounded:
            for k in range(n):
                cell[6, k] *= _ONE if (cell[axis, k] >= -_HALF) & (cell[axis, k] < last + _HALF) else _ZERO
        if nearest:
            for k in range(n):
                cell[axis, k] = np.floor(cell[axis, k] + _HALF)
        free = _ZERO if nearest else _ONE
        for k in range(n):
            cell[3 + axis, k] = free if (cell[axis, k] > _ZERO) & (cell[axis, k] < last) else _ZERO
        length = size[axis]
        for k in range(n):
            # Written so that a NaN position reads a valid voxel and yields NaN.
            p = _ZERO if cell[axis, k] < _ZERO else cell[axis, k]
            p = last if p > last else p
            corner = np.floor(p if p < last_cell else last_cell)
            cell[axis, k] = p - corner
            first[k] = first[k] * length + np.int32(corner)


@compiled
def corner_steps(size: tuple[int, int, int]) -> tuple[int, int, int]:
    return uint64(size[1] * size[2] * (size[0] > 1)), uint64(size[2] * (size[1] > 1)), uint64(size[2] > 1)


@compiled
def _corners(flat: Array, channel: int, size: tuple[int, int, int], first: Array, out: Array) -> None:
    sx, sy, sz = corner_steps(size)
    for k in range(len(first)):
        at = uint64(first[k])
        out[0, k], out[1, k] = flat[channel, at], flat[channel, at + sz]
        out[2, k], out[3, k] = flat[channel, at + sy], flat[channel, at + sy + sz]
        out[4, k], out[5, k] = flat[channel, at + sx], flat[channel, at + sx + sz]
        out[6, k], out[7, k] = flat[channel, at + sx + sy], flat[channel, at + sx + sy + sz]


@compiled
def mix(a: float, b: float, t: float) -> float:
    return a + t * (b - a)


@compiled
def row_buffers(n: int) -> tuple[Array, Array, Array]:
    return np.empty(n, np.int64), np.empty((7, n), np.float32), np.empty((8, n), np.float32)


@compiled
def _gather_plane(
    image: Array, ddf: Array, matrix: Array, bounded: bool, nearest: bool, fill: float, i: int, out: Array
) -> None:
    size, flat = image.shape[1:], image.reshape(len(image), -1)
    first, cell, v = row_buffers(out.shape[3])
    for j in range(out.shape[2]):
        locate(size, ddf, matrix, bounded, nearest, i, j, first, cell)
        for c in range(len(image)):
            _corners(flat, c, size, first, v)
            for k in range(len(first)):
                x, y, z = cell[0, k], cell[1, k], cell[2, k]
                near = mix(mix(v[0, k], v[1, k], z), mix(v[2, k], v[3, k], z), y)
                far = mix(mix(v[4, k], v[5, k], z), mix(v[6, k], v[7, k], z), y)
                value = mix(near, far, x)
                out[c, i, j, k] = value if cell[6, k] > _ZERO else fill


@compiled
def _differentiate(v: Array, cell: Array) -> None:
    """Replaces the first rows of the corners by the three slopes and the value."""
    for k in range(v.shape[1]):
        x, y, z = cell[0, k], cell[1, k], cell[2, k]
        d0, d1, d2, d3 = v[1, k] - v[0, k], v[3, k] - v[2, k], v[5, k] - v[4, k], v[7, k] - v[6, k]
        e0, e1, e2, e3 = v[0, k] + z * d0, v[2, k] + z * d1, v[4, k] + z * d2, v[6, k] + z * d3
        near, far = mix(e0, e1, y), mix(e2, e3, y)
        v[0, k], v[1, k] = far - near, mix(e1 - e0, e3 - e2, x)
        v[2, k], v[3, k] = mix(mix(d0, d1, y), mix(d2, d3, y), x), mix(near, far, x)


@compiled
def store_slopes(slope: Array, cell: Array, matrix: Array, i: int, j: int, out: Array) -> None:
    """From slopes along the image's axes to a row of the field's gradient."""
    for axis in range(3):
        mx, my, mz = matrix[0, 4 + axis], matrix[1, 4 + axis], matrix[2, 4 + axis]
        for k in range(slope.shape[1]):
            out[axis, i, j, k] = (
                mx * slope[0, k] * cell[3, k] + my * slope[1, k] * cell[4, k] + mz * slope[2, k] * cell[5, k]
            )


@compiled
def _slopes_plane(
    image: Array,
    ddf: Array,
    matrix: Array,
    bounded: bool,
    nearest: bool,
    fill: float,
    gather: bool,
    values: Array,
    i: int,
    out: Array,
) -> None:
    """The field's gradient for the upstream `values`. With `gather`, for ones, and `values` gets the samples."""
    size, flat = image.shape[1:], image.reshape(len(image), -1)
    first, cell, v = row_buffers(out.shape[3])
    slope = np.empty((3, len(first)), np.float32)
    for j in range(out.shape[2]):
        locate(size, ddf, matrix, bounded, nearest, i, j, first, cell)
        for c in range(len(image)):
            _corners(flat, c, size, first, v)
            _differentiate(v, cell)
            if gather:
                for k in range(len(first)):
                    values[c, i, j, k] = v[3, k] if cell[6, k] > _ZERO else fill
            for axis in range(3):
                for k in range(len(first)):
                    before, weight = slope[axis, k] if c else _ZERO, _ONE if gather else values[c, i, j, k]
                    slope[axis, k] = before + v[axis, k] * weight * cell[6, k]
        store_slopes(slope, cell, matrix, i, j, out)


@compiled
def _scatter_channel(upstream: Array, ddf: Array, matrix: Array, bounded: bool, nearest: bool, out: Array) -> None:
    flat = out.reshape(-1)
    sx, sy, sz = corner_steps(out.shape)
    first, cell, _ = row_buffers(upstream.shape[2])
    for i in range(upstream.shape[0]):
        for j in range(upstream.shape[1]):
            locate(out.shape, ddf, matrix, bounded, nearest, i, j, first, cell)
            for k in range(len(first)):
                x, y, z, weight = cell[0, k], cell[1, k], cell[2, k], upstream[i, j, k] * cell[6, k]
                for at_x, share_x in ((uint64(first[k]), _ONE - x), (uint64(first[k]) + sx, x)):
                    for at, share in ((at_x, weight * share_x * (_ONE - y)), (at_x + sy, weight * share_x * y)):
                        flat[at] += share * (_ONE - z)
                        flat[at + sz] += share * z


@kernel
def _gather(
    part: Part, image: Array, ddf: Array, matrix: Array, bounded: bool, nearest: bool, fill: float, out: Array
) -> None:
    for task in tasks(part, len(out) * out.shape[2]):
        b, i = divmod(task, out.shape[2])
        _gather_plane(image[b], ddf[b], matrix, bounded, nearest, fill, i, out[b])


@kernel
def _slopes(
    part: Part,
    image: Array,
    ddf: Array,
    matrix: Array,
    bounded: bool,
    nearest: bool,
    fill: float,
    gather: bool,
    values: Array,
    out: Array,
) -> None:
    for task in tasks(part, len(out) * out.shape[2]):
        b, i = divmod(task, out.shape[2])
        _slopes_plane(image[b], ddf[b], matrix, bounded, nearest, fill, gather, values[b], i, out[b])


@kernel
def _scatter(part: Part, upstream: Array, ddf: Array, matrix: Array, bounded: bool, nearest: bool, out: Array) -> None:
    for task in tasks(part, len(out) * out.shape[1]):
        b, c = divmod(task, out.shape[1])
        _scatter_channel(upstream[b, c], ddf[b], matrix, bounded, nearest, out[b, c])
