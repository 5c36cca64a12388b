"""Regularisers on a field's derivatives, in millimetres."""

import torch
from monai.utils import LossReduction
from torch import Tensor

from slipwarp.kernels import constant, jacobian_determinant, squared_gradient
from slipwarp.losses.base import FieldLoss, Spacing, masked_mean


def _strain_scale(ddf: Tensor, spacing_mm: tuple[float, ...], per_mm: float = 1.0) -> Tensor:
    """Turns differences of a field in voxels into millimetres per millimetre."""
    return constant(tuple(tuple(channel / axis / per_mm for axis in spacing_mm) for channel in spacing_mm), ddf)


def _with_neighbours(mask: Tensor | None) -> Tensor | None:
    """The voxels whose forward differences stay inside the mask."""
    if mask is None:
        return None
    result = mask.clone()
    for axis, n in enumerate(mask.shape[1:], start=1):
        if n > 1:
            result.narrow(axis, 0, n - 1).clamp_(max=mask.narrow(axis, 1, n - 1))
            result.narrow(axis, n - 1, 1).clamp_(max=mask.narrow(axis, n - 2, 1))
    return result


class DiffusionLoss(FieldLoss):
    """Mean of |grad u|^2."""

    def per_sample(self, ddf: Tensor, mask: Tensor | None, spacing_mm: tuple[float, ...]) -> Tensor:
        return masked_mean(squared_gradient(ddf, _strain_scale(ddf, spacing_mm)), _with_neighbours(mask))


class TotalVariationLoss(FieldLoss):
    """Mean of sqrt(|grad u|^2 + e^2) - e, where e is `smoothing`. Strain under e costs as in diffusion."""

    def __init__(
        self, smoothing: float = 1e-3, spacing_mm: Spacing = None, reduction: LossReduction | str = "mean"
    ) -> None:
        super().__init__(spacing_mm, reduction)
        if smoothing <= 0:
            raise ValueError("smoothing must be positive, or a constant field has no gradient.")
        self.smoothing = smoothing

    def per_sample(self, ddf: Tensor, mask: Tensor | None, spacing_mm: tuple[float, ...]) -> Tensor:
        norm = (squared_gradient(ddf, _strain_scale(ddf, spacing_mm)) + self.smoothing**2).sqrt()
        return masked_mean(norm - self.smoothing, _with_neighbours(mask))


class BendingEnergyLoss(FieldLoss):
    """Mean of the sum of all squared second derivatives, in 1/mm^2. Affine fields cost nothing."""

    def per_sample(self, ddf: Tensor, mask: Tensor | None, spacing_mm: tuple[float, ...]) -> Tensor:
        energy = ddf.new_zeros(len(ddf))
        for axis, step in enumerate(spacing_mm):
            length = ddf.shape[axis + 2] - 1
            if length:
                both = None if mask is None else torch.minimum(*(mask.narrow(axis + 1, s, length) for s in (0, 1)))
                curvature = squared_gradient(ddf.diff(dim=axis + 2), _strain_scale(ddf, spacing_mm, step))
                energy = energy + masked_mean(curvature, _with_neighbours(both))
        return energy


class FoldingLoss(FieldLoss):
    """Mean of max(0, margin - Jacobian determinant)^2. The determinant is the same at any spacing."""

    uses_spacing = False

    def __init__(self, margin: float = 0.0, reduction: LossReduction | str = "mean") -> None:
        super().__init__(None, reduction)
        self.margin = margin

    def per_sample(self, ddf: Tensor, mask: Tensor | None, spacing_mm: tuple[float, ...]) -> Tensor:
        return masked_mean((self.margin - jacobian_determinant(ddf)).relu().square(), _with_neighbours(mask))
