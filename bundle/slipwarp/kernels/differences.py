"""Stencils on forward differences, which unlike central ones see a checkerboard.

The last voxel of an axis repeats its neighbour's difference, so linear fields are exact up to the border.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numba import uint64
from torch import Tensor

from slipwarp.kernels.buffers import empty, zeros
from slipwarp.kernels.compilation import Part, compiled, kernel, tasks
from slipwarp.kernels.constants import constant
from slipwarp.kernels.operators import Pullback, define, precise

Array = np.ndarray
_UNIT_EDGES = (1, 0, 0), (0, 1, 0), (0, 0, 1)
_SLAB = 4  # Planes per task. Every second slab runs at once, so that no two tasks add to one plane.


def squared_gradient(field: Tensor, scale: Tensor) -> Tensor:
    """Sum of (scale[c, a] * difference of channel c along axis a)^2: (B, C, X, Y, Z) -> (B, X, Y, Z)."""
    if field.ndim != 5 or scale.shape != (field.shape[1], 3):
        raise ValueError(f"Scale {tuple(scale.shape)} does not fit a field of shape {tuple(field.shape)}.")
    return _squared_gradient(field, scale)


def jacobian_determinant(field: Tensor, voxel_edges: Tensor | None = None) -> Tensor:
    """det(I + grad u): (B, 3, X, Y, Z) -> (B, X, Y, Z).

    The columns of `voxel_edges` are one voxel's edges in the field's own unit; by default that unit is voxels.
    """
    if field.ndim != 5 or field.shape[1] != 3:
        raise ValueError(f"Expected a field of shape (B, 3, X, Y, Z), got {tuple(field.shape)}.")
    return _jacobian_determinant(field, constant(_UNIT_EDGES, precise(field)) if voxel_edges is None else voxel_edges)


def central_differences(volume: Tensor) -> Tensor:
    """The slope per voxel along the last three axes, stacked first. An axis of one voxel has none."""
    return torch.stack([torch.gradient(volume, dim=a)[0] if volume.shape[a] > 1 else 0 * volume for a in (-3, -2, -1)])


def _differences(field: Tensor) -> Tensor:
    def along(axis: int) -> Tensor:
        if field.shape[axis] == 1:
            return 0 * field
        steps = field.diff(dim=axis)
        return torch.cat([steps, steps.narrow(axis, -1, 1)], dim=axis)

    return torch.stack([along(axis) for axis in (2, 3, 4)], dim=2)


def squared_gradient_definition(field: Tensor, scale: Tensor) -> Tensor:
    return (_differences(field) * scale[..., None, None, None]).square().sum((1, 2))


def jacobian_determinant_definition(field: Tensor, voxel_edges: Tensor) -> Tensor:
    a, b, c = (_differences(field) + voxel_edges[..., None, None, None]).unbind(2)
    volume = (torch.linalg.cross(voxel_edges[0], voxel_edges[1]) * voxel_edges[2]).sum()
    return (torch.linalg.cross(a, b, dim=1) * c).sum(1) / volume


def _fast(determinant: bool) -> Callable[[Tensor, Tensor], tuple[Tensor, Pullback]]:
    def run(field: Tensor, matrix: Tensor) -> tuple[Tensor, Pullback]:
        factor = np.float32(1 / np.linalg.det(matrix.numpy()) if determinant else 1)
        out = empty(len(field), *field.shape[2:])
        _forward(field, matrix, determinant, factor, out)

        def pullback(upstream: Tensor, _: Sequence[bool]) -> list[Tensor]:
            to_field = zeros(*field.shape)
            for parity in range(2):
                _backward(field, matrix, determinant, factor, upstream, parity, to_field)
            return [to_field]

        return out, pullback

    return run


_squared_gradient = define(
    "squared_gradient(Tensor field, Tensor scale) -> Tensor", squared_gradient_definition, _fast(False)
)
_jacobian_determinant = define(
    "jacobian_determinant(Tensor field, Tensor voxel_edges) -> Tensor", jacobian_determinant_definition, _fast(True)
)

# Planes are handled flat, because the rows of a control lattice are too short to vectorise well.


@compiled
def _subtract(high: Array, low: Array, out: Array) -> None:
    for k in range(len(out)):
        out[k] = high[k] - low[k]


@compiled
def _add(values: Array, sign: float, out: Array) -> None:
    for k in range(len(out)):
        out[k] += sign * values[k]


@compiled
def _plane_differences(field: Array, i: int) -> Array:
    """(C, X, Y, Z) -> (C, 3, Y * Z)."""
    channels, nx, ny, nz = field.shape
    flat, n = field.reshape(channels, nx, -1), ny * nz
    low = max(min(i, nx - 2), 0)
    out = np.zeros((channels, 3, n), np.float32)
    for c in range(channels):
        plane = flat[c, i]
        _subtract(flat[c, min(low + 1, nx - 1)], flat[c, low], out[c, 0])
        if ny > 1:
            _subtract(plane[nz:], plane, out[c, 1, : n - nz])
            _subtract(plane[n - nz :], plane[n - 2 * nz :], out[c, 1, n - nz :])
        if nz > 1:
            _subtract(plane[1:], plane, out[c, 2, : n - 1])
            for last in range(nz - 1, n, nz):
                out[c, 2, last] = out[c, 2, last - 1]
    return out


@compiled
def _add_transposed_differences(d: Array, i: int, out: Array) -> None:
    channels, nx, ny, nz = out.shape
    flat, n, one = out.reshape(channels, nx, -1), ny * nz, np.float32(1)
    low = min(i, nx - 2)
    for c in range(channels):
        plane = flat[c, i]
        if nx > 1:
            _add(d[c, 0], one, flat[c, low + 1])
            _add(d[c, 0], -one, flat[c, low])
        if ny > 1:
            _add(d[c, 1, n - nz :], one, d[c, 1, n - 2 * nz : n - nz])
            _add(d[c, 1], one, plane[nz:])
            _add(d[c, 1], -one, plane[: n - nz])
        if nz > 1:
            for last in range(nz - 1, n, nz):
                d[c, 2, last - 1] += d[c, 2, last]
                d[c, 2, last] = 0
            _add(d[c, 2], one, plane[1:])
            _add(d[c, 2], -one, plane)


@compiled
def _cofactor(d: Array, edges: Array, c: int, a: int, factor: float, out: Array) -> None:
    p, q, r, s = uint64((c + 1) % 3), uint64((c + 2) % 3), uint64((a + 1) % 3), uint64((a + 2) % 3)
    pr, qs, ps, qr = edges[p, r], edges[q, s], edges[p, s], edges[q, r]
    for k in range(len(out)):
        out[k] = factor * ((d[p, r, k] + pr) * (d[q, s, k] + qs) - (d[p, s, k] + ps) * (d[q, r, k] + qr))


@compiled
def _forward_plane(field: Array, matrix: Array, determinant: bool, factor: float, i: int, plane: Array) -> None:
    d, out = _plane_differences(field, i), plane.reshape(-1)
    cofactor = np.empty_like(out)
    out[:] = 0
    for a in range(3):
        if determinant:
            _cofactor(d, matrix, 0, a, factor, cofactor)
            edge = matrix[0, a]
            for k in range(len(out)):
                out[k] += cofactor[k] * (d[0, a, k] + edge)
        else:
            for c in range(len(d)):
                weight = matrix[c, a] * matrix[c, a]
                for k in range(len(out)):
                    out[k] += weight * d[c, a, k] * d[c, a, k]


@compiled
def _backward_slab(
    field: Array, matrix: Array, determinant: bool, factor: float, upstream: Array, slab: int, out: Array
) -> None:
    for i in range(slab * _SLAB, min((slab + 1) * _SLAB, len(upstream))):
        d, pull = _plane_differences(field, i), upstream[i].reshape(-1)
        to_d = np.empty_like(d) if determinant else d
        for c in range(len(d)):
            for a in range(3):
                row, weight = to_d[c, a], np.float32(1 if determinant else 2 * matrix[c, a] ** 2)
                if determinant:
                    _cofactor(d, matrix, c, a, factor, row)
                for k in range(len(row)):
                    row[k] *= weight * pull[k]
        _add_transposed_differences(to_d, i, out)


@kernel
def _forward(part: Part, field: Array, matrix: Array, determinant: bool, factor: float, out: Array) -> None:
    for task in tasks(part, len(out) * out.shape[1]):
        b, i = divmod(task, out.shape[1])
        _forward_plane(field[b], matrix, determinant, factor, i, out[b, i])


@kernel
def _backward(
    part: Part, field: Array, matrix: Array, determinant: bool, factor: float, upstream: Array, parity: int, out: Array
) -> None:
    pairs = -(-out.shape[2] // (2 * _SLAB))
    for task in tasks(part, len(out) * pairs):
        b, pair = divmod(task, pairs)
        _backward_slab(field[b], matrix, determinant, factor, upstream[b], 2 * pair + parity, out[b])
