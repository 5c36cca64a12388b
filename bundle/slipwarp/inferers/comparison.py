"""The mismatch of two scans, at any resolution, as a function of the displacement."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slipwarp.geometry import Grid, Image
from slipwarp.geometry.resampling import rescale, sampling_matrix
from slipwarp.inferers.scan import Scan
from slipwarp.kernels import blur, sample
from slipwarp.networks.decomposition import in_both

Term = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Comparison:
    """The similarity of the images, plus the squared differences of their organ maps times `map_weights`."""

    fixed: Scan
    moving: Scan
    similarity: nn.Module
    map_weights: Tensor | None = None
    _levels: dict[tuple[Image, float], Image] = field(default_factory=dict)

    def at(self, spacing_mm: float) -> Image:
        return self._level(self.fixed.image, spacing_mm)

    def _level(self, image: Image, spacing_mm: float) -> Image:
        if (image, spacing_mm) not in self._levels:
            self._levels[image, spacing_mm] = image.coarsened(spacing_mm)
        return self._levels[image, spacing_mm]

    def mismatch(self, spacing_mm: float, affine: np.ndarray, start: Tensor, unit_grid: Grid | None = None) -> Term:
        """A function of u (3, ...) on the grid of `at`, which reads the moving scan at affine(x + u(x)).

        u is in voxels of `unit_grid`, or else in LPS mm. What is out of view at `start` is left out for good: if
        that followed u, pushing tissue out of view would lower the loss.
        """
        fixed, moving = self.at(spacing_mm), _with_thin_slices(self._level(self.moving.image, spacing_mm), spacing_mm)
        units = affine[:3, :3] @ (np.eye(3) if unit_grid is None else unit_grid.voxel_edges_mm)

        def reader(values: Tensor, grid: Grid, fill: float | None = None) -> Term:
            matrix = sampling_matrix(grid, fixed.grid.moved(affine), units).to(fixed.values)
            return lambda u: sample(values[None], u[None], matrix, fill=fill)

        allowed = self.moving.known(self.moving.image.grid.coarsened(spacing_mm))
        weight = self.fixed.weight(fixed.grid) * reader(allowed.values[None], allowed.grid, fill=0)(start.detach())
        share = weight.mean().item()  # Makes the loss a sum over voxels, like the regulariser, whatever the crop.
        warp, target, spacing = (
            reader(moving.values[None], moving.grid),
            fixed.values[None, None],
            fixed.grid.spacing_mm.tolist(),
        )

        def of_images(u: Tensor) -> Tensor:
            return share * self.similarity(warp(u), target, weight, spacing)

        if (
            self.map_weights is None
            or self.fixed.maps is None
            or self.moving.maps is None
            or not self.map_weights.any()
        ):
            return of_images
        grid = self.moving.maps.grid.coarsened(spacing_mm)
        first, second = (
            blur(rescale(m.values, m.grid, g), 0.6)
            for m, g in ((self.fixed.maps, fixed.grid), (self.moving.maps, grid))
        )
        scale = self.map_weights.to(first).sqrt() * in_both(
            first * weight[0], reader(second, grid)(start.detach())[0] * weight[0]
        )
        used = scale > 0
        if not used.any():
            return of_images
        first, second = (maps[used] * scale[used].view(-1, 1, 1, 1) for maps in (first, second))
        warp_maps, root = reader(second, grid), (weight / weight.numel()).sqrt()
        return lambda u: of_images(u) + _SquaredDifference.apply(warp_maps(u), first, root)


class _SquaredDifference(torch.autograd.Function):
    """The sum of ((warped - target) * root)^2. It works in the memory of `warped`: copies would double the time."""

    @staticmethod
    def forward(ctx: Any, warped: Tensor, target: Tensor, root: Tensor) -> Tensor:
        ctx.residual, ctx.root = warped.detach().sub_(target).mul_(root), root
        return ctx.residual.flatten().dot(ctx.residual.flatten())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return ctx.residual.mul_(2 * upstream * ctx.root), None, None


def _with_thin_slices(image: Image, spacing_mm: float) -> Image:
    """Linear interpolation between thick slices favours whole-slice shifts, so cubic slices go between them."""
    factor = 1 + (image.grid.spacing_mm > 1.5 * spacing_mm)
    if factor.max() == 1:
        return image
    return image.rescaled(
        image.grid.reindexed((np.array(image.grid.shape) - 1) * factor + 1, 0, 1 / factor), cubic=True
    )
