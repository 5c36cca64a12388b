"""The three sums of a soft Dice score, in one pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from slipwarp.kernels.buffers import empty
from slipwarp.kernels.compilation import Part, compiled, kernel, tasks
from slipwarp.kernels.operators import Pullback, define

Array = np.ndarray
_ZERO, _ONE = np.float32(0), np.float32(1)
_RUN = 4096  # Voxels that are added up in float32.


def overlap_sums(a: Tensor, b: Tensor, mask: Tensor | None, squared: bool) -> Tensor:
    """The masked sums of a b, a and b, or of a b, a^2 and b^2, with both clamped to 0..1: (B, C, N) -> (3, B, C).

    `mask` is (B, C, N) or (B, 1, N).
    """
    if a.ndim != 3 or a.shape != b.shape or not (mask is None or mask.shape in (a.shape, a[:, :1].shape)):
        raise ValueError(f"Need two tensors of one shape (B, C, N), and a mask that fits; got {tuple(a.shape)}.")
    return _overlap_sums(a, b, mask, squared)


def overlap_sums_definition(a: Tensor, b: Tensor, mask: Tensor | None, squared: bool) -> Tensor:
    a, b = a.clamp(0, 1), b.clamp(0, 1)
    masked_a, masked_b = (a, b) if mask is None else (a * mask, b * mask)
    sizes = (masked_a * a, masked_b * b) if squared else (masked_a, masked_b)
    return torch.stack([part.sum(2) for part in (masked_a * b, *sizes)])


def _overlap_sums_fast(a: Tensor, b: Tensor, mask: Tensor | None, squared: bool) -> tuple[Tensor, Pullback]:
    weights = empty(len(a), 1, 0) if mask is None else mask
    runs = empty(3, *a.shape[:2], -(-a.shape[2] // _RUN))
    _add_up(a, b, weights, squared, runs)

    def gradient(first: Tensor, second: Tensor, by_shared: Tensor, by_size: Tensor) -> Tensor:
        _slopes(first, second, weights, squared, by_shared, by_size, out := empty(*a.shape))
        return out

    def by_mask(upstream: Tensor) -> Tensor:
        first, second, (shared, size_a, size_b) = a.clamp(0, 1), b.clamp(0, 1), upstream[..., None]
        slopes = shared * first * second + size_a * first ** (1 + squared) + size_b * second ** (1 + squared)
        return slopes.sum_to_size(weights.shape)

    return runs.sum(3), lambda upstream, wanted: [
        gradient(a, b, upstream[0], upstream[1]) if wanted[0] else None,
        gradient(b, a, upstream[0], upstream[2]) if wanted[1] else None,
        by_mask(upstream) if wanted[2] else None,
    ]


_overlap_sums = define(
    "overlap_sums(Tensor a, Tensor b, Tensor? mask, bool squared) -> Tensor",
    overlap_sums_definition,
    _overlap_sums_fast,
)


@compiled
def _unit(value: np.float32) -> np.float32:
    value = _ZERO if value < _ZERO else value
    return _ONE if value > _ONE else value


@compiled
def _add_up_run(a: Array, b: Array, mask: Array, squared: bool) -> tuple[np.float32, ...]:
    shared, size_a, size_b = _ZERO, _ZERO, _ZERO
    for k in range(len(a)):
        first, second, weight = _unit(a[k]), _unit(b[k]), mask[k]
        shared += weight * first * second
        size_a += weight * first * (first if squared else _ONE)
        size_b += weight * second * (second if squared else _ONE)
    return shared, size_a, size_b


@compiled
def _slopes_run(a: Array, b: Array, mask: Array, squared: bool, by_shared: float, by_size: float, out: Array) -> None:
    for k in range(len(a)):
        slope = mask[k] * (by_shared * _unit(b[k]) + by_size * (a[k] + a[k] if squared else _ONE))
        out[k] = slope if (a[k] >= _ZERO) & (a[k] <= _ONE) else _ZERO


@compiled
def _place(task: int, shape: tuple[int, int, int], mask: Array, ones: Array) -> tuple[Any, ...]:
    """A run's sample, channel, start, stop and weights."""
    row, run = divmod(task, -(-shape[2] // _RUN))
    n, c = divmod(row, shape[1])
    start, stop = run * _RUN, min((run + 1) * _RUN, shape[2])
    return n, c, start, stop, mask[n, c % mask.shape[1], start:stop] if mask.size else ones


@kernel
def _add_up(part: Part, a: Array, b: Array, mask: Array, squared: bool, out: Array) -> None:
    ones = np.ones(_RUN, np.float32)
    for task in tasks(part, out[0].size):
        n, c, start, stop, weights = _place(task, a.shape, mask, ones)
        sums = _add_up_run(a[n, c, start:stop], b[n, c, start:stop], weights, squared)
        for index in range(3):
            out[index, n, c, start // _RUN] = sums[index]


@kernel
def _slopes(
    part: Part, a: Array, b: Array, mask: Array, squared: bool, by_shared: Array, by_size: Array, out: Array
) -> None:
    ones = np.ones(_RUN, np.float32)
    for task in tasks(part, len(a) * a.shape[1] * -(-a.shape[2] // _RUN)):
        n, c, start, stop, weights = _place(task, a.shape, mask, ones)
        first, second = a[n, c, start:stop], b[n, c, start:stop]
        _slopes_run(first, second, weights, squared, by_shared[n, c], by_size[n, c], out[n, c, start:stop])
