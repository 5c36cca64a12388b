"""Local correlation to first order in the displacement, as in Lucas and Kanade's method."""

from typing import NamedTuple

import torch
from torch import Tensor

from slipwarp.kernels import blur
from slipwarp.networks.levels import halved


class Evidence(NamedTuple):
    """Around each control point, a move by d voxels changes the mismatch by d' stiffness d - 2 pull' d.

    Attributes:
        stiffness: (B, 6, x, y, z), the entries xx, yy, zz, xy, xz and yz.
        pull: (B, 3, x, y, z).
        mismatch, correlation: (B, 1, x, y, z), the mean squared difference and the mean product.
    """

    stiffness: Tensor
    pull: Tensor
    mismatch: Tensor
    correlation: Tensor


def evidence_between(warped: Tensor, fixed: Tensor, known: Tensor) -> Evidence:
    """From two (B, C, X, Y, Z) volumes, summed over their channels."""
    x, y, z = [slope.mul_(known) for slope in torch.gradient((warped + fixed) / 2, dim=[2, 3, 4])]
    error = (fixed - warped) * known
    factors = [
        (x, x),
        (y, y),
        (z, z),
        (x, y),
        (x, z),
        (y, z),
        (x, error),
        (y, error),
        (z, error),
        (error, error),
        (warped, fixed),
    ]
    pooled = torch.cat([halved(a * b if a.shape[1] == 1 else (a * b).sum(1, keepdim=True)) for a, b in factors], dim=1)
    return Evidence(pooled[:, :6], pooled[:, 6:9], pooled[:, 9:10], pooled[:, 10:])


def features(source: Evidence) -> Tensor:
    parts = [
        4 * source.stiffness,
        4 * source.pull,
        source.mismatch,
        source.correlation,
        (source.mismatch + 1e-4).sqrt(),
    ]
    return torch.cat(parts, dim=1)


def weighted(sources: list[Evidence], trusts: Tensor, detail: Tensor) -> tuple[Tensor, Tensor]:
    """Each side's stiffness, and its pull in control cells, for trusts of shape (B, sides, sources, x, y, z).

    `detail` is what the field has beyond its local mean. The pull is on that mean, so that a step removes
    detail where the evidence is silent.
    """
    stiffness, pull = trusts[:, :, :1] * sources[0].stiffness[:, None], trusts[:, :, :1] * sources[0].pull[:, None]
    for index in range(1, len(sources)):
        stiffness = stiffness + trusts[:, :, index, None] * sources[index].stiffness[:, None]
        pull = pull + trusts[:, :, index, None] * sources[index].pull[:, None]
    return stiffness, pull / 2 + _times(stiffness, detail)


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    """Symmetric (..., 6, x, y, z) times (..., 3, x, y, z)."""
    xx, yy, zz, xy, xz, yz = matrix.unbind(-4)
    x, y, z = vector.unbind(-4)
    return torch.stack([xx * x + xy * y + xz * z, xy * x + yy * y + yz * z, xz * x + yz * y + zz * z], dim=-4)


def least_squares_step(stiffness: Tensor, pull: Tensor, sigma: float, damping: float = 0.05) -> Tensor:
    """The damped move that best fits the evidence within `sigma` control cells."""
    xx, yy, zz, xy, xz, yz = blur(stiffness, sigma).unbind(-4)
    damping = damping / sigma**2
    xx, yy, zz = xx + damping, yy + damping, zz + damping
    diagonal = [yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy]
    others = [xz * yz - xy * zz, xy * yz - xz * yy, xy * xz - xx * yz]
    determinant = xx * diagonal[0] + xy * others[0] + xz * others[1]
    return _times(torch.stack(diagonal + others, dim=-4), blur(pull, sigma)) / determinant.unsqueeze(-4)
