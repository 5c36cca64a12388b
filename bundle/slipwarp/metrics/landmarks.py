"""Target registration error."""

import numpy as np

from slipwarp.geometry import Field, Grid


def landmark_errors_mm(
    field: Field, fixed_points: np.ndarray, moving_points: np.ndarray, snap_to: Grid | None = None
) -> np.ndarray:
    """The distance from each mapped fixed point to its partner.

    With `snap_to`, mapped points are first rounded to that grid's voxels, as DIR-Lab's tables do.
    """
    mapped = field.map_points(fixed_points)
    if snap_to is not None:
        mapped = snap_to.to_world(np.round(snap_to.to_index(mapped)))
    return np.linalg.norm(mapped - moving_points, axis=-1)
