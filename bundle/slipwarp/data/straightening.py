"""Puts slices that a gantry tilt has sheared, or that lie unevenly, on a grid with perpendicular axes."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import polar

from slipwarp.geometry import Grid
from slipwarp.headers import check_size

_MOST_SHEAR = 2e-3
_LONGEST_GAP_MM = 10.0  # Or one missing slice, if that leaves more.
_MOST_LABELS = 256


@dataclass(frozen=True)
class Straightening:
    """From slices along the last axis to `grid`.

    Attributes:
        places: (slices, 3), where each slice's first voxel lies on `grid`, or None if the slices are its own.
        reason: why they are not.
    """

    grid: Grid
    places: np.ndarray | None = None
    reason: str = ""

    @classmethod
    def of(cls, size: tuple[int, ...], pixel_edges_mm: np.ndarray, origins_mm: np.ndarray) -> "Straightening":
        """For slices in order, with the two edges of a pixel as the rows of `pixel_edges_mm`.

        The planes keep their tilt. Each moves within itself, on a grid that is widened so that no voxel is lost.
        """
        normal = np.cross(*pixel_edges_mm)
        normal *= np.sign(normal @ (origins_mm[-1] - origins_mm[0])) / np.linalg.norm(normal)
        x, y, heights = np.linalg.solve(np.c_[pixel_edges_mm.T, normal], (origins_mm - origins_mm[0]).T)
        drift_mm = np.linalg.norm(np.c_[x, y] @ pixel_edges_mm, axis=1).max()
        gaps, count, reasons = np.diff(heights), len(heights), []
        if drift_mm > _MOST_SHEAR * heights[-1]:
            reasons.append(f"its slices are sheared by {np.degrees(np.arctan2(drift_mm, heights[-1])):.1f} degrees")
        else:
            x, y = 0 * x, 0 * y
        if np.abs(np.cumsum(gaps - gaps.mean())).max() > 0.1 * gaps.min():
            _check_gaps(gaps)
            reasons.append(f"its slices are {gaps.min():.3g} to {gaps.max():.3g} mm apart")
            count = round(heights[-1] / np.median(gaps[gaps < 1.4 * np.quantile(gaps, 0.1, method="lower")])) + 1
        else:
            heights = np.linspace(0, heights[-1], count)
        places = np.c_[x, y, heights * (count - 1) / heights[-1]].round(3)
        start, stop = np.floor(places.min(0)), np.ceil(places.max(0))
        affine = np.eye(4)
        affine[:3] = np.c_[pixel_edges_mm.T, normal * heights[-1] / (count - 1), origins_mm[0]]
        grid = squared_up(Grid((*size, count), affine).reindexed(stop - start + (*size, 1), start))
        check_size(grid.shape)
        return cls(grid, places - start if reasons else None, " and ".join(reasons))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Interpolated linearly, in the values' own type. New corners get the lowest value; labels never blend."""
        if self.places is None:
            return values
        nearest, fill = _may_be_labels(values), values.min()
        places = self.places.round() if nearest else self.places
        result = np.empty(self.grid.shape, values.dtype, order="F")
        for k, at in enumerate(np.interp(range(result.shape[2]), self.places[:, 2], range(len(places)))):
            plane = np.full(np.add(result.shape[:2], 1), fill, np.float64 if nearest else np.float32, order="F")
            for index, share in _neighbours(round(at) if nearest else at):
                signal = values[:, :, index].astype(plane.dtype) - fill
                for i, along_x in _neighbours(places[index, 0]):
                    for j, along_y in _neighbours(places[index, 1]):
                        plane[i : i + values.shape[0], j : j + values.shape[1]] += share * along_x * along_y * signal
            result[:, :, k] = plane[:-1, :-1] if values.dtype.kind == "f" else plane[:-1, :-1].round()
        return result


def straightened(values: np.ndarray, grid: Grid) -> tuple[np.ndarray, Grid, str]:
    """A volume whose header may be sheared, as converters write a gantry tilt; and why it was resampled, if it was."""
    cosines = _cosines(grid)
    across = [axis for axis in range(3) if cosines[axis - 1, axis - 2] <= _MOST_SHEAR]
    if cosines.max() <= _MOST_SHEAR or not across:
        return values, squared_up(grid), ""
    axis = max(across, key=lambda axis: abs(grid.direction[2, axis]))
    order = [*(other for other in range(3) if other != axis), axis]
    grid, back = grid.permuted(order), np.argsort(order).tolist()
    origins = grid.to_world(np.arange(grid.shape[2])[:, None] * [0, 0, 1])
    plan = Straightening.of(grid.shape[:2], grid.voxel_edges_mm.T[:2], origins)
    return plan(values.transpose(order)).transpose(back), plan.grid.permuted(back), plan.reason


def squared_up(grid: Grid) -> Grid:
    """ITK only takes perpendicular axes, so rounding in the header is taken out and real shear refused."""
    shear = _cosines(grid).max()
    if shear > _MOST_SHEAR:
        raise ValueError(
            f"its axes are sheared by {np.degrees(np.arcsin(min(shear, 1))):.1f} degrees; resample it first"
        )
    return Grid.regular(grid.shape, grid.spacing_mm, grid.origin_mm, polar(grid.direction)[0]) if shear > 1e-6 else grid


def _cosines(grid: Grid) -> np.ndarray:
    return np.abs(grid.direction.T @ grid.direction - np.eye(3))


def _check_gaps(gaps: np.ndarray) -> None:
    """A few missing slices, or a protocol that changes its spacing, can be bridged. More would be made-up anatomy."""
    beside = np.maximum(np.r_[0, gaps[:-1]], np.r_[gaps[1:], 0])
    holes = np.flatnonzero(gaps > np.maximum(_LONGEST_GAP_MM + 0.01, 2.05 * beside))
    if len(holes):
        raise ValueError(f"{gaps[holes[0]]:.3g} mm of it are missing after slice {holes[0] + 1}; export it again")
    if np.count_nonzero(np.abs(np.diff(np.log(gaps))) > np.log(1.4)) > max(4, 0.2 * len(gaps)):
        raise ValueError(
            f"its slices are irregularly {gaps.min():.3g} to {gaps.max():.3g} mm apart, "
            "as when many are missing or two acquisitions are mixed; export it again"
        )


def _may_be_labels(values: np.ndarray) -> bool:
    return bool(values.min() >= 0) and len(np.unique(values[::3, ::3, ::2])) <= _MOST_LABELS


def _neighbours(place: float) -> list[tuple[int, float]]:
    """The one or two indices about a place, with their weights."""
    low, share = int(place), float(place % 1)
    return [(low, 1 - share), (low + 1, share)][: 1 + (share > 0)]
