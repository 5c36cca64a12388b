"""How alike two scans look, which needs no ground truth."""

import torch
from torch import Tensor

from slipwarp.geometry import AIR_HU, Field, Image
from slipwarp.kernels import blur, joint_histogram, locally_normalised

_SPACING_MM = 4.0
_NOISE_HU = 15.0
_BINS = 32


def pattern_correlation(field: Field, fixed: Image, moving: Image, body: Image) -> float:
    """The correlation of the scans' fine patterns at 4 mm, from -1 to 1. `body` has the axes of `fixed`.

    It leaves out what is out of view, and the skin, which any two people have in common.
    """
    fixed, moving = fixed.coarsened(_SPACING_MM), moving.axial().coarsened(_SPACING_MM)
    field = Field(field.resampled(fixed.grid).vectors_mm.to(fixed.values.device), fixed.grid)
    in_view = field.warp(Image(torch.ones_like(moving.values), moving.grid), "other").values
    mask = blur(body.rescaled(fixed.grid).values * in_view, 1.5) > 0.97
    warped = field.warp(moving).values.clamp(min=AIR_HU)
    a, b = locally_normalised(torch.stack([warped, fixed.values]), 1.0, _NOISE_HU) * mask
    return ((a * b).sum() / (a.norm() * b.norm()).clamp(min=1e-6)).item()


def shared_information(first: Tensor, second: Tensor, weight: Tensor) -> float:
    """Mutual information over the mean of the two entropies, from 0 to 1, of values in the range of CT."""
    a, b = ((values.reshape(1, -1) - AIR_HU) / (-2 * AIR_HU) for values in (first, second))
    joint = joint_histogram(a, b, weight.reshape(1, -1), _BINS)[0]
    joint = joint / joint.sum().clamp(min=1e-6)
    one, other, both = (torch.special.entr(shares).sum() for shares in (joint.sum(0), joint.sum(1), joint))
    return (2 * (one + other - both) / (one + other).clamp(min=1e-6)).item()
