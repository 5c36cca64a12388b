"""A landmark file in LPS millimetres, whatever its format and frame."""

import codecs
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from slipwarp.data.images import naming
from slipwarp.data.points.listing import Listing
from slipwarp.data.points.slicer import parse_fcsv, parse_markups
from slipwarp.data.points.tables import parse_table
from slipwarp.data.points.transformix import is_output_points, parse_output_points
from slipwarp.data.stored import ScanRecord, recorded_grid
from slipwarp.errors import InputError
from slipwarp.geometry import RAS_TO_LPS, Grid

SUFFIXES = (".csv", ".tsv", ".txt", ".pts", ".fcsv", ".json", ".xyz")
FRAMES = {
    "lps": "LPS mm",
    "ras": "RAS mm",
    "index0": "voxel indices from 0",
    "index1": "voxel indices from 1",
    "index1_flipped": "voxel indices from 1, with the slices in reverse",
}
_VOXEL_WORDS = {"voxel", "voxels", "vox", "vx", "pixel", "pixels", "px", "index", "indices", "idx", "ijk"}
_OTHER_FRAMES = {"cm", "m", "um", "µm", "inch", "inches", "lpi", "las", "lai", "rai", "rps", "rpi", "iec"}
_INDEX_WAY_OUT = "--frame index0 (as in Learn2Reg) or index1 (as in DIR-Lab)"
_FEWEST_WHOLE_POINTS = 5  # So many points in whole millimetres are unlikely.
_LARGEST_BYTES = 2**26


@dataclass(frozen=True, eq=False)
class Landmarks:
    """`points_mm` is (N, 3) in LPS, and NaN where a Slicer file lists a point without placing it."""

    path: Path
    points_mm: np.ndarray
    frame: str
    listing: Listing
    has_byte_order_mark: bool

    @classmethod
    def read(
        cls, path: str | os.PathLike[str], frame: str | None = None, scan: ScanRecord | None = None
    ) -> "Landmarks":
        """`frame` is one of `FRAMES`, for a file that states none. Voxel indices are those of `scan`."""
        if frame is not None and (frame := str(frame).lower()) not in FRAMES:
            raise InputError(f"Cannot use the frame {frame!r}: choose from {', '.join(FRAMES)}.")
        path = Path(path).expanduser()
        with naming(str(path)):
            listing, marked = _parse(path)
            frame = _settled_frame(listing, frame, recorded_grid(scan or {}))
            return cls(path, _frame_grid(frame, scan or {}).to_world(listing.coordinates), frame, listing, marked)

    @property
    def placed(self) -> np.ndarray:
        return ~np.isnan(self.points_mm).any(1)

    @property
    def wall(self) -> np.ndarray | None:
        return _wall(self.listing)

    def text_with(self, points_mm: np.ndarray, scan: ScanRecord) -> str:
        """This file with other points, in its own frame. Voxel indices are those of `scan`."""
        with naming(str(self.path)):
            text = self.listing.text_with(_frame_grid(self.frame, scan).to_index(points_mm))
        return "\N{BYTE ORDER MARK}" * self.has_byte_order_mark + text


def read_points(path: str | os.PathLike[str], grid: Grid | None = None, first_index: int = 0) -> np.ndarray:
    """A dataset's points: (N, 3) in LPS mm. The file holds mm or, with `grid`, its indices from `first_index`."""
    with naming(str(path)):
        listing = _parse(Path(path))[0]
        points, words = listing.coordinates, listing.words
        if (unplaced := np.flatnonzero(np.isnan(points).any(1))).size:
            raise ValueError(f"point {unplaced[0] + 1} has no position")
        if grid is not None:
            if stated := words & {"mm", "lps", "ras"}:
                raise ValueError(f"it says '{min(stated)}', and this dataset's points are voxel indices")
            return grid.to_world(points - first_index)
        if stated := words & _VOXEL_WORDS:
            raise ValueError(f"it says '{min(stated)}'; convert the voxel indices to LPS millimetres")
        if "unstated" in words:
            raise ValueError("it does not say LPS or RAS; save it again in 3D Slicer")
        return points * [-1, -1, 1] if "ras" in words else points


