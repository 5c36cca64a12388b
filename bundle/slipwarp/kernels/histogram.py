"""A differentiable joint histogram, with quadratic B-spline windows."""

import numpy as np
import torch
from numba import uint64
from torch import Tensor

from slipwarp.kernels.buffers import empty
from slipwarp.kernels.compilation import Part, compiled, kernel, tasks
from slipwarp.kernels.operators import Pullback, define

Array = np.ndarray
_PARTS = 32  # Fixed, so that the order of summation does not depend on the number of threads.
_HALF = np.float32(0.5)


def joint_histogram(a: Tensor, b: Tensor, weight: Tensor, bins: int) -> Tensor:
    """Three (B, N) tensors -> (B, bins, bins). `a` and `b` are clamped to 0..1."""
    if not a.shape == b.shape == weight.shape or bins < 4:
        raise ValueError(f"Need equal shapes and 4 bins or more; got {tuple(a.shape)}, {tuple(b.shape)} and {bins}.")
    return _joint_histogram(a, b, weight.detach(), bins)


def joint_histogram_definition(a: Tensor, b: Tensor, weight: Tensor, bins: int) -> Tensor:
    def window(values: Tensor) -> tuple[Tensor, Tensor]:
        position = 1 + values.clamp(0, 1) * (bins - 3)
        nearest = torch.floor(position + 0.5).nan_to_num(1)
        t = position - nearest
        shares = torch.stack([(0.5 - t) ** 2 / 2, 0.75 - t**2, (0.5 + t) ** 2 / 2], dim=-1)
        return nearest.long()[..., None] + torch.arange(-1, 2, device=a.device), shares

    (bins_a, shares_a), (bins_b, shares_b) = window(a), window(b)
    cells = bins_a[..., None] * bins + bins_b[..., None, :]
    shares = (weight[..., None] * shares_a)[..., None] * shares_b[..., None, :]
    # In parts, as one float32 count of millions would no longer feel a voxel.
    cells = cells + (torch.arange(a.shape[1], device=a.device) % _PARTS * bins**2).view(-1, 1, 1)
    counts = a.new_zeros(len(a), _PARTS * bins**2).scatter_add(1, cells.flatten(1), shares.flatten(1))
    return counts.unflatten(1, (_PARTS, bins, bins)).sum(1)


def _joint_histogram_fast(a: Tensor, b: Tensor, weight: Tensor, bins: int) -> tuple[Tensor, Pullback]:
    parts = torch.zeros(len(a), _PARTS, bins, bins, dtype=torch.float64)
    _count(a, b, weight, parts)

    def gradient(first: Tensor, second: Tensor, upstream: Tensor) -> Tensor:
        out = empty(*a.shape)
        _slopes(first, second, weight, upstream.contiguous(), out)
        return out

    return parts.sum(1).float(), lambda upstream, wanted: [
        gradient(a, b, upstream) if wanted[0] else None,
        gradient(b, a, upstream.mT) if wanted[1] else None,
    ]


_joint_histogram = define(
    "joint_histogram(Tensor a, Tensor b, Tensor weight, int bins) -> Tensor",
    joint_histogram_definition,
    _joint_histogram_fast,
)


@compiled
def _window(value: float, bins: int) -> tuple[int, float, tuple[float, float, float]]:
    """The first of three bins, the offset from the middle one, and the three shares."""
    position = np.float32(0 if value < 0 else 1 if value > 1 else value) * np.float32(bins - 3)
    first = np.floor(position + _HALF) if position > 0 else np.float32(0)
    t = position - first
    low, high = _HALF - t, _HALF + t
    return uint64(first), t, (_HALF * low * low, np.float32(0.75) - t * t, _HALF * high * high)


@compiled
def _count_part(a: Array, b: Array, weight: Array, out: Array) -> None:
    for k in range(len(a)):
        if weight[k] != 0:
            i, _, shares_a = _window(a[k], len(out))
            j, _, shares_b = _window(b[k], len(out))
            for p in range(3):
                for q in range(3):
                    out[i + uint64(p), j + uint64(q)] += weight[k] * shares_a[p] * shares_b[q]


@compiled
def _slopes_part(a: Array, b: Array, weight: Array, upstream: Array, out: Array) -> None:
    bins = len(upstream)
    for k in range(len(a)):
        total = np.float32(0)
        if weight[k] != 0 and 0 <= a[k] <= 1:
            i, t, _ = _window(a[k], bins)
            j, _, shares_b = _window(b[k], bins)
            slopes = t - _HALF, -t - t, t + _HALF
            for p in range(3):
                for q in range(3):
                    total += slopes[p] * shares_b[q] * upstream[i + uint64(p), j + uint64(q)]
        out[k] = total * weight[k] * np.float32(bins - 3)


@compiled
def _part(task: int, count: int) -> tuple[int, int, int, int]:
    n, part = divmod(task, _PARTS)
    return n, part, count * part // _PARTS, count * (part + 1) // _PARTS


@kernel
def _count(part: Part, a: Array, b: Array, weight: Array, out: Array) -> None:
    for task in tasks(part, len(a) * _PARTS):
        n, piece, start, stop = _part(task, a.shape[1])
        _count_part(a[n, start:stop], b[n, start:stop], weight[n, start:stop], out[n, piece])


@kernel
def _slopes(part: Part, a: Array, b: Array, weight: Array, upstream: Array, out: Array) -> None:
    for task in tasks(part, len(a) * _PARTS):
        n, _, start, stop = _part(task, a.shape[1])
        _slopes_part(a[n, start:stop], b[n, start:stop], weight[n, start:stop], upstream[n], out[n, start:stop])
