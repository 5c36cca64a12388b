"""A structure as a function of space, which is positive inside it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg import null_space
from torch import Tensor

from slipwarp.geometry import Field, Grid, Image
from slipwarp.geometry.resampling import look_up
from slipwarp.radiotherapy.distances import area, signed_distance

_SAME_PLANE_MM = 0.2
_THICKEST_SLICE_MM = 10.01
_MARGIN = 3  # Pixels around the contours.
_TIE_MM = 0.01  # After a shift of exactly half a slice, one end of a structure stays and the other goes.


@dataclass(frozen=True, eq=False)
class Solid:
    """Planes of (Z, X, Y) `depths_mm` below the outline, which are interpolated so that shapes blend.

    `frame` takes LPS mm to (height in mm, row, column). `runs_mm` holds the lower and upper end of each
    stretch of planes without a gap, and `pixel_mm` is fine enough to show the outline.
    """

    depths_mm: Tensor
    frame: np.ndarray
    heights_mm: np.ndarray
    runs_mm: np.ndarray
    pixel_mm: float

    @classmethod
    def from_contours(cls, contours: Sequence[np.ndarray], scan: Grid, on_its_slices: bool, xor: bool) -> "Solid":
        """From (N, 3) closed contours in LPS mm. `on_its_slices` says that they were drawn on `scan` itself."""
        normal, slice_mm = _normal(contours, scan)
        axes = np.vstack([normal, null_space(normal[None]).T])
        local = [contour @ axes.T for contour in contours]
        if max(np.ptp(contour[:, 0]) for contour in local) > _SAME_PLANE_MM:
            raise ValueError("its closed contours do not lie on parallel planes")
        local.sort(key=lambda contour: contour[:, 0].mean())
        levels = np.array([contour[:, 0].mean() for contour in local])
        starts = np.flatnonzero(np.diff(levels, prepend=-np.inf) > _SAME_PLANE_MM)
        points = np.concatenate(local)[:, 1:]
        extent = np.ptp(points, axis=0)
        pixel = max(np.clip(extent.max() / 128, 0.25, 1), extent.max() / 1024)
        corner, shape = points.min(0) - _MARGIN * pixel, tuple((extent / pixel).astype(int) + 2 * _MARGIN + 2)
        flat = [(contour[:, 1:] - corner) / pixel for contour in local]
        runs, thickness = _runs(levels[starts], slice_mm, on_its_slices)
        # Shapes blend over a slice's thickness, but less in thin structures, which a distant outline would erase.
        girth = sum(abs(area(c)) for c in flat) / sum(np.linalg.norm(c - np.roll(c, 1, 0), axis=1).sum() for c in flat)
        reach = float(np.clip(min(thickness / pixel, girth / 2), 1.5, 12))
        depths = np.empty((len(starts), *shape), np.float32)
        for plane, start, stop in zip(depths, starts, [*starts[1:], None], strict=True):
            plane[:] = signed_distance(flat[start:stop], shape, reach, xor) * pixel
        frame = np.c_[axes, [0, *-corner]] / [[1], [pixel], [pixel]]
        return cls(torch.from_numpy(depths), frame, levels[starts], runs, pixel)

    @classmethod
    def from_mask(cls, mask: Image) -> "Solid":
        mask = mask.axial()
        spacing = mask.grid.spacing_mm
        depths = torch.nn.functional.pad(mask.values.float(), (1, 1, 1, 1)).sub(0.5).mul(spacing[1:].min())
        frame = np.linalg.inv(mask.grid.reindexed((1, 1, 1), (0, -1, -1)).affine)[:3] * [[spacing[0]], [1], [1]]
        heights = np.arange(len(depths)) * spacing[0]
        return cls(depths, frame, heights, _runs(heights, spacing[0], True)[0], spacing[1:].min() / 2)

    def pulled(self, pull: Field, grid: Grid) -> np.ndarray:
        """At each voxel of `grid`, the depth of the point that it pulls from."""
        grid = grid.permuted((2, 1, 0))  # Sampling is fastest along the last axis, which in a plane has one voxel.
        vectors = pull.resampled(grid).vectors_mm.cpu()
        frame = torch.from_numpy(self.frame).float()
        local = torch.einsum("ij,jxyz->ixyz", frame[:, :3], vectors + grid.coordinates_mm())
        local += frame[:, 3, None, None, None]
        heights, ends = local[0].numpy(), self.runs_mm.ravel()
        # Positive within runs and negative between them, and steep, so that it only cuts a run's ends off.
        slack = 10 * np.interp(heights, *_zigzag(ends))
        # A run's last plane holds up to its end, without blending into the next run.
        knots = np.r_[self.heights_mm, ends]
        planes = np.r_[range(len(self.heights_mm)), np.searchsorted(self.heights_mm, ends) - np.arange(len(ends)) % 2]
        heights[:] = np.interp(heights, np.sort(knots), planes[knots.argsort()])
        return np.minimum(look_up(self.depths_mm[None], local)[0].numpy(), slack).T


def _zigzag(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The corners of the signed distance to the runs' ends."""
    bounds = np.r_[ends[0] - 2e3, ends, ends[-1] + 2e3]
    return (bounds[1:] + bounds[:-1]) / 2, np.diff(bounds) / 2 * (-1) ** np.arange(1, len(bounds))


def _normal(contours: Sequence[np.ndarray], scan: Grid) -> tuple[np.ndarray, float]:
    """That of the contours' planes, and the scan's spacing along it."""
    spokes = np.concatenate([contour - contour.mean(0) for contour in contours])
    normal = np.linalg.eigh(spokes.T @ spokes)[1][:, 0]
    axis = np.abs(normal @ scan.direction).argmax()
    if np.abs(spokes @ scan.direction[:, axis]).max() < _SAME_PLANE_MM / 4:  # Coordinates are rounded.
        normal = scan.direction[:, axis]
    return normal * np.sign(normal[np.abs(normal).argmax()]), scan.spacing_mm[axis]


def _runs(heights: np.ndarray, slice_mm: float, on_its_slices: bool) -> tuple[np.ndarray, float]:
    """The ends of each stretch of neighbouring planes, half a slice beyond its last, and the slices' thickness."""
    gaps = np.diff(heights)
    joined = gaps < 1.5 * slice_mm
    if not on_its_slices:  # A gap that repeats is the spacing of the scan that they were drawn on.
        repeats = np.abs(np.diff(gaps, prepend=0, append=0)) < _SAME_PLANE_MM
        joined |= (repeats[1:] | repeats[:-1]) & (gaps < _THICKEST_SLICE_MM)
    thickness = float(np.median(gaps[joined])) if joined.any() else slice_mm
    halves = np.minimum(np.r_[np.inf, gaps, np.inf] * 0.49, thickness / 2)
    firsts, lasts = np.r_[True, ~joined], np.r_[~joined, True]
    return np.c_[(heights - halves[:-1])[firsts], (heights + halves[1:])[lasts]] + _TIE_MM, thickness
