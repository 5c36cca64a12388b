"""Carries a scan, label map, dose grid or PET volume."""

from dataclasses import dataclass, replace
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from slipwarp.anatomy.content import as_labels, distinct_values, kind_by_content
from slipwarp.data import nifti, read_image, write_image
from slipwarp.data.carrier import Carrier
from slipwarp.data.images import naming
from slipwarp.data.stored import described
from slipwarp.errors import InputError
from slipwarp.geometry import AIR_HU, Grid, Image
from slipwarp.geometry.extent import contains, spread_points
from slipwarp.geometry.field import Kind
from slipwarp.headers import NIFTI_SUFFIXES, check_size, has_suffix
from slipwarp.radiotherapy.dose_warping import as_it_lies

KINDS: dict[str, Kind] = {"ct": "ct", "labels": "labels", "dose": "other", "pet": "other", "other": "other"}
_NAMES = {"ct": "CT", "labels": "labels", "other": "intensities, such as dose or PET"}
_MOST_NAMED = 10


@dataclass(frozen=True)
class ImageJob:
    """The options of `apply` that concern images. `grid` None is the carrier's own choice."""

    carrier: Carrier
    grid: Grid | None
    spacing_mm: float | None
    kind: str | None
    fill: float | None
    series: str | None
    scale: float
    add: list[Path]
    force: bool

    def output_grid(self, start: Grid | None = None) -> Grid:
        grid = self.grid or self.carrier.target_grid(start)
        grid = grid.respaced(self.spacing_mm) if self.spacing_mm else grid
        with naming(f"the spacing {self.spacing_mm}"):
            check_size(grid.shape)
        return grid

    def __call__(self, path: Path, output: Path) -> list[str]:
        """Write `output`, and return notes to show."""
        image = read_image(path, "image to carry", self.series)
        grid = self.output_grid(image.grid)
        self._check_place(image, grid)
        kind = self._kind(image)
        fill = self.fill if self.fill is not None else AIR_HU if kind == "ct" else 0
        notes = [f"Carried {path} as {_NAMES[kind]}, with {fill:g} where it has no voxels."]
        if kind == "labels":
            with naming(image.name):
                image = as_labels(image)
            _check_fits(fill, image)
        carried = self.carrier.image(image, kind, grid, fill)
        if kind == "labels":
            notes += _lost_labels(image, carried)
        elif kind == "ct" and image.values.dtype == torch.int16 and abs(fill) < 2**15:
            carried = replace(carried, values=carried.values.round_().to(torch.int16))  # As warped.nii.gz.
        if self.scale != 1:
            carried.values.mul_(self.scale)
        for other in map(read_image, self.add):
            if not self.force and (doubt := self.carrier.reversed().links[0].doubt(described(other), "it")):
                raise InputError(f"Cannot add {other.name}: {doubt}. Carry it there first, or add --force.")
            carried.values.add_(as_it_lies(other, grid))
        write_image(carried, output)
        if kind == "labels" and has_suffix(path, NIFTI_SUFFIXES) and has_suffix(output, NIFTI_SUFFIXES):
            _copy_label_names(path, output)
        return notes

    def _kind(self, image: Image) -> Kind:
        kind = KINDS[self.kind] if self.kind else kind_by_content(image)
        if kind is None:
            raise InputError(f"Cannot tell if {image.name} holds labels or intensities; add --kind labels or other.")
        if kind != "other" and (self.add or self.scale != 1):
            raise InputError(f"Cannot scale or add to {image.name}, which is taken as {_NAMES[kind]}; add --kind dose.")
        return kind

    def check_side(self, image: Image) -> None:
        if not self.force and (doubt := self.carrier.links[0].doubt(described(image), "it")):
            raise InputError(f"Cannot use {image.name}: {doubt}. Add or drop --inverse, or add --force.")

    def _check_place(self, image: Image, grid: Grid) -> None:
        if self.force:
            return
        self.check_side(image)
        # Either box may be too small for the other's points to hit it.
        pulled = self.carrier.field(grid).map_points(spread_points(grid))
        if not (
            contains(image.grid, pulled).any() or contains(grid, self.carrier.points(spread_points(image.grid))).any()
        ):
            raise InputError(
                f"Cannot use {image.name}: it lands wholly outside the output grid. Check its origin and --inverse."
            )


def _check_fits(fill: float, labels: Image) -> None:
    dtype = labels.values.dtype
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    if fill % 1 or not limits.min <= fill <= limits.max:
        raise InputError(
            f"Cannot fill {labels.name} with {fill:g}: it holds whole numbers from {limits.min} to {limits.max}."
        )


def _lost_labels(before: Image, after: Image) -> list[str]:
    lost = [
        f"{value:.0f}" for value in np.setdiff1d(distinct_values(before.values), distinct_values(after.values)) if value
    ]
    listed = ", ".join(lost[:_MOST_NAMED]) + f" and {len(lost) - _MOST_NAMED} more" * (len(lost) > _MOST_NAMED)
    return [f"Labels that fall outside the output grid or between its voxels: {listed}."] if lost else []


def _copy_label_names(source: Path, output: Path) -> None:
    """TotalSegmentator names its values in a header extension, and without it they could be misread."""
    extensions = [e for e in nifti.load(source).header.extensions if b"<CaretExtension" in e.content]
    if extensions:
        written = nifti.load(output)
        named = nib.Nifti1Image(np.asanyarray(written.dataobj), None, written.header)
        named.header.extensions.extend(extensions)
        named.to_filename(output)
