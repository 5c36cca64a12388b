"""Gathers every figure that the given files allow."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from slipwarp.data import ImageSource, read_image
from slipwarp.data.carrier import Carrier, same_voxels
from slipwarp.data.images import path_of
from slipwarp.data.labels import LabelValues
from slipwarp.data.points import FRAMES, Landmarks
from slipwarp.data.stored import ScanRecord, StoredResult, described, recorded_grid
from slipwarp.errors import InputError
from slipwarp.evaluation.landmarks import compare_landmarks
from slipwarp.evaluation.plausibility import field_figures
from slipwarp.evaluation.structures import structure_figures
from slipwarp.geometry import Field, Grid, Image


@dataclass(frozen=True)
class Evaluation:
    """`notes` say what was assumed or left out."""

    figures: dict[str, float]
    notes: list[str]


def evaluate(
    result: Any,
    *,
    fixed: ImageSource = None,
    moving: ImageSource = None,
    fixed_points: str | os.PathLike[str] | None = None,
    moving_points: str | os.PathLike[str] | None = None,
    frame: str | None = None,
    fixed_labels: ImageSource = None,
    moving_labels: ImageSource = None,
    organs: Sequence[str] | None = None,
    label_values: LabelValues = None,
    backward: Any = None,
    force: bool = False,
) -> Evaluation:
    """Measure a registration.

    Args:
        result: a result or its folder, a `Field`, an ITK field or transform file, or a list of those as a chain.
        fixed: the fixed scan, which gives the body and the lungs. A result finds its own.
        moving: the moving scan, for its grid. A result records that.
        fixed_points, moving_points: landmark files whose rows correspond.
        frame: of landmark files that state none: "lps", "ras", "index0", "index1" or "index1_flipped".
        fixed_labels, moving_labels: label maps, or folders of masks.
        organs: the organs to compare, by name, in place of every value.
        label_values: what the label maps' values mean; see `read_labels`.
        backward: the registration of the swapped scans, for inverse consistency.
        force: go on despite points outside a scan, or files that seem to belong to the other scan.

    Raises:
        InputError: with one line that names the file or option, and the cause.
    """
    for name, pair in (("points", (fixed_points, moving_points)), ("labels", (fixed_labels, moving_labels))):
        if (pair[0] is None) != (pair[1] is None):
            raise InputError(f"Give both --fixed_{name} and --moving_{name}.")
    if (frame and fixed_points is None) or ((organs or label_values) and fixed_labels is None):
        raise InputError("--frame needs landmark files, and --organs and --label_values need label maps.")
    carrier, notes = _opened(result, force)
    scan = (
        read_image(fixed, "scan")
        if fixed is not None
        else getattr(result, "fixed", None) or _recorded_scan(carrier.target)
    )
    carrier = carrier.with_scans(scan, None if moving is None else read_image(moving, "scan"))
    field = carrier.field(_own_grid(carrier, scan))
    figures: dict[str, float] = {}

    if fixed_points is not None and moving_points is not None:
        files = (
            Landmarks.read(fixed_points, frame, carrier.target),
            Landmarks.read(moving_points, frame, carrier.source),
        )
        figures, remarks = compare_landmarks(field, *files, carrier.source, force)
        notes += [*dict.fromkeys(f"Landmarks were read as {FRAMES[file.frame]}." for file in files), *remarks]
    if fixed_labels is not None:
        if not force:
            _check_side(carrier, moving_labels)
        figures |= _flattened(structure_figures(field, fixed_labels, moving_labels, organs, label_values))
    back = None if backward is None else _way_back(carrier, backward, force)
    if scan is None:
        notes.append("Without --fixed, the field's figures cover its whole grid, not the body, and slip is left out.")
    return Evaluation(figures | field_figures(field, scan, recorded_grid(carrier.source), back), notes)


def compare(results: Mapping[str, Any], **options: Any) -> dict[str, Evaluation]:
    """`evaluate` several registrations of one pair alike: a scan that one of them records serves them all."""
    folder = next(filter(None, map(_result_folder, results.values())), None)
    if folder and len(results) > 1:
        stored = StoredResult.open(folder)
        scans = {"fixed": stored.source("fixed"), "moving": stored.source("moving")}
        options |= {side: _recorded_scan(scan) for side, scan in scans.items() if options.get(side) is None}
    return {name: evaluate(result, **options) for name, result in results.items()}


def _result_folder(chain: Any) -> Path | None:
    (only, *others) = chain if isinstance(chain, list) else [chain]
    path = path_of(only)
    return path if path and path.is_dir() and not others else None


def _opened(result: Any, force: bool) -> tuple[Carrier, list[str]]:
    """A failed registration may be measured."""
    links = Carrier.open(result, force=True).links
    notes = [f"{link.name} failed its own check: {link.failure}." for link in links if link.failure]
    return Carrier.open([replace(link, failure=None) for link in links], force=force), notes


def _recorded_scan(record: ScanRecord) -> Image | None:
    """The scan, if it is still where it was registered."""
    grid = recorded_grid(record)
    if grid is None or "path" not in record or not Path(record["path"]).exists():
        return None
    scan = read_image(record["path"], "scan", record.get("series"))
    return scan if same_voxels(scan.grid, grid) else None


def _own_grid(carrier: Carrier, scan: Image | None) -> Grid:
    """A field is measured as it is stored, as resampling would smooth it."""
    last = carrier.links[-1]
    if isinstance(last.transform, Field) and not last.inverse:
        return last.transform.grid
    if scan is None and not any(isinstance(link.transform, Field) for link in carrier.links):
        raise InputError(f"Cannot measure {last.name} alone: a linear transform has no grid; add --fixed.")
    return carrier.target_grid()


def _check_side(carrier: Carrier, moving_labels: ImageSource) -> None:
    path = path_of(moving_labels)
    if not (path and path.is_dir()):
        labels = read_image(moving_labels, "moving labels")
        if doubt := carrier.links[0].doubt(described(labels), "it"):
            raise InputError(f"Cannot use {labels.name} as --moving_labels: {doubt}. Swap the two, or add --force.")


def _way_back(carrier: Carrier, backward: Any, force: bool) -> Field:
    back = _opened(backward, force)[0]
    if not force and back.links[0].doubt(carrier.target, "it"):
        raise InputError(f"Cannot use {back.links[0].name} as --backward: it is no registration of the swapped scans.")
    return back.field()


def _flattened(structures: dict[str, dict[str, float]]) -> dict[str, float]:
    """The means, then each structure. A mean is left out if a structure lacks the figure, as it would flatter."""
    figures = {}
    for key, pattern in (("dice", "dice_{}"), ("hd95_mm", "hd95_{}_mm"), ("msd_mm", "msd_{}_mm")):
        values = {name: own[key] for name, own in structures.items() if key in own}
        if len(values) == len(structures):
            figures[pattern.format("mean")] = float(np.mean(list(values.values())))
        figures |= {pattern.format(name): float(value) for name, value in values.items()}
    return {"dice_before": float(np.mean([own["dice_before"] for own in structures.values()]))} | figures
