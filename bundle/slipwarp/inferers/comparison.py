"""The mismatch of two scans, at any resolution, as a function of the displacement."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from slipwarp.geometry import Grid, Image
from slipwarp.geometry.resampling import rescale, sampling_matrix
from slipwarp.inferers.scan import Scan
from slipwarp.kernels import sample, squared_difference
from slipwarp.networks.decomposition import in_both

Term = Callable[[Tensor], Tensor]
_GLANCE_MM = 8.0
_FAINT = 0.001  # Any more, and a small organ that starts far from its partner is no longer drawn to it.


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

        def reader(image: Image, fill: float | None = None) -> Term:
            matrix = sampling_matrix(image.grid, fixed.grid.moved(affine), units).to(fixed.values)
            return lambda u: sample(image.values[None, None], u[None], matrix, fill=fill)

        allowed = self.moving.known(self.moving.image.grid.coarsened(spacing_mm))
        weight = self.fixed.weight(fixed.grid) * reader(allowed, fill=0)(start)
        share = weight.mean().item()  # Makes the loss a sum over voxels, like the regulariser, whatever the crop.
        warp, target, spacing = reader(moving), fixed.values[None, None], fixed.grid.spacing_mm.tolist()

        def of_images(u: Tensor) -> Tensor:
            return share * self.similarity(warp(u), target, weight, spacing)

        of_maps = self._of_maps(spacing_mm, fixed.grid.moved(affine), units, start, weight[0, 0])
        return of_images if of_maps is None else lambda u: of_images(u) + of_maps(u)

    def _of_maps(
        self, spacing_mm: float, landing: Grid, units: np.ndarray, start: Tensor, weight: Tensor
    ) -> Term | None:
        fixed, moving = self.fixed.maps, self.moving.maps
        if self.map_weights is None or fixed is None or moving is None or not self.map_weights.any():
            return None
        # Only the organs that both scans show, which a coarse look can tell.
        grid, coarse = self.at(spacing_mm).grid, self.at(spacing_mm).grid.coarsened(_GLANCE_MM)
        small, seen = moving.grid.coarsened(_GLANCE_MM), rescale(weight, grid, coarse)
        matrix = sampling_matrix(small, landing.resized(coarse.shape), units)
        warped = sample(rescale(moving.values, moving.grid, small)[None], rescale(start, grid, coarse)[None], matrix)[0]
        shown = rescale(fixed.values, fixed.grid, coarse) * seen
        used = (in_both(shown, warped * seen).cpu() & (self.map_weights > 0)).nonzero()[:, 0].tolist()
        if not used:
            return None
        # The body is mostly 1, and the difference is the same from either side.
        usual = (shown.sum((1, 2, 3)) > seen.sum() / 2).tolist()
        source = moving.grid.coarsened(spacing_mm)
        first, second = (
            torch.stack([_faint_as_zero(rescale(maps.values[c], maps.grid, on, sigma=0.6), usual[c]) for c in used])
            for maps, on in ((fixed, grid), (moving, source))
        )
        matrix = sampling_matrix(source, landing, units).to(first)
        return squared_difference(second, first, weight / weight.numel(), self.map_weights[used].to(first), matrix)


def _faint_as_zero(values: Tensor, from_one: bool) -> Tensor:
    return functional.softshrink(values.sub_(1) if from_one else values, _FAINT)


def _with_thin_slices(image: Image, spacing_mm: float) -> Image:
    """Linear interpolation between thick slices favours whole-slice shifts, so cubic slices go between them."""
    factor = 1 + (image.grid.spacing_mm > 1.5 * spacing_mm)
    if factor.max() == 1:
        return image
    return image.rescaled(
        image.grid.reindexed((np.array(image.grid.shape) - 1) * factor + 1, 0, 1 / factor), cubic=True
    )