def read_wall(path: str | os.PathLike[str]) -> np.ndarray | None:
    """(N,) booleans: which rows say "wall" in a further column. None if there is no such column."""
    with naming(str(path)):
        return _wall(_parse(Path(path))[0])


def _wall(listing: Listing) -> np.ndarray | None:
    notes = listing.notes
    return np.array(["wall" in map(str.lower, cells) for cells in notes]) if any(map(any, notes)) else None


def _parse(path: Path) -> tuple[Listing, bool]:
    """Also whether the file starts with a byte-order mark."""
    if not path.is_file():
        raise ValueError("there is no such file")
    if path.stat().st_size > _LARGEST_BYTES:
        raise ValueError(f"it is over {_LARGEST_BYTES >> 20} MiB, the limit for a landmark file")
    content = path.read_bytes()
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError("it is not UTF-8 text; save it as CSV UTF-8") from error
    parse = {".json": parse_markups, ".fcsv": parse_fcsv}.get(path.suffix.lower())
    listing = (parse or (parse_output_points if is_output_points(text) else parse_table))(text)
    if other := listing.words & _OTHER_FRAMES:
        raise ValueError(f"it says '{min(other)}'; give the points in LPS or RAS millimetres")
    if {"lps", "ras"} <= listing.words:
        raise ValueError("it says both LPS and RAS; leave the one that is true")
    return listing, content.startswith(codecs.BOM_UTF8)


def _settled_frame(listing: Listing, given: str | None, grid: Grid | None) -> str:
    words = listing.words
    voxels, millimetres = words & _VOXEL_WORDS, words & {"mm", "lps", "ras"}
    stated = min(words & FRAMES.keys(), default=None)
    if voxels and millimetres:
        raise ValueError(f"it says both '{min(voxels)}' and '{min(millimetres)}'; leave the one that is true")
    if given is not None:
        against = millimetres if given.startswith("index") else voxels
        if against or stated not in (None, given):
            raise ValueError(f"it says '{stated or min(against)}', which contradicts --frame {given}")
        return given
    if stated:
        return stated
    if voxels:
        raise ValueError(f"it says '{min(voxels)}', but not where the count starts; add {_INDEX_WAY_OUT}")
    if "unstated" in words:
        raise ValueError("it does not state its CoordinateSystem; add --frame ras, as in old Slicer files, or lps")
    if not millimetres and _may_be_indices(listing, grid):
        raise ValueError(f"its points could be millimetres or voxel indices; add --frame lps, or {_INDEX_WAY_OUT}")
    return "lps"


def _may_be_indices(listing: Listing, grid: Grid | None) -> bool:
    """A plain table is LPS mm. But Learn2Reg's and DIR-Lab's look plain too, and hold indices."""
    values = listing.coordinates
    whole = len(values) >= _FEWEST_WHOLE_POINTS and not (values % 1).any()
    if values.min() < 0 or (listing.names_axes and not whole):
        return False
    if grid is None:
        return whole
    return bool((values <= grid.shape).all() and (whole or not np.allclose(grid.to_world(values), values, atol=0.01)))


def _frame_grid(frame: str, scan: ScanRecord) -> Grid:
    """The grid whose indices are this frame's coordinates."""
    if not frame.startswith("index"):
        return Grid((1, 1, 1), RAS_TO_LPS if frame == "ras" else np.eye(4))
    if "resampled" in scan:
        raise ValueError(f"voxel indices do not fit a scan that was resampled as {scan['resampled']}; use millimetres")
    if (grid := recorded_grid(scan)) is None:
        raise ValueError("its points are voxel indices, and a scan's grid is unknown; name it with --fixed or --moving")
    if frame == "index1_flipped":
        return grid.reindexed(grid.shape, (-1, -1, grid.shape[2]), (1, 1, -1))
    return grid.reindexed(grid.shape, -1 if frame == "index1" else 0)
