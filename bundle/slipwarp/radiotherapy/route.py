"""The way from the scan that a radiotherapy file lies on to the scan that it is carried to."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydicom.dataset import Dataset
from pydicom.uid import generate_uid

from slipwarp.data.dicom_objects import DicomScan
from slipwarp.data.stored import recorded_grid
from slipwarp.errors import InputError
from slipwarp.geometry import Field, Grid, Image

_FRAME, _SERIES = "frame_of_reference_uid", "series_uid"


@dataclass(frozen=True)
class Route:
    """`pull` gives the field on the destination's grid, and `push_points` takes (N, 3) points the opposite way.

    `source` and `target` describe the two scans, as `StoredResult.source` does. `check_side` refuses an image that
    seems to lie on the destination.
    """

    pull: Callable[[], Field]
    push_points: Callable[[np.ndarray], np.ndarray]
    source: Mapping[str, Any]
    target: Mapping[str, Any]
    check_side: Callable[[Image], None] | None = None

    @cached_property
    def field(self) -> Field:
        return self.pull().to("cpu")

    @cached_property
    def scan(self) -> DicomScan | None:
        """The destination, if it is DICOM."""
        way_out = "give its new place with --fixed, or after --inverse with --moving"
        return DicomScan.find(self.target, way_out) if self.target.get(_FRAME) else None

    @property
    def source_grid(self) -> Grid:
        return recorded_grid(self.source) or self.field.grid

    def destination(self, original: Dataset) -> DicomScan:
        """The patient, study and frame of reference for the carried file.

        A destination that is not DICOM gets a frame of its own, the same for every file of that study.
        """
        if self.scan:
            return self.scan
        scan = Dataset()
        scan.update({tag: original[tag] for tag in original.keys() if tag.group <= 0x0020})  # noqa: SIM118
        scan.StudyInstanceUID = original.get("StudyInstanceUID") or generate_uid(None)
        place = scan.StudyInstanceUID, self.target.get("path"), self.field.grid.affine.round(2).tolist()
        scan.FrameOfReferenceUID = generate_uid(entropy_srcs=[str(place)])
        return DicomScan(scan)

    def check_start(self, name: str | Path, frames: Collection[str], series: Collection[str] = ()) -> list[str]:
        """Refuse a file that does not lie on the source scan. Says what could not be checked."""
        start, end = self.source.get(_FRAME), self.target.get(_FRAME)
        scan = self.source.get("path", "the scan that it is carried from")
        if len(frames) > 1:
            raise InputError(f"Cannot use {name}: its structures lie in {len(frames)} frames of reference.")
        on_target = self.target.get(_SERIES) in series and self.source.get(_SERIES) not in series
        if on_target or (start and start not in frames and end in frames):
            raise InputError(
                f"Cannot use {name}: by its {'series' if on_target else 'frame of reference'} it already lies on "
                f"{self.target.get('path', 'the destination')}, not on {scan}; add or drop --inverse."
            )
        if not start:
            return [f"The frame of reference of {name} is unchecked, as the result records none for {scan}."]
        if start not in frames:
            raise InputError(
                f"Cannot use {name}: its frame of reference is {next(iter(frames), 'missing')}, "
                f"and that of {scan} is {start}. Register the scan that it was made on."
            )
        if start == end and (self.source.get(_SERIES) not in series or self.target.get(_SERIES) in series):
            return [f"Both scans share the frame of reference of {name}; it is taken to lie on {scan}."]
        return []

    def check_end(self, name: str | Path, frame: str | None) -> None:
        """Refuse a file that does not lie on the destination."""
        if (end := self.target.get(_FRAME)) and frame != end:
            raise InputError(
                f"Cannot add {name}: its frame of reference is {frame or 'missing'}, and that of "
                f"{self.target.get('path', 'the destination')} is {end}. Carry it there first."
            )

    def was_drawn_on_source(self, series: Collection[str]) -> bool:
        """And so on the slices of `source_grid`."""
        return self.source.get(_SERIES) in series and "resampled" not in self.source
