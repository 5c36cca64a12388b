"""Whether a registration found the same anatomy in both scans, judged without ground truth."""

import torch
from torch import Tensor

from slipwarp.geometry import Grid
from slipwarp.geometry.resampling import resample
from slipwarp.inferers.motion import Motion
from slipwarp.inferers.prediction import known_voxels
from slipwarp.inferers.scan import Scan
from slipwarp.metrics import pattern_correlation

_LEAST_SHARED = 0.05
_LEAST_CORRELATION = 0.5
_LEAST_DICE = 0.6
_LEAST_ORGAN_ML = 50.0


def why_failed(motion: Motion, fixed: Scan, moving: Scan) -> str | None:
    """None if the scans' fine patterns match, as within a patient, or an organ does, as between patients."""
    field = motion.field(fixed.image.coarsened(4.0), fixed.lungs)
    grid, vectors = field.grid, field.vectors_mm
    shared = known_voxels(fixed, grid) * known_voxels(moving, grid, vectors)
    common_ml = (shared * fixed.body.rescaled(grid).values).sum() * _millilitres(grid)
    if common_ml < _LEAST_SHARED * min(
        scan.body.values.sum() * _millilitres(scan.body.grid) for scan in (fixed, moving)
    ):
        return "after alignment the scans barely overlap"
    if not (fixed.hounsfield and moving.hounsfield):
        return None  # Patterns and organs cannot be compared across modalities.
    correlation = pattern_correlation(field, fixed.image, moving.image, fixed.body)
    if correlation >= _LEAST_CORRELATION:
        return None
    first, second = _organs(fixed, grid, None), _organs(moving, grid, vectors)
    if first is not None and second is not None:
        both, sizes = ((maps * shared).sum((1, 2, 3)) for maps in (torch.minimum(first, second), first + second))
        if ((2 * both > _LEAST_DICE * sizes) & (both * _millilitres(grid) > _LEAST_ORGAN_ML)).any():
            return None
    return f"the scans seem to share no anatomy: no organ matches, and their correlation is only {correlation:.2f}"


def _millilitres(grid: Grid) -> float:
    return float(grid.spacing_mm.prod()) / 1000


def _organs(scan: Scan, grid: Grid, vectors_mm: Tensor | None) -> Tensor | None:
    if scan.maps is not None and scan.maps.values[:-2].any():
        return scan.maps.resampled(grid, vectors_mm)[:-2]
    return None if scan.lungs is None else resample(scan.lungs.values[None], scan.lungs.grid, grid, vectors_mm)
