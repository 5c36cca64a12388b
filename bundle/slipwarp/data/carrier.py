"""Carries images and points from one scan to another, through a chain of results and fields."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from dataclasses import field as attribute
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from slipwarp.data.images import is_path, read_transform
from slipwarp.data.stored import FILES, RECORD, ScanRecord, StoredResult, described, described_grid, recorded_grid
from slipwarp.errors import InputError
from slipwarp.geometry import Field, Grid, Image
from slipwarp.geometry.extent import contains, spread_points
from slipwarp.geometry.field import Kind
from slipwarp.headers import MOST_VOXELS

INVERSE = "inverse:"
"""Before a path, it reverses that link of a chain."""


@dataclass(frozen=True, eq=False)
class Link:
    """One registration, whose `transform` takes fixed points to moving points.

    It carries things from the moving scan to the fixed scan, or with `inverse` from the fixed to the moving.
    """

    transform: Field | np.ndarray
    name: str
    fixed: ScanRecord = attribute(default_factory=dict)
    moving: ScanRecord = attribute(default_factory=dict)
    failure: str | None = None
    inverse: bool = False

    @classmethod
    def open(cls, source: Any) -> "Link":
        """From a result or its folder, a `Field`, a 4x4 matrix, or an ITK field or transform file."""
        if isinstance(source, Link):
            return source
        if isinstance(source, str) and source.startswith(INVERSE):
            return cls.open(Path(source.removeprefix(INVERSE))).reversed()
        if is_path(source) and (path := Path(source).expanduser()).is_dir():
            source = StoredResult.open(path)
        elif is_path(source) and path.name == RECORD:
            source = StoredResult.open(path.parent)
        if isinstance(source, StoredResult):
            scans = source.source("fixed") or described_grid(source.field.grid), source.source("moving")
            return cls(source.field, str(source.folder), *scans, source.record.get("failure"))
        if hasattr(source, "estimate"):  # A `Result`, whose module lies above this one.
            return cls(source.field, "the result", described(source.fixed), described(source.moving), source.failure)
        return cls(read_transform(source), str(source) if is_path(source) else "the transform")

    @property
    def source(self) -> ScanRecord:
        return self.fixed if self.inverse else self.moving

    @property
    def target(self) -> ScanRecord:
        return self.moving if self.inverse else self.fixed

    def reversed(self) -> "Link":
        return replace(self, inverse=not self.inverse)

    def points(self, points_mm: np.ndarray) -> np.ndarray:
        if isinstance(self.transform, Field):
            return self.transform.map_points(points_mm, inverse=not self.inverse)
        matrix = self.transform if self.inverse else np.linalg.inv(self.transform)
        return points_mm @ matrix[:3, :3].T + matrix[:3, 3]

    def pulling(self, grid: Grid, after: Field | None) -> Field:
        """The field that takes the voxels of `grid`, moved first by `after`, from the target scan to the source."""
        own = self.transform
        if not isinstance(own, Field):
            matrix = np.linalg.inv(own) if self.inverse else own
            return Field.from_affine(matrix, grid) if after is None else after.then_linear(matrix)
        if after is not None:
            return after.compose(own, self.inverse)
        return own.invert(grid) if self.inverse else own if own.grid.matches(grid) else own.resampled(grid)

    def doubt(self, scan: ScanRecord, name: str) -> str | None:
        """Why something called `name`, from this scan, seems not to belong on the source scan."""
        start, end = ("fixed", "moving") if self.inverse else ("moving", "fixed")
        if self.source and _likeness(scan, self.target) > _likeness(scan, self.source):
            return f"{name} matches the {end} scan of {self.name}, and is being carried from the {start} scan"
        frames = scan.get("frame_of_reference_uid"), self.source.get("frame_of_reference_uid")
        if all(frames) and frames[0] != frames[1]:
            return f"{name} is in another DICOM frame of reference than the {start} scan of {self.name}"
        return None


@dataclass(frozen=True, eq=False)
class Carrier:
    """Links in the order that things travel them, from the source scan to the target scan."""

    links: tuple[Link, ...]
    _last_field: list[Field] = attribute(default_factory=list, init=False, repr=False)

    @classmethod
    def open(cls, results: Any, inverse: bool = False, force: bool = False) -> "Carrier":
        """From what `Link.open` takes, or a list of those. `inverse` travels the whole chain backwards.

        A failed registration, or links that do not join, are refused without `force`.
        """
        if isinstance(results, Carrier):
            results = results.links
        is_chain = isinstance(results, Sequence) and not isinstance(results, str | os.PathLike)
        is_matrix = is_chain and len(results) == 4 and all(isinstance(row, list | tuple) for row in results)
        links = [Link.open(result) for result in (results if is_chain and not is_matrix else [results])]
        if not links:
            raise InputError("Give at least one result, field or transform.")
        for link in links:
            if link.failure and not force:
                raise InputError(f"Cannot use {link.name}: it failed, as {link.failure}. --force uses it anyway.")
        for first, second in pairwise(links):
            if not force and (doubt := second.doubt(first.target, f"the scan that {first.name} leads to")):
                way_out = f"Check the order, write {INVERSE}PATH to reverse one result, or add --force"
                raise InputError(f"Cannot chain these results: {doubt}. {way_out}.")
        return cls(tuple(links)).reversed() if inverse else cls(tuple(links))

    @property
    def source(self) -> ScanRecord:
        """The scan that things are carried from."""
        return self.links[0].source

    @property
    def target(self) -> ScanRecord:
        """The scan that things are carried to."""
        return self.links[-1].target

    def with_scans(self, fixed: Image | None = None, moving: Image | None = None) -> "Carrier":
        """Told the scans at the ends of a chain that runs from moving to fixed. Bare fields do not record them."""
        links = list(self.links)
        for end, scan, side in ((0, moving, "moving"), (-1, fixed, "fixed")):
            if scan is not None:
                own = "fixed" if (side == "fixed") != links[end].inverse else "moving"
                recorded = getattr(links[end], own)
                known, series = recorded_grid(recorded), (recorded.get("series_uid"), scan.source.get("series_uid"))
                if known and not same_voxels(known, scan.grid):
                    raise InputError(
                        f"Cannot use {scan.name}: it is not on the {own} scan's grid of {links[end].name}."
                    )
                if all(series) and series[0] != series[1]:  # The phases of a 4D-CT share their grid.
                    raise InputError(f"Cannot use {scan.name}: it is not the {own} DICOM series of {links[end].name}.")
                record: dict[str, Any] = {own: described(scan)}
                links[end] = replace(links[end], **record)
        return Carrier(tuple(links))

    def files(self) -> list[Path]:
        """Those of the results, fields and scans, which no output may replace."""
        paths = [Path(link.name).expanduser() for link in self.links]
        scans = [Path(scan["path"]) for link in self.links for scan in (link.fixed, link.moving) if "path" in scan]
        return [*paths, *(path / name for path in paths if path.is_dir() for name in FILES), *scans]

    def reversed(self) -> "Carrier":
        return Carrier(tuple(link.reversed() for link in reversed(self.links)))

    def target_grid(self, start: Grid | None = None) -> Grid:
        """The target scan's grid. If that is unknown: a field's grid, or else `start`, grown to where it lands."""
        if grid := recorded_grid(self.target):
            return grid
        for count, link in reversed(list(enumerate(self.links))):
            if isinstance(link.transform, Field):
                rest = self.links[count if link.inverse else count + 1 :]
                return Carrier(rest).landing_grid(link.transform.grid) if rest else link.transform.grid
        if start is None:
            raise InputError(f"Cannot use {self.links[-1].name} alone: a linear transform has no grid.")
        return self.landing_grid(start)

    def landing_grid(self, grid: Grid) -> Grid:
        """`grid`, shifted and resized by whole voxels so that it holds what it is carried to."""
        landed = np.round(grid.to_index(self.points(spread_points(grid))))
        shape = np.ptp(landed, axis=0) + 1
        if not shape.prod() <= MOST_VOXELS:
            raise InputError(f"Cannot use {self.links[-1].name}: it scatters the image too widely; name a grid.")
        return grid.reindexed(shape.astype(int), landed.min(0))

    def points(self, points_mm: ArrayLike) -> np.ndarray:
        """(..., 3) points of the source scan, in the target scan. Both are in LPS mm."""
        return self.traced(np.array(points_mm, np.float64))[0]

    def traced(self, points_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `points`, and which of them leave some field's grid on the way, so that their motion is unknown."""
        beyond = np.zeros(points_mm.shape[:-1], bool)
        for link in self.links:
            before, points_mm = points_mm, link.points(points_mm)
            if isinstance(link.transform, Field):
                beyond |= ~contains(link.transform.grid, before if link.inverse else points_mm)
        return points_mm, beyond

    def field(self, grid: Grid | None = None) -> Field:
        """The chain as one field on a grid in the target scan: target point + vector = source point."""
        grid = grid or self.target_grid()
        if not (self._last_field and self._last_field[0].grid.matches(grid)):
            self._last_field.clear()
            pulling = self.links[-1].pulling(grid, None)
            for link in reversed(self.links[:-1]):
                pulling = link.pulling(grid, pulling)
            self._last_field.append(pulling)
        return self._last_field[0]

    def image(self, image: Image, kind: Kind, grid: Grid | None = None, fill: float | None = None) -> Image:
        """An image of the source scan, on any grid, in the target scan. Labels and masks get smooth edges."""
        pulling = self.field(grid or self.target_grid(image.grid))
        return pulling.warp_labels(image, int(fill or 0)) if kind == "labels" else pulling.warp(image, kind, fill)


def _likeness(a: ScanRecord, b: ScanRecord) -> set[str]:
    """In which ways two records are known to describe one scan."""
    shared = {key for key in ("path", "series_uid", "frame_of_reference_uid") if a.get(key) and a[key] == b.get(key)}
    if "path" in shared and a.get("series") == b.get("series"):
        shared.add("volume")  # Both scans may come from one 4D file.
    first, second = recorded_grid(a), recorded_grid(b)
    return shared | ({"grid"} if first and second and same_voxels(first, second) else set())


def same_voxels(a: Grid, b: Grid) -> bool:
    """In any storage order, and to within what file formats round."""
    a, b = a.axial(), b.axial()
    return a.shape == b.shape and np.allclose(a.affine, b.affine, rtol=0, atol=0.01)
