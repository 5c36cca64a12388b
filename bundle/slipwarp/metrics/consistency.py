"""How far points end from where they began, after going to the moving scan and back."""

import numpy as np

from slipwarp.geometry import Field, Grid, Image
from slipwarp.geometry.extent import contains
from slipwarp.geometry.resampling import values_at

_MOST_POINTS = 100_000


def sample_points(grid: Grid, body: Image | None = None) -> np.ndarray:
    """Those of 100,000 random voxels that lie in `body`: (N, 3) in LPS mm, the same in any storage order."""
    grid = grid.axial()
    count = int(np.prod(grid.shape))
    chosen = np.sort(np.random.default_rng(0).choice(count, min(count, _MOST_POINTS), replace=False))
    points = grid.to_world(np.column_stack(np.unravel_index(chosen, grid.shape)))
    return points if body is None else points[values_at(body.values[None], body.grid, points)[:, 0] > 0.5]


def round_trip_mm(field: Field, points_mm: np.ndarray, backward: Field | None = None) -> np.ndarray:
    """For each of (..., 3) fixed points. The way back is `backward`, from moving to fixed, or else the inverse."""
    moved = field.map_points(points_mm)
    back = field.map_points(moved, inverse=True) if backward is None else backward.map_points(moved)
    return np.linalg.norm(back - points_mm, axis=-1)


def inverse_consistency(field: Field, backward: Field | None = None, body: Image | None = None) -> dict[str, float]:
    """The round trip's mean, 95th percentile and maximum, at up to 100,000 of the field's voxels within `body`.

    With `backward`, a registration of the swapped scans, this is TG-132's inverse consistency, over the points that
    land on its grid. Without, it shows only where the field is not one to one. Empty if no point qualifies.
    """
    points = sample_points(field.grid, body)
    if backward is not None:
        points = points[contains(backward.grid, field.map_points(points))]
    if not len(points):
        return {}
    errors = round_trip_mm(field, points, backward)
    figures = {"mean": errors.mean(), "p95": np.percentile(errors, 95), "max": errors.max()}
    name = "round_trip" if backward is None else "inverse_consistency"
    return {f"{name}_{figure}_mm": float(value) for figure, value in figures.items()}
