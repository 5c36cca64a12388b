"""A registered 4D-CT, and what follows from its motion."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from slipwarp.anatomy import inside_pleura, kind_of
from slipwarp.geometry import AIR_HU, Field, Image
from slipwarp.geometry.resampling import memory_order
from slipwarp.inferers.motion import Motion
from slipwarp.phases.contours import Masks, painted, swept
from slipwarp.phases.starts import weighted_sum

_LEAST_VOLUME_RATIO = 0.05
_SLAB = 8


@dataclass(frozen=True, eq=False, repr=False)
class Series:
    """Fields take the reference phase's points to each phase. All images lie on the reference's grid.

    Only the motion is kept, which is small, so each call of `field` makes the field anew.

    Attributes:
        phases: the scans by name, in the order of the breath.
        lungs: the reference's, on a coarse grid, or None if it shows none.
        failures: for each phase that failed its self-check, why.
        notes: what was left out.
    """

    phases: Mapping[str, Image]
    reference: str
    motions: Mapping[str, Motion]
    lungs: Image | None
    contours: Masks
    failures: Mapping[str, str]
    notes: list[str]

    @property
    def failure(self) -> str | None:
        """Why the series should not be used, or None."""
        return "; ".join(f"in phase {name}, {reason}" for name, reason in self.failures.items()) or None

    def field(self, phase: str) -> Field:
        return self._field(self.motions[phase])

    @cached_property
    def lung_volumes_ml(self) -> dict[str, float]:
        """What the lungs that the reference shows measure in each phase, by the Jacobian. Empty without lungs."""
        if (lungs := self.lungs) is None:
            return {}
        voxel_ml = math.prod(lungs.grid.spacing_mm.tolist()) / 1000
        return {name: float((self._lung_growth(name, lungs) * lungs.values).sum()) * voxel_ml for name in self.phases}

    @property
    def extremes(self) -> tuple[str, str] | None:
        """The phases in which the lungs are smallest and largest: exhale and inhale."""
        ordered = sorted(self.lung_volumes_ml, key=self.lung_volumes_ml.__getitem__)
        return (ordered[0], ordered[-1]) if ordered else None

    @cached_property
    def ventilation(self) -> Image | None:
        """The lungs' gain in volume from exhale to inhale, as a share of their volume at exhale. 0 elsewhere."""
        if self.lungs is None or self.extremes is None:
            return None
        scan = self.phases[self.reference]
        axial = scan.axial()
        exhale, inhale = (self._lung_growth(name, axial) for name in self.extremes)
        gain = inhale.div_(exhale.clamp_(min=_LEAST_VOLUME_RATIO)).sub_(1).mul_(inside_pleura(axial, self.lungs))
        return Image(gain, axial.grid).resampled(scan.grid, nearest=True)

    @property
    def mean_field(self) -> Field:
        """Takes the reference's points to where they are on average: to the mid-position."""
        return self._field(weighted_sum(list(self.motions.values()), [1 / len(self.motions)] * len(self.motions)))

    @cached_property
    def mid_position(self) -> Image:
        """The mean of all phases, each carried to the mid-position in one interpolation."""
        to_reference, scan = self.mean_field.invert(), self.phases[self.reference]
        total = torch.zeros_like(to_reference.vectors_mm[0])
        count = torch.zeros_like(total, dtype=torch.int16)
        for name in self.phases:
            self._add_carried(name, to_reference, total, count)
        mean = total.div_(count).nan_to_num_(AIR_HU if kind_of(scan) == "ct" else 0)
        return Image(mean.round_().short() if scan.values.dtype == torch.int16 else mean, scan.grid)

    @cached_property
    def unions(self) -> Masks:
        """For each structure of the contour, the voxels that it covers in any phase, on a part of the grid."""
        if not self.contours:
            return {}
        reach_mm = max(float(self.field(name).vectors_mm.square_().sum(0).max()) for name in self.phases) ** 0.5
        return swept(self.contours, map(self.field, self.phases), self.phases[self.reference].grid, reach_mm)

    @property
    def union(self) -> Image | None:
        """`unions` as one label map, with the contour's own numbers."""
        masks = {int(name.partition("_")[0]): mask for name, mask in self.unions.items()}
        return painted(masks, self.phases[self.reference].grid) if masks else None

    def _field(self, motion: Motion) -> Field:
        return motion.field(self.phases[self.reference], self.lungs)

    def _add_carried(self, phase: str, to_reference: Field, total: torch.Tensor, count: torch.Tensor) -> None:
        """In slabs, as a whole field may take gigabytes. What is out of this phase's view is left to the others."""
        field, scan, axis = self.field(phase), self.phases[phase], memory_order(total)[0]
        scan = Image(scan.values.float(), scan.grid)
        for start in range(0, total.shape[axis], _SLAB):
            box = tuple(slice(start, start + _SLAB) if each == axis else slice(None) for each in range(3))
            slab = Image(total, to_reference.grid).cropped(box)
            warped = Field(to_reference.vectors_mm[:, *box], slab.grid).compose(field).warp(scan, fill=math.nan).values
            count[box] += ~warped.isnan()
            slab.values.add_(warped.nan_to_num_(0))

    def _lung_growth(self, phase: str, like: Image) -> torch.Tensor:
        """From the lungs' side of the motion alone: a difference across the pleura would read slip as volume."""
        motion = self.motions[phase]
        return replace(motion, sides_mm=motion.sides_mm[-1:]).field(like, None).jacobian_determinant()
