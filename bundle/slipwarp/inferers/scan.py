"""A scan made ready for registration."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from slipwarp.anatomy import Cavity, body_and_lungs, bounding_box, foreground, why_not_hounsfield
from slipwarp.anatomy.field_of_view import is_shaded, truncating_view
from slipwarp.errors import InputError
from slipwarp.geometry import AIR_HU, Grid, Image
from slipwarp.geometry.resampling import resample, rescale
from slipwarp.kernels import blur

_MASK_SPACING_MM = 3.0
_MARGIN_MM = 9.0
_DENSEST_HU = 1000.0  # Denser bone or metal would outweigh everything near it.


@dataclass(frozen=True)
class Maps:
    """(C, X, Y, Z) from 0 to 1: each organ, then the body, then bone."""

    values: torch.Tensor
    grid: Grid

    def resampled(self, grid: Grid, vectors_mm: torch.Tensor | None = None) -> torch.Tensor:
        """On any grid, moved by any vectors, and averaged down first where that grid is coarser."""
        small = self.grid.coarsened(0.8 * grid.spacing_mm.min())
        return resample(rescale(self.values, self.grid, small), small, grid, vectors_mm)


@dataclass(frozen=True)
class Scan:
    """Axial slices cropped to the body, and masks from 0 to 1, each on a grid with the same axes.

    Attributes:
        body: the patient, without the couch, and within any mask.
        lungs: None if the scan shows none.
        allowed: the user's mask of voxels that may guide the registration, or None for all.
        hounsfield: False for MR and PET, whose values are scaled to the range of CT.
        unmasked: with a mask, the scan without it. A small region alone is too little to search by.
        emphasis: scales each voxel's weight.
        cone_beam: it shows too little to fit a scale to, and its values mislead the body network.
    """

    image: Image
    body: Image
    lungs: Image | None
    allowed: Image | None
    hounsfield: bool
    maps: Maps | None = None
    unmasked: "Scan | None" = None
    emphasis: Image | None = None
    cone_beam: bool = False

    @classmethod
    def prepare(cls, image: Image, finest_mm: float, mask: Image | None = None, lungs: Image | None = None) -> "Scan":
        image = image.axial()
        hounsfield = why_not_hounsfield(image.values) is None
        image = Image(_in_ct_range(image, hounsfield), image.grid, image.name)
        scan = cls._of(image, finest_mm, hounsfield)
        if not scan.body.values.any():
            raise InputError(f"Cannot use {image.name}: it shows only air.")
        allowed = truncating_view(image) if hounsfield else None
        cone_beam = allowed is not None and is_shaded(image, allowed)
        if mask is not None:
            given = _binary(mask, image.grid)
            allowed = given if allowed is None else replace(given, values=given.values * allowed.values)
        if allowed is not None:
            scan = scan._within(allowed, image, finest_mm)
        if lungs is not None:
            scan = replace(scan, lungs=_binary(lungs, scan.body.grid))
        return replace(scan._cropped(), cone_beam=cone_beam)

    @classmethod
    def _of(cls, image: Image, finest_mm: float, hounsfield: bool) -> "Scan":
        if (image.grid.spacing_mm < 0.9 * finest_mm).any():
            image = image.coarsened(finest_mm, cubic=True)
        small = image.coarsened(_MASK_SPACING_MM)
        body, lungs = body_and_lungs(small) if hounsfield else (foreground(small), None)
        found = Image(lungs.float(), small.grid) if lungs is not None and lungs.any() else None
        return cls(image, Image(body.float(), small.grid), found, None, hounsfield)

    def _within(self, allowed: Image, image: Image, finest_mm: float) -> "Scan":
        # What the mask excludes must not act through blurring or the lung mask either.
        deep = blur(allowed.values, 2.0 / image.grid.spacing_mm) < 0.01
        blanked = self._of(replace(image, values=image.values.masked_fill(deep, 0)), finest_mm, self.hounsfield)
        body = Image(self.body.values * (allowed.rescaled(self.body.grid).values > 0.3), self.body.grid)
        if not body.values.any():
            raise InputError(f"Cannot use {allowed.name}: it covers none of the body in {image.name}.")
        # Blanking encloses the air between the skin and the edge of a round view, which is no lung.
        lungs = blanked.lungs and replace(blanked.lungs, values=blanked.lungs.values * self.body.values)
        lungs = lungs if lungs is not None and lungs.values.any() else None
        return replace(blanked, body=body, lungs=lungs, allowed=allowed, unmasked=self._cropped())

    def _cropped(self) -> "Scan":
        cropped = self.image.cropped(bounding_box(self.body, _MARGIN_MM, self.image.grid))
        return replace(self, image=replace(cropped, values=cropped.values.contiguous()))

    @cached_property
    def cavity(self) -> Cavity | None:
        return None if self.lungs is None else Cavity.around(self.lungs)

    def known(self, grid: Grid) -> Image:
        """On a grid over the same box: 1, or 0 where the user's mask says so.

        A coarser grid's outermost voxels are 0 too. They average what lies to one side, which shifts them inwards.
        """
        known = self.image.values.new_ones(grid.shape)
        if self.allowed is not None:
            known *= self.allowed.rescaled(grid).values > 0.9
        for axis, (size, own_size) in enumerate(zip(grid.shape, self.image.grid.shape, strict=True)):
            if 6 < size < own_size / 1.5:
                known.movedim(axis, 0)[[0, -1]] = 0
        return Image(known, grid)

    def weight(self, grid: Grid) -> torch.Tensor:
        """How much each voxel may say: 1 in the body and the air next to it, 0 where the user's mask says so."""
        weight = (blur(self.body.rescaled(grid).values, 1.0) > 0.05).float()
        if self.emphasis is not None:
            weight *= self.emphasis.rescaled(grid).values
        return weight * self.known(grid).values


def _in_ct_range(image: Image, hounsfield: bool) -> torch.Tensor:
    values = image.values.to(torch.float32, copy=True)
    if not hounsfield:
        low = values.min()
        signal = values[::2, ::3, ::3][values[::2, ::3, ::3] > low]
        if len(signal) == 0:
            raise InputError(f"Cannot use {image.name}: all its voxels have the value {low.item():g}.")
        high = signal.kthvalue(max(1, int(0.995 * len(signal)))).values
        values.sub_(low).mul_((_DENSEST_HU - AIR_HU) / (high - low)).add_(AIR_HU)
    return values.clamp_(AIR_HU, _DENSEST_HU)


def _binary(mask: Image, grid: Grid) -> Image:
    result = Image((mask.values != 0).float(), mask.grid, mask.name).resampled(grid, fill=0, nearest=True)
    if not result.values.any():
        raise InputError(f"Cannot use {mask.name}: it is empty, or does not overlap its scan.")
    return result
