"""Landmark error, from two files."""

import os

import numpy as np

from slipwarp.data.points import Landmarks, outside, paired
from slipwarp.data.stored import ScanRecord, described_grid, recorded_grid
from slipwarp.errors import InputError
from slipwarp.geometry import Field, Grid
from slipwarp.metrics import landmark_errors_mm


def landmark_figures(
    field: Field,
    fixed_points: str | os.PathLike[str],
    moving_points: str | os.PathLike[str],
    moving_grid: Grid | None = None,
    frame: str | None = None,
) -> dict[str, float]:
    """The errors' count, mean, spread and maximum, for a field on the fixed scan's grid."""
    scans = described_grid(field.grid), described_grid(moving_grid) if moving_grid else {}
    fixed, moving = (
        Landmarks.read(path, frame, scan) for path, scan in zip((fixed_points, moving_points), scans, strict=True)
    )
    return compare_landmarks(field, fixed, moving, scans[1])[0]


def compare_landmarks(
    field: Field, fixed: Landmarks, moving: Landmarks, moving_scan: ScanRecord, force: bool | None = None
) -> tuple[dict[str, float], list[str]]:
    """Also notes to show. Points outside a scan are refused, or with `force` named. None: the caller has none."""
    both, grid, notes = paired(fixed, moving), recorded_grid(moving_scan), []
    for landmarks, where, box in ((fixed, "the fixed scan's field", field.grid), (moving, "the moving scan", grid)):
        if clause := outside(landmarks, where, box):
            if not force:
                way_out = "Check --frame" + ", or add --force" * (force is not None)
                raise InputError(f"Cannot use {landmarks.path}: {clause}. {way_out}.")
            notes.append(f"In {landmarks.path}, {clause}.")
    if not both.all():
        notes.append(
            f"{np.count_nonzero(~both)} of the {len(both)} points are not placed in both files, and are left out."
        )
    start, end = fixed.points_mm[both], moving.points_mm[both]
    errors = landmark_errors_mm(field, start, end)
    figures = {
        "tre_before_mm": np.linalg.norm(end - start, axis=1).mean(),
        "tre_mm": errors.mean(),
        "tre_sd_mm": errors.std(),
        "tre_p95_mm": np.percentile(errors, 95),
        "tre_max_mm": errors.max(),
    }
    wall = next((marks[both] for marks in (fixed.wall, moving.wall) if marks is not None and marks[both].any()), None)
    if wall is not None:
        figures["tre_wall_mm"] = errors[wall].mean()
    if grid is not None and moving.frame.startswith("index"):
        figures["tre_snapped_mm"] = landmark_errors_mm(field, start, end, snap_to=grid).mean()
    return {"landmarks": len(errors)} | {name: float(value) for name, value in figures.items()}, notes
