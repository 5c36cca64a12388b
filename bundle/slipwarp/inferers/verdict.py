"""Whether a field can be right, judged without ground truth. docs/registration.md gives each limit's reason."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from slipwarp.geometry import Field, Grid, Image
from slipwarp.geometry.resampling import resample
from slipwarp.inferers.prediction import known_voxels
from slipwarp.inferers.scan import Scan
from slipwarp.metrics import jacobian_figures, pattern_correlation
from slipwarp.metrics.agreement import shared_information
from slipwarp.metrics.folding import EXTREME_FACTOR

_SPACING_MM = 4.0
_LEAST_OVERLAP_PCT, _SLIVER_PCT = 5.0, 15.0
# Refinement can bend unrelated regions into a correlation of 0.5, but not into matching tissues as well.
_CERTAIN_CORRELATION, _LEAST_CORRELATION, _LEAST_CONE_BEAM_CORRELATION = 0.65, 0.3, 0.2
_LEAST_INFORMATION, _TRACE_OF_INFORMATION = 0.2, 0.05
_MATCHING_DICE, _MISSING_DICE = 0.6, 0.3
_ORGAN_ML, _LARGE_ORGAN_ML = 50.0, 750.0
_MOST_FOLDING_PCT, _MOST_UNREFINED_FOLDING_PCT = 2.0, 5.0
_MOST_EXTREME_PCT = 20.0
_MOST_DISTORTION = 2.5


@dataclass(frozen=True)
class Check:
    """`passed` is None where the check does not apply. `finding` is a clause that says what was seen."""

    passed: bool | None
    finding: str


@dataclass(frozen=True)
class Verdict:
    figures: dict[str, float]
    checks: dict[str, Check]

    @property
    def failure(self) -> str | None:
        """The findings of the checks that failed."""
        return "; ".join(check.finding for check in self.checks.values() if check.passed is False) or None


@dataclass(frozen=True)
class _Match:
    """How alike the scans are through one field. `organs` holds the Dice and mean volume in ml of those in view."""

    overlap_pct: float
    correlation: float
    information: float
    organs: list[tuple[float, float]]
    distortion: float


def self_check(field: Field, image: Image, fixed: Scan, moving: Scan, refined: bool = True) -> Verdict:
    """Judge any field on the grid of `image`, from which `fixed` was prepared.

    More is expected of a `refined` field, fitted to the whole images, than of a linear, predicted or masked one.
    """
    small = fixed.image.coarsened(_SPACING_MM), moving.image.coarsened(_SPACING_MM)
    fields = Field.from_affine(np.eye(4), small[0].grid), field.resampled(small[0].grid)
    before, after = (_match(each, fixed, moving, *small) for each in fields)
    jacobian = jacobian_figures(field, image, fixed.body, fixed.lungs)
    folding, extreme = jacobian["folding_off_wall_pct"], jacobian["extreme_volume_pct"]
    both_ct, overlaps = fixed.hounsfield and moving.hounsfield, after.overlap_pct >= _LEAST_OVERLAP_PCT
    skipped = Check(None, "too little overlap to compare the scans")
    checks = {
        "overlap": Check(
            overlaps,
            f"the scans {'overlap' if overlaps else 'barely overlap'} after alignment, "
            f"in {after.overlap_pct:.0f} % of the smaller body",
        ),
        "similarity": _similarity(before, after, both_ct) if overlaps else skipped,
        "anatomy": _anatomy(after, fixed, moving, refined) if overlaps else skipped,
        "folding": Check(
            folding <= (_MOST_FOLDING_PCT if refined else _MOST_UNREFINED_FOLDING_PCT),
            f"the field folds in {folding:.2f} % of the body, off the chest wall",
        ),
        "volume": Check(
            extreme <= _MOST_EXTREME_PCT,
            f"{extreme:.1f} % of the body shrinks or grows more than {EXTREME_FACTOR:g} times",
        ),
    }
    figures = {
        "overlap_pct": after.overlap_pct,
        "correlation_before": before.correlation,
        "correlation_after": after.correlation,
        "information_before": before.information,
        "information_after": after.information,
    }
    return Verdict(figures | jacobian, checks)


def _match(field: Field, fixed: Scan, moving: Scan, first: Image, second: Image) -> _Match:
    grid, vectors = field.grid, field.vectors_mm.nan_to_num(0, 0, 0).to(first.values.device)
    field = Field(vectors, grid)
    shared = known_voxels(fixed, grid) * known_voxels(moving, grid, vectors)
    body = shared * fixed.body.rescaled(grid).values
    smaller_ml = min(_millilitres(scan.body.values, scan.body.grid) for scan in (fixed, moving))
    organs = [
        (_millilitres(torch.minimum(a, b) * shared, grid) / mean_ml, mean_ml)
        for a, b in _organs(fixed, moving, field)
        if (mean_ml := _millilitres((a + b) * shared, grid) / 2) > _ORGAN_ML
    ]
    return _Match(
        min(100.0, 100 * _millilitres(body, grid) / smaller_ml),
        pattern_correlation(field, first, second, fixed.body),
        shared_information(first.values, field.warp(second).values, body),
        organs,
        _distortion(field, body),
    )


def _distortion(field: Field, body: Tensor) -> float:
    """The most over the least stretch of the field's best linear fit, within the body."""
    voxels = (body > 0.5).nonzero()
    voxels = voxels[:: len(voxels) // 2000 + 1]
    if len(voxels) < 100:
        return 1.0
    points = field.grid.to_world(voxels.cpu().numpy())
    vectors = field.vectors_mm[:, *voxels.T].T.cpu().numpy()
    slopes = np.linalg.lstsq(points - points.mean(0), vectors - vectors.mean(0), rcond=None)[0]
    return float(np.linalg.cond(np.eye(3) + slopes))


def _similarity(before: _Match, after: _Match, both_ct: bool) -> Check:
    """Scans that began aligned can gain nothing, so only the loss of half of a real likeness fails."""
    name, start, end, least = (
        ("correlation", before.correlation, after.correlation, _LEAST_CORRELATION)
        if both_ct
        else ("mutual information", before.information, after.information, _TRACE_OF_INFORMATION)
    )
    lost = before.overlap_pct > after.overlap_pct / 2 and start > least and end < start / 2
    return Check(not lost, f"their {name} {'fell' if lost else 'went'} from {start:.2f} to {end:.2f}")


def _anatomy(match: _Match, fixed: Scan, moving: Scan, refined: bool) -> Check:
    if match.distortion > _MOST_DISTORTION:
        stretch = f"{match.distortion:.1f} times as much one way as another"
        return Check(False, f"the scans seem to share no anatomy: the field stretches the whole body {stretch}")
    if not (fixed.hounsfield and moving.hounsfield):
        return Check(None, "anatomy is compared between two CT scans only")
    if match.correlation >= _CERTAIN_CORRELATION:
        return Check(True, "the scans' fine patterns match")
    matching = sum(dice > _MATCHING_DICE for dice, _ in match.organs)
    same: bool | None
    if fixed.cone_beam or moving.cone_beam:  # Its values mislead both the organ maps and mutual information.
        same = match.correlation >= _LEAST_CONE_BEAM_CORRELATION if refined else None
    elif refined:
        # One organ is too little: a lung's apex can be bent onto its base.
        alike = match.information >= _LEAST_INFORMATION or matching >= 2
        same = alike and match.correlation >= _LEAST_CORRELATION and match.overlap_pct >= _SLIVER_PCT
    elif matching:
        same = True
    else:  # Here a good result may correlate poorly, so only organs that plainly miss each other count.
        telling = len(match.organs) >= 2 or any(ml > _LARGE_ORGAN_ML for _, ml in match.organs)
        same = False if telling and max(dice for dice, _ in match.organs) < _MISSING_DICE else None
    seen = f"correlation {match.correlation:.2f}, mutual information {match.information:.2f}"
    if same is None:
        return Check(None, f"too little to tell whether the anatomy matches ({seen})")
    if same:
        return Check(True, f"the scans' tissues or organs match ({seen})")
    return Check(False, f"the scans seem to share no anatomy, or the field does not align it ({seen})")


def _millilitres(mask: Tensor, grid: Grid) -> float:
    return mask.sum().item() * float(grid.spacing_mm.prod()) / 1000


def _organs(fixed: Scan, moving: Scan, field: Field) -> list[tuple[Tensor, Tensor]]:
    """Each organ's two maps on the field's grid: those that guided the registration, or else the lungs."""
    grid, vectors = field.grid, field.vectors_mm
    if fixed.maps and moving.maps and (fixed.maps.values[:-2].any() or moving.maps.values[:-2].any()):
        return list(zip(fixed.maps.resampled(grid)[:-2], moving.maps.resampled(grid, vectors)[:-2], strict=True))
    first, second = (
        resample(scan.lungs.values[None], scan.lungs.grid, grid, moved)[0] if scan.lungs else 0 * vectors[0]
        for scan, moved in ((fixed, None), (moving, vectors))
    )
    return [(first, second)]
