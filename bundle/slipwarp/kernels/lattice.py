"""Control points to a dense field, with one lattice for each side of a sliding surface."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from slipwarp.kernels.buffers import empty
from slipwarp.kernels.compilation import Part, compiled, kernel, tasks
from slipwarp.kernels.constants import made_once
from slipwarp.kernels.operators import Pullback, define
from slipwarp.kernels.scripting import Shape
from slipwarp.kernels.separable import bands, mix_rows, separable, transpose

Array = np.ndarray


def lattice_shape(shape: Shape, stride: int) -> list[int]:
    """Node i lies on voxel i * stride, and the last node on or past the last voxel."""
    return [(n + stride - 2) // stride + 1 for n in shape]


def expand(nodes: Tensor, inside: Tensor, stride: int) -> Tensor:
    """Interpolate (sides, C, *lattice) linearly to (C, X, Y, Z).

    With two sides, a voxel takes the second where `inside` (X, Y, Z) is 1 and the first where it is 0.
    """
    if len(nodes) not in (1, 2) or list(nodes.shape[2:]) != lattice_shape(inside.shape, stride):
        raise ValueError(f"Nodes {list(nodes.shape)} do not fit {list(inside.shape)} voxels at stride {stride}.")
    x, y, z = inside.shape
    return _expand(nodes, inside, _tent(x, stride), _tent(y, stride), _tent(z, stride))


@made_once
def _tent(size: int, stride: int) -> Tensor:
    distance = torch.arange(size)[:, None] / stride - torch.arange(lattice_shape([size], stride)[0])
    return (1 - distance.abs()).clamp(min=0)


def expand_definition(nodes: Tensor, inside: Tensor, mx: Tensor, my: Tensor, mz: Tensor) -> Tensor:
    sides = separable(nodes, [mx, my, mz]).unbind()
    return sides[0] if len(sides) == 1 else torch.lerp(sides[0], sides[1], inside.to(nodes))


def _expand_fast(nodes: Tensor, inside: Tensor, mx: Tensor, my: Tensor, mz: Tensor) -> tuple[Tensor, Pullback]:
    out = empty(nodes.shape[1], *inside.shape)
    long_rows = empty(*nodes.shape[:-1], len(mz))
    _lengthen(nodes, mz, long_rows)
    _interpolate(long_rows, inside, mx, my, out)

    def pullback(upstream: Tensor, _: Sequence[bool]) -> list[Tensor]:
        to_nodes = empty(*nodes.shape)
        _collect(upstream, inside, *(m.T.contiguous() for m in (mx, my, mz)), to_nodes)
        return [to_nodes]

    return out, pullback


_expand = define(
    "expand(Tensor nodes, Tensor inside, Tensor mx, Tensor my, Tensor mz) -> Tensor", expand_definition, _expand_fast
)


@compiled
def _along_rows(plane: Array, matrix: Array, band: Array, out: Array) -> None:
    turned = np.empty((plane.shape[1], len(plane)), np.float32)
    mixed = np.empty((len(matrix), len(plane)), np.float32)
    transpose(plane, turned)
    mix_rows(turned, matrix, band, 0, mixed)
    transpose(mixed, out)


@compiled
def _interpolate_plane(
    long_rows: Array, inside: Array, mx: Array, my: Array, bx: Array, by: Array, i: int, out: Array
) -> None:
    sides, channels, nx, ny, nz = long_rows.shape
    plane, second = np.empty((ny, nz), np.float32), np.empty(inside.shape, np.float32)
    for c in range(channels):
        for side in range(sides):
            mix_rows(long_rows[side, c].reshape(nx, -1), mx, bx, i, plane.reshape(1, -1))
            mix_rows(plane, my, by, 0, second if side else out[c, i])
        if sides == 2:
            first, other, share = out[c, i].reshape(-1), second.reshape(-1), inside.reshape(-1)
            for k in range(len(first)):
                first[k] += share[k] * (other[k] - first[k])


@compiled
def _collect_plane(
    upstream: Array, inside: Array, mx: Array, my: Array, mz: Array, bx: Array, by: Array, bz: Array, i: int, out: Array
) -> None:
    channels, nx, ny, nz = upstream.shape
    values, share = upstream.reshape(channels, nx, -1), inside.reshape(nx, -1)
    sums, narrowed = np.empty((2, ny * nz), np.float32), np.empty((len(my), nz), np.float32)
    for c in range(channels):
        sums[:] = 0
        for t in range(bx[i, 0], bx[i, 1]):
            row, inner, tap = values[c, t], share[t], mx[i, t]
            part = np.float32(len(out) == 2)
            for k in range(ny * nz):
                whole = tap * row[k]
                sums[0, k] += whole - whole * part * inner[k]
                sums[1, k] += whole * inner[k]
        for side in range(len(out)):
            mix_rows(sums[side].reshape(ny, nz), my, by, 0, narrowed)
            _along_rows(narrowed, mz, bz, out[side, c, i])


@kernel
def _lengthen(part: Part, nodes: Array, mz: Array, long_rows: Array) -> None:
    bz = bands(mz)
    for i in tasks(part, nodes.shape[2]):
        for side in range(nodes.shape[0]):
            for c in range(nodes.shape[1]):
                _along_rows(nodes[side, c, i], mz, bz, long_rows[side, c, i])


@kernel
def _interpolate(part: Part, long_rows: Array, inside: Array, mx: Array, my: Array, out: Array) -> None:
    bx, by = bands(mx), bands(my)
    for i in tasks(part, len(mx)):
        _interpolate_plane(long_rows, inside[i], mx, my, bx, by, i, out)


@kernel
def _collect(part: Part, upstream: Array, inside: Array, mx: Array, my: Array, mz: Array, out: Array) -> None:
    bx, by, bz = bands(mx), bands(my), bands(mz)
    for i in tasks(part, len(mx)):
        _collect_plane(upstream, inside, mx, my, mz, bx, by, bz, i, out)
