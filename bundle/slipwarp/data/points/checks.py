"""Names the landmarks that cannot be right."""

import numpy as np

from slipwarp.data.points.landmarks import FRAMES, Landmarks
from slipwarp.errors import InputError
from slipwarp.geometry import Grid
from slipwarp.geometry.extent import contains

_MOST_NAMED = 5


def outside(landmarks: Landmarks, where: str, grid: Grid | None = None, beyond: np.ndarray | None = None) -> str | None:
    """Which points lie outside `grid`, or are marked in `beyond`, as a clause. None if there are none."""
    points, labels = landmarks.points_mm, landmarks.listing.labels
    if grid is not None:
        beyond = ~contains(grid, points)
    if beyond is None or not len(found := np.flatnonzero(beyond & landmarks.placed)):
        return None
    names = [f"{n + 1} ({labels[n]!r})" if labels[n] else str(n + 1) for n in found[:_MOST_NAMED]]
    listed = ", ".join(names) + f" and {len(found) - _MOST_NAMED} more" * (len(found) > _MOST_NAMED)
    subject = f"point {listed} of {len(points)} lies" if len(found) == 1 else f"points {listed} of {len(points)} lie"
    clause = f"read as {FRAMES[landmarks.frame]}, {subject} outside {where}"
    other = {"lps": "RAS", "ras": "LPS"}.get(landmarks.frame)
    if other and grid is not None and contains(grid, points[landmarks.placed] * [-1, -1, 1]).all():
        clause += f"; as {other} all would lie inside"
    return clause


def paired(fixed: Landmarks, moving: Landmarks) -> np.ndarray:
    """Which rows are placed in both files. Files whose rows cannot correspond are refused."""
    if len(fixed.points_mm) != len(moving.points_mm):
        raise InputError(
            f"{fixed.path} has {len(fixed.points_mm)} points and {moving.path} has {len(moving.points_mm)}; "
            "they must correspond row by row."
        )
    ours, theirs = fixed.listing.labels, moving.listing.labels
    if ours != theirs and sorted(ours) == sorted(theirs):
        row = next(n for n, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a != b)
        raise InputError(
            f"Point {row + 1} is {ours[row]!r} in {fixed.path} and {theirs[row]!r} in {moving.path}; sort them alike."
        )
    if not (both := fixed.placed & moving.placed).any():
        raise InputError(f"No point is placed in both {fixed.path} and {moving.path}.")
    return both
