"""The two regularisers of the discontinuity-preserving paper."""

import math
from functools import lru_cache
from itertools import product

import torch
from monai.utils import LossReduction
from torch import Tensor

from slipwarp.kernels import constant, log_areas
from slipwarp.losses.base import FieldLoss, Spacing


def wendland(r: float) -> float:
    """The C4 Wendland kernel: 1 at r = 0, and 0 from r = 1."""
    return max(1 - r, 0) ** 6 * (1 + 6 * r + 35 * r**2 / 3)


@lru_cache(maxsize=64)
def stencil(radius: float, spacing_mm: tuple[float, ...]) -> tuple[list[tuple[int, ...]], list[float]]:
    """One of each two opposite offsets, with the weight of both."""
    reach = [radius * math.prod(spacing_mm) ** (1 / 3) / step for step in spacing_mm]
    box = product(*(range(-int(n), int(n) + 1) for n in reach))
    distances = {o: math.hypot(*(i / n for i, n in zip(o, reach, strict=True))) for o in box if o > (0, 0, 0)}
    offsets = [offset for offset, distance in distances.items() if distance < 0.999]
    return offsets, [2 * wendland(distances[offset]) for offset in offsets]


def _in_units(ddf: Tensor, spacing_mm: tuple[float, ...], unit_mm: float) -> Tensor:
    return ddf * constant(tuple(step / unit_mm for step in spacing_mm), ddf).view(3, 1, 1, 1)


class DiscontinuityLoss(FieldLoss):
    """Equation 5 per voxel: the sum over neighbours j of wendland(|x_i - x_j| / radius) log(1 + |u_i x u_j|^2) / 2.

    Parallel and opposite vectors cost nothing, which permits sliding but also folding, so use it beside a
    smoothness or folding term. It changes when a constant is added to the field: apply it to what is left
    after coarse alignment.

    Args:
        radius: of the kernel, in cubic voxels of the same volume as the field's.
        unit_mm: the unit in which vectors are measured. Small areas cost 1 / unit^4; the paper states none.
    """

    def __init__(
        self,
        radius: float = 2.0,
        unit_mm: float = 1.0,
        spacing_mm: Spacing = None,
        reduction: LossReduction | str = "mean",
    ) -> None:
        super().__init__(spacing_mm, reduction)
        if radius <= 1 or unit_mm <= 0:
            raise ValueError("radius must exceed 1, to reach a neighbour, and unit_mm must be positive.")
        self.radius, self.unit_mm = radius, unit_mm

    def per_sample(self, ddf: Tensor, mask: Tensor | None, spacing_mm: tuple[float, ...]) -> Tensor:
        vectors, neighbours = _in_units(ddf, spacing_mm, self.unit_mm), stencil(self.radius, spacing_mm)
        if mask is None:
            return log_areas(vectors, *neighbours) / ddf[0, 0].numel()
        inside = mask >= 0.5  # A zero vector spans no area with any neighbour.
        return log_areas(vectors * inside[:, None], *neighbours) / inside.flatten(1).sum(1).clamp(min=1)


class MagnitudeLoss(FieldLoss):
    """Equation 6: the length of the longest vector, in units of `unit_mm`."""

    def __init__(
        self, unit_mm: float = 1.0, spacing_mm: Spacing = None, reduction: LossReduction | str = "mean"
    ) -> None:
        super().__init__(spacing_mm, reduction)
        if unit_mm <= 0:
            raise ValueError("unit_mm must be positive.")
        self.unit_mm = unit_mm

    def per_sample(self, ddf: Tensor, mask: Tensor | None, spacing_mm: tuple[float, ...]) -> Tensor:
        vectors = _in_units(ddf if mask is None else ddf * mask[:, None], spacing_mm, self.unit_mm).flatten(2)
        longest = vectors.detach().square().sum(1, keepdim=True).argmax(2, keepdim=True)
        return torch.linalg.vector_norm(vectors.gather(2, longest.expand(-1, 3, -1)), dim=(1, 2))
