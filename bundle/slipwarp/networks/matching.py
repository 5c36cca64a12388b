"""Local correlation to first order in the displacement, as in Lucas and Kanade's method."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from slipwarp.kernels import blur

_NOISE = 0.04  # Thousands of HU.
_DAMPING = 0.05


def normalised(images: Tensor) -> Tensor:
    """Zero mean and nearly unit variance around each voxel, so that squared differences measure correlation."""
    detail = images - blur(images, 1.3)
    return detail * (blur(detail * detail, 1.3) + _NOISE**2).rsqrt()


@dataclass(frozen=True)
class Evidence:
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

    @classmethod
    def between(cls, warped: Tensor, fixed: Tensor, known: Tensor, pool: Callable[[Tensor], Tensor]) -> "Evidence":
        x, y, z = (slope * known for slope in torch.gradient((warped + fixed) / 2, dim=(2, 3, 4)))
        error = (fixed - warped) * known
        factors = (x, x), (y, y), (z, z), (x, y), (x, z), (y, z), (x, error), (y, error), (z, error), (error, error)
        pooled = torch.cat([pool(a * b) for a, b in (*factors, (warped, fixed))], dim=1)
        return cls(*pooled.split([6, 3, 1, 1], dim=1))

    def features(self) -> Tensor:
        return torch.cat(
            [4 * self.stiffness, 4 * self.pull, self.mismatch, self.correlation, (self.mismatch + 1e-4).sqrt()], dim=1
        )


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    """Symmetric (..., 6, x, y, z) times (..., 3, x, y, z)."""
    xx, yy, zz, xy, xz, yz = matrix.unbind(-4)
    x, y, z = vector.unbind(-4)
    return torch.stack([xx * x + xy * y + xz * z, xy * x + yy * y + yz * z, xz * x + yz * y + zz * z], dim=-4)


def least_squares_step(evidence: Evidence, trust: Tensor, detail: Tensor, sigma: float) -> Tensor:
    """The change of each side, in control cells, that best fits the trusted evidence within `sigma` cells.

    `trust` is (B, 2, 1, x, y, z). `detail` is what the field has beyond its local mean; where the evidence is
    silent, the step removes it.
    """
    stiffness = evidence.stiffness[:, None]
    pull = blur(trust * (evidence.pull[:, None] / 2 + _times(stiffness, detail)), sigma)
    xx, yy, zz, xy, xz, yz = blur(trust * stiffness, sigma).unbind(2)
    damping = _DAMPING / sigma**2
    xx, yy, zz = xx + damping, yy + damping, zz + damping
    cofactors = [
        yy * zz - yz * yz,
        xx * zz - xz * xz,
        xx * yy - xy * xy,
        xz * yz - xy * zz,
        xy * yz - xz * yy,
        xy * xz - xx * yz,
    ]
    determinant = xx * cofactors[0] + xy * cofactors[3] + xz * cofactors[4]
    return _times(torch.stack(cofactors, dim=2), pull) / determinant[:, :, None] - detail
