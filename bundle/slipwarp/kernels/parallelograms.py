"""The stencil of the discontinuity loss: areas spanned by neighbouring vectors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from slipwarp.kernels.buffers import empty
from slipwarp.kernels.compilation import Part, compiled, kernel, tasks
from slipwarp.kernels.operators import Pullback, define

Array = np.ndarray
_ONE = np.float32(1)
_FACTORS = 8  # So many float32 factors cannot overflow a float64 product.


def log_areas(field: Tensor, offsets: Sequence[Sequence[int]], weights: Sequence[float]) -> Tensor:
    """Sum over x and o of weight[o] log(1 + |u[x] cross u[x + o]|^2) / 2: (B, 3, X, Y, Z) -> (B,)."""
    if field.ndim != 5 or field.shape[1] != 3:
        raise ValueError(f"Expected a field of shape (B, 3, X, Y, Z), got {tuple(field.shape)}.")
    return _log_areas(field, [step for offset in offsets for step in offset], list(weights))


def log_areas_definition(field: Tensor, offsets: list[int], weights: list[float]) -> Tensor:
    total = 0 * field[:, 0, 0, 0, 0]
    for index, weight in enumerate(weights):
        here = there = field
        for axis, step in enumerate(offsets[3 * index : 3 * index + 3], start=2):
            step = max(-field.shape[axis], min(step, field.shape[axis]))
            length = field.shape[axis] - abs(step)
            here, there = here.narrow(axis, max(-step, 0), length), there.narrow(axis, max(step, 0), length)
        areas = torch.linalg.cross(here, there, dim=1).square().sum(1)
        total = total + weight / 2 * areas.log1p().sum((1, 2, 3))
    return total


def _log_areas_fast(field: Tensor, offsets: list[int], weights: list[float]) -> tuple[Tensor, Pullback]:
    stencil = np.array(offsets, np.int64).reshape(-1, 3), np.array(weights, np.float32)
    planes = empty(len(field), field.shape[2])
    _sum(field, *stencil, planes)

    def pullback(upstream: Tensor, _: Sequence[bool]) -> list[Tensor]:
        to_field = empty(*field.shape)
        _gradient(field, *stencil, upstream, to_field)
        return [to_field]

    return planes.sum(1), pullback


_log_areas = define(
    "log_areas(Tensor field, int[] offsets, float[] weights) -> Tensor", log_areas_definition, _log_areas_fast
)


@compiled
def _shifted(field: Array, i: int, dx: int, dy: int, dz: int, out: Array) -> None:
    """The plane's neighbours at one offset. Beyond the border they are zero, and span no area."""
    _, nx, ny, nz = field.shape
    out[:] = 0
    if 0 <= i + dx < nx and abs(dz) < nz:
        for c in range(3):
            for j in range(max(0, -dy), min(ny, ny - dy)):
                source, target = field[c, i + dx, j + dy, max(dz, 0) :], out[c, j * nz + max(-dz, 0) :]
                for k in range(nz - abs(dz)):
                    target[k] = source[k]


@compiled
def _cross(a: tuple[float, ...], b: tuple[float, ...]) -> tuple[float, float, float]:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@compiled
def _sum_plane(field: Array, offsets: Array, weights: Array, i: int) -> float:
    u = field.reshape(3, field.shape[1], -1)
    n = u.shape[2]
    v, product, total = np.empty((3, n), np.float32), np.ones(n + _FACTORS), 0.0
    for o in range(len(weights)):
        _shifted(field, i, offsets[o, 0], offsets[o, 1], offsets[o, 2], v)
        for k in range(n):
            x, y, z = _cross((u[0, i, k], u[1, i, k], u[2, i, k]), (v[0, k], v[1, k], v[2, k]))
            product[k] = 1.0 + np.float64(x * x + y * y + z * z)
        # The logarithm does not vectorise, so it is taken once for a product of several terms.
        groups = product[: -(-n // _FACTORS) * _FACTORS].reshape(_FACTORS, -1)
        for factor in range(1, _FACTORS):
            for k in range(groups.shape[1]):
                groups[0, k] *= groups[factor, k]
        for k in range(groups.shape[1]):
            total += 0.5 * weights[o] * np.log(groups[0, k])
    return total


@compiled
def _gradient_plane(field: Array, offsets: Array, weights: Array, scale: float, i: int, out: Array) -> None:
    u, to_u = field.reshape(3, field.shape[1], -1), out.reshape(3, field.shape[1], -1)
    n = u.shape[2]
    v, total = np.empty((3, n), np.float32), np.zeros((3, n), np.float32)
    for o in range(len(weights)):
        weight = scale * weights[o]
        for sign in (1, -1):
            _shifted(field, i, sign * offsets[o, 0], sign * offsets[o, 1], sign * offsets[o, 2], v)
            for k in range(n):
                neighbour = v[0, k], v[1, k], v[2, k]
                area = _cross((u[0, i, k], u[1, i, k], u[2, i, k]), neighbour)
                slope = weight / (_ONE + area[0] * area[0] + area[1] * area[1] + area[2] * area[2])
                x, y, z = _cross(neighbour, area)
                total[0, k] += slope * x
                total[1, k] += slope * y
                total[2, k] += slope * z
    for c in range(3):
        for k in range(n):
            to_u[c, i, k] = total[c, k]


@kernel
def _sum(part: Part, field: Array, offsets: Array, weights: Array, out: Array) -> None:
    for task in tasks(part, out.size):
        b, i = divmod(task, out.shape[1])
        out[b, i] = _sum_plane(field[b], offsets, weights, i)


@kernel
def _gradient(part: Part, field: Array, offsets: Array, weights: Array, upstream: Array, out: Array) -> None:
    for task in tasks(part, len(out) * out.shape[2]):
        b, i = divmod(task, out.shape[2])
        _gradient_plane(field[b], offsets, weights, upstream[b], i, out[b])
