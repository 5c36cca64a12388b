"""A report for a result that is already on disk."""

import json
import os
from dataclasses import replace
from pathlib import Path

from slipwarp.anatomy import in_hounsfield
from slipwarp.data import ImageSource, read_field, read_image
from slipwarp.data.images import path_of
from slipwarp.data.labels import LabelValues
from slipwarp.data.outputs import check_writable, staged
from slipwarp.data.stored import RECORD, Side, StoredResult
from slipwarp.errors import InputError
from slipwarp.evaluation import landmark_figures, structure_figures
from slipwarp.geometry import Field, Grid, Image
from slipwarp.inferers.scan import Scan
from slipwarp.metrics import pattern_correlation
from slipwarp.metrics.consistency import inverse_consistency
from slipwarp.report.page import REPORT, SCAN_MM, STAGE_MM, render
from slipwarp.report.tolerances import Measured

PathLike = str | os.PathLike[str]
_MOST_DRIFT = 0.1


def write_report(
    result_dir: PathLike,
    *,
    fixed_points: PathLike | None = None,
    moving_points: PathLike | None = None,
    fixed_labels: ImageSource = None,
    moving_labels: ImageSource = None,
    frame: str | None = None,
    label_values: LabelValues = None,
    reverse: PathLike | None = None,
    title: str = "",
    fixed: ImageSource = None,
    moving: ImageSource = None,
) -> Path:
    """Write `report.html` into a result's folder, and return its path.

    Args:
        fixed_points, moving_points: landmark files, for the target registration error.
        fixed_labels, moving_labels: label maps, for Dice and the mean distance to agreement.
        frame, label_values: the landmarks' frame and the labels' names, as `evaluate` takes them.
        reverse: the result of registering the swapped scans, for inverse consistency.
        title: shown at the top.
        fixed, moving: the scans, if they have moved or were not read from files.
    """
    for kind, first, second in ("points", fixed_points, moving_points), ("labels", fixed_labels, moving_labels):
        if (first is None) != (second is None):
            raise InputError(f"Give both --fixed_{kind} and --moving_{kind}, or neither.")
    stored = StoredResult.open(result_dir)
    check_writable(stored.folder, [REPORT])
    scans = _scan(stored, "fixed", fixed), _scan(stored, "moving", moving)
    _check_scans(stored, *scans)
    field, measured = stored.field, Measured()
    if fixed_points is not None and moving_points is not None:
        landmarks = landmark_figures(field, fixed_points, moving_points, stored.grid("moving"), frame)
        measured = replace(measured, landmarks=landmarks)
    if fixed_labels is not None:
        structures = structure_figures(field, fixed_labels, moving_labels, label_values=label_values)
        measured = replace(measured, structures=structures)
    if reverse is not None:
        backward = _reverse_of(stored, StoredResult.open(reverse))
        measured = replace(measured, consistency=inverse_consistency(field, backward, scans[0].body))
    page = render(stored.record, field, *scans, _stages(stored, scans[0].image.grid), measured, title)

    def still_the_same() -> list[str]:
        if json.loads((stored.folder / RECORD).read_bytes()) != stored.record:
            raise InputError(f"Another run replaced the result in {stored.folder} meanwhile. Make the report again.")
        return []

    with staged(stored.folder, [REPORT], still_the_same) as scratch:
        (scratch / REPORT).write_text(page, encoding="utf-8")
    return stored.folder / REPORT


def _scan(stored: StoredResult, side: Side, given: ImageSource) -> Scan:
    source = stored.source(side)
    if given is None:
        given = source.get("path", "" if source else stored.record[side])  # 0.1 kept the path as it was typed.
        if not (given and Path(given).exists()):
            where = f"is no longer at {given}" if given else "was not read from a file"
            raise InputError(f"The {side} scan of {stored.folder} {where}. Give it with --{side}.")
    same_file = (path := path_of(given)) and path.name == Path(source.get("path", "")).name  # Perhaps moved.
    image = read_image(given, f"{side} scan", source.get("series") if same_file else None)
    if not (stored.grid(side) or (stored.field if side == "fixed" else image).grid).axial().matches(image.grid.axial()):
        raise InputError(f"Cannot use {image.name}: it is not on the grid of the {side} scan of {stored.folder}.")
    return Scan.prepare(in_hounsfield(image), SCAN_MM)


def _check_scans(stored: StoredResult, fixed: Scan, moving: Scan) -> None:
    """Phases of a 4D-CT share a grid, and files get overwritten. Wrong scans must not be shown with these figures."""
    if not any(name.endswith("mask") for name in stored.record["settings"]["given"]):  # Masks change the figure.
        found = pattern_correlation(stored.field, fixed.image, moving.image, fixed.body)
        if abs(found - (recorded := stored.record["quality"]["correlation_after"])) > _MOST_DRIFT:
            raise InputError(
                f"{fixed.image.name} and {moving.image.name} are not the scans of {stored.folder}: through its field "
                f"their correlation is {found:.2f}, not {recorded:.2f}. Give the right ones with --fixed and --moving."
            )


def _reverse_of(stored: StoredResult, reverse: StoredResult) -> Field:
    def same(side: Side, other_side: Side) -> bool:
        grid, other = stored.grid(side), reverse.grid(other_side)
        return grid is None or other is None or grid.axial().matches(other.axial())

    repeats = stored.source("fixed").get("path") and stored.record.get("inputs") == reverse.record.get("inputs")
    if repeats or not (same("fixed", "moving") and same("moving", "fixed")):
        raise InputError(f"Cannot use {reverse.folder}: it does not register the scans of {stored.folder}, swapped.")
    return reverse.field


def _stages(stored: StoredResult, grid: Grid) -> dict[str, Image]:
    """From the block files, if they were saved."""
    stages = {}
    for name in stored.record.get("stages_mm", {}):
        if (file := f"field_{name}.nii.gz") in stored.record["files"] and (stored.folder / file).exists():
            step = read_field(stored.folder / file).resampled(grid.coarsened(STAGE_MM))
            stages[name] = Image(step.vectors_mm.square().sum(0).sqrt(), step.grid)
    return stages
