"""The measures of AAPM TG-132 (Brock et al., Med Phys 44:e43, table III), each beside its tolerance."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

Figures = Mapping[str, float]
_LEAST_DICE = 0.8


@dataclass(frozen=True)
class Measured:
    """What needs more than the two scans, as `landmark_figures`, `structure_figures` and `inverse_consistency` give."""

    landmarks: Figures = field(default_factory=dict)
    structures: Mapping[str, Figures] = field(default_factory=dict)
    consistency: Figures = field(default_factory=dict)


@dataclass(frozen=True)
class Row:
    """`status` is "within", "outside", "judge" where there is no fixed limit, or "missing"."""

    measure: str
    subject: str
    result: str
    tolerance: str
    status: str


def tg132_rows(quality: Figures, measured: Measured, voxel_mm: float) -> list[Row]:
    return [
        _distances("Target registration error", "Landmarks", "tre", measured.landmarks, voxel_mm),
        *_structures(measured.structures, voxel_mm),
        *_jacobian(quality),
        _distances("Inverse consistency", "Its own inverse", "round_trip", quality, voxel_mm),
        _distances("Inverse consistency", "Swapped scans", "inverse_consistency", measured.consistency, voxel_mm),
    ]


def _status(within: bool) -> str:
    return "within" if within else "outside"


def _one_voxel(voxel_mm: float) -> str:
    return f"mean ≤ {voxel_mm:.1f} mm (one voxel)"


def _distances(measure: str, subject: str, key: str, figures: Figures, voxel_mm: float) -> Row:
    mean = figures.get(f"{key}_mm", figures.get(f"{key}_mean_mm"))
    if mean is None:
        needs = {"tre": "Needs landmarks in both scans", "inverse_consistency": "Needs the reverse registration"}
        return Row(measure, subject, needs.get(key, "The body is too small"), _one_voxel(voxel_mm), "missing")
    result = (
        f"mean {mean:.2f}, 95th percentile {figures[f'{key}_p95_mm']:.2f}, largest {figures[f'{key}_max_mm']:.2f} mm"
    )
    if "landmarks" in figures:
        subject = f"{figures['landmarks']:.0f} landmarks"
    return Row(measure, subject, result, _one_voxel(voxel_mm), _status(mean <= voxel_mm))


def _structures(structures: Mapping[str, Figures], voxel_mm: float) -> Iterator[Row]:
    distance, dice, by_volume = "Mean distance to agreement", "Dice similarity coefficient", "≥ 0.80 to 0.90, by volume"
    structures = {f"Label {name}" if name.isdigit() else name: figures for name, figures in structures.items()}
    if not structures:
        for measure, tolerance in (distance, _one_voxel(voxel_mm)), (dice, by_volume):
            yield Row(measure, "Structures", "Needs labels of both scans", tolerance, "missing")
    for name, figures in structures.items():
        mm = figures.get("msd_mm")
        result = "carried out of view" if mm is None else f"{mm:.2f} mm"
        yield Row(distance, name, result, _one_voxel(voxel_mm), _status(mm is not None and mm <= voxel_mm))
    for name, figures in structures.items():
        overlap = figures["dice"] / 100
        yield Row(dice, name, f"{overlap:.3f}", by_volume, _status(overlap >= _LEAST_DICE))


def _jacobian(quality: Figures) -> Iterator[Row]:
    name, folding, everywhere = "Jacobian determinant", quality["folding_off_wall_pct"], quality["folding_pct"]
    result = f"{folding:g} % of the body"
    if everywhere > folding:
        result = f"{folding:g} % off the pleura; {everywhere:.2g} % with it, where slips count too"
    yield Row(name, "Not positive", result, "0 %", _status(folding == 0))
    span = f"{quality['jacobian_p1']:.2f} to {quality['jacobian_p99']:.2f}"
    yield Row(name, "Percentiles 1 to 99", span, "as clinically expected", "judge")
