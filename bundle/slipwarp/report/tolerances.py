"""The measures of AAPM TG-132 (Brock et al., Med Phys 44:e43, table III), each beside its tolerance."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

_LEAST_DICE = 0.8


@dataclass(frozen=True)
class Measured:
    """What needs more than the two scans. `structures` holds each one's Dice from 0 to 1 and mean distance in mm."""

    landmark_errors_mm: np.ndarray | None = None
    structures: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    round_trip_mm: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Row:
    """`status` is "within", "outside", "judge" where there is no fixed limit, or "missing"."""

    measure: str
    subject: str
    result: str
    tolerance: str
    status: str


def tg132_rows(quality: Mapping[str, float], measured: Measured, voxel_mm: float) -> list[Row]:
    voxel = f"≤ {voxel_mm:.1f} mm (one voxel)"
    return [
        _landmarks(measured.landmark_errors_mm, voxel_mm, voxel),
        *_structures(measured.structures, voxel_mm, voxel),
        *_jacobian(quality),
        _consistency(measured.round_trip_mm, voxel_mm, voxel),
    ]


def _status(within: bool) -> str:
    return "within" if within else "outside"


def _landmarks(errors: np.ndarray | None, voxel_mm: float, tolerance: str) -> Row:
    name = "Target registration error"
    if errors is None:
        return Row(name, "", "Needs landmarks in both scans", tolerance, "missing")
    result = (
        f"mean {errors.mean():.2f} mm, largest {errors.max():.2f} mm; {(errors > voxel_mm).sum()} over the tolerance"
    )
    return Row(name, f"Mean of {len(errors)} landmarks", result, tolerance, _status(errors.mean() <= voxel_mm))


def _structures(structures: Mapping[str, tuple[float, float]], voxel_mm: float, voxel: str) -> list[Row]:
    distance, dice, uncertain = "Mean distance to agreement", "Dice similarity coefficient", "≥ 0.80 to 0.90, by volume"
    if not structures:
        need = "Needs labels of both scans"
        return [Row(distance, "", need, voxel, "missing"), Row(dice, "", need, uncertain, "missing")]
    return [
        *(
            Row(distance, name, f"{mm:.2f} mm" if np.isfinite(mm) else "out of view", voxel, _status(mm <= voxel_mm))
            for name, (_, mm) in structures.items()
        ),
        *(
            Row(dice, name, f"{overlap:.3f}", uncertain, _status(overlap >= _LEAST_DICE))
            for name, (overlap, _) in structures.items()
        ),
    ]


def _jacobian(quality: Mapping[str, float]) -> list[Row]:
    name, folding, everywhere = "Jacobian determinant", quality["folding_off_wall_pct"], quality["folding_pct"]
    result = f"{folding:g} % of the body"
    if everywhere > folding:
        result = f"{folding:g} % off the pleura; {everywhere:g} % with it, where slips count too"
    span = f"{quality['jacobian_p1']:.2f} to {quality['jacobian_p99']:.2f}"
    return [
        Row(name, "Not positive", result, "0 %", _status(folding == 0)),
        Row(name, "Percentiles 1 to 99", span, "As clinically expected", "judge"),
    ]


def _consistency(round_trip_mm: Mapping[str, float], voxel_mm: float, tolerance: str) -> Row:
    name = "Inverse consistency"
    if not round_trip_mm:
        return Row(name, "", "Needs a registration of the swapped scans", tolerance, "missing")
    result = "mean {mean:.2f} mm, 95th percentile {p95:.2f} mm, largest {max:.2f} mm".format_map(round_trip_mm)
    return Row(name, "Mean over the body", result, tolerance, _status(round_trip_mm["mean"] <= voxel_mm))
