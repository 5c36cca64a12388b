"""`slipwarp.register_series`."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slipwarp.api import choose_model
from slipwarp.configuration import Overlays, build_pipeline
from slipwarp.data import ImageSource
from slipwarp.data.images import is_path
from slipwarp.data.layouts.pair_list import INPUTS
from slipwarp.errors import InputError
from slipwarp.geometry import Field
from slipwarp.inferers.motion import Motion
from slipwarp.phases.contours import read_contours
from slipwarp.phases.reading import Phases, choose_reference, read_phases
from slipwarp.phases.series import Series
from slipwarp.phases.starts import Breath
from slipwarp.phases.writing import SeriesFolder
from slipwarp.pipeline import Pipeline, paths
from slipwarp.result import Result
from slipwarp.weights import config_folders

_CORRELATION_SLACK = 0.04


def register_series(
    phases: ImageSource | Sequence[ImageSource],
    out_dir: str | os.PathLike[str] | None = None,
    model: str = "auto",
    preset: str = "best",
    *,
    reference: str | int | None = None,
    contour: ImageSource = None,
    lung_mask: ImageSource = None,
    report: bool = False,
    on_phase: Callable[[str, Result], object] | None = None,
    overlays: Overlays = (),
    **overrides: Any,
) -> Series:
    """Register every phase of a 4D-CT to one of them, each starting from its neighbour.

    Args:
        phases: a folder of scans or of DICOM, one 4D file, or a list of scans in the order of the breath.
        out_dir: if given, gets a result folder for each phase, and the maps.
        reference: the fixed phase, by its name or the number in it. The first by default.
        contour: a mask, label map or RTSTRUCT on the reference, whose union over the phases is wanted.
        lung_mask: the reference's lungs, in place of the automatic mask.
        report: write each phase's `report.html` too.
        on_phase: gets each phase's name and result as it ends.
        model, preset, overlays, overrides: as for `slipwarp.register`.

    Raises:
        InputError: before any registration, if a file, the output folder or an option cannot be used.
    """
    if stray := overrides.keys() & set(INPUTS):  # The config has these entries too, and they would be ignored.
        raise InputError(f"A series has no option {min(stray)}.")
    folder, others = None if out_dir is None else Path(out_dir).expanduser(), paths(contour, lung_mask)
    if folder and is_path(phases) and folder.resolve() == Path(str(phases)).expanduser().resolve():
        raise InputError(f"Cannot write to {out_dir}: the maps would pass for phases. Choose another output folder.")
    scans, notes = read_phases(phases, others)
    reference = choose_reference(list(scans), reference)
    contours = {} if contour is None else read_contours(contour, scans, reference)
    inputs = [*others, *paths(*(scan.source.get("path") for scan in scans.values()))]
    output = folder and SeriesFolder(folder, scans, contours, inputs, report)
    if model == "auto":
        model = choose_model(scans[reference], scans[reference], lung_mask=lung_mask)

    motions, failures = {}, dict[str, str]()
    for name, result in _register(scans, reference, lung_mask, *_pipelines(model, preset, overlays, overrides)):
        motions[name], lungs = result.estimate.motion, result.estimate.fixed.lungs
        failures |= {name: result.failure} if result.failure else {}
        if output:
            output.add(name, result)
        if on_phase:
            on_phase(name, result)
        del result
    notes += ["There is no ventilation map, as the reference shows no lungs."] * (lungs is None)
    series = Series(scans, reference, motions, lungs, contours, failures, notes)
    if output:
        output.finish(series)
    return series


def _pipelines(
    model: str, preset: str, overlays: Overlays, overrides: dict[str, Any]
) -> tuple[Pipeline, Pipeline | None]:
    """The whole method, and the one that refines a neighbour's motion, if the preset refines at all."""
    whole = build_pipeline(model, preset, overlays, overrides)
    if whole.inferer.refinement is None or whole.inferer.stop_after is not None:
        return whole, None
    own = config_folders()[model] / "series.json"
    users = [overlays] if isinstance(overlays, str | os.PathLike) else overlays
    return whole, build_pipeline(model, preset, [own, *users], overrides) if own.exists() else whole


def _register(
    scans: Phases, reference: str, lung_mask: ImageSource, whole: Pipeline, following: Pipeline | None
) -> Iterator[tuple[str, Result]]:
    """Each phase's result, the farthest first. A start that ends worse than that phase did is not trusted."""
    breath, fixed = Breath(scans, reference), scans[reference]
    (farthest, _), *others = breath.order()
    result = whole(fixed, scans[farthest], lung_mask=lung_mask)
    yield farthest, result
    least_correlation = result.quality["correlation_after"] - _CORRELATION_SLACK
    following = None if result.failure else following
    motions, result = {farthest: result.estimate.motion}, _identity(result)
    yield reference, result
    prepared = replace(result.estimate, field=Field.from_affine(np.eye(4), fixed.grid.resized((1, 1, 1))))
    for name, neighbour in others:
        del result  # Its field may take gigabytes.
        if following and neighbour:
            start = breath.start(name, prepared.fixed, motions[neighbour], motions[farthest])
            result = following(fixed, scans[name], neighbour=replace(prepared, motion=start))
            result = replace(result, settings=result.settings | {"started_from": neighbour})
        if not following or result.failure or result.quality["correlation_after"] < least_correlation:
            result = whole(fixed, scans[name], lung_mask=lung_mask)
        motions[name] = result.estimate.motion
        yield name, result


def _identity(other: Result) -> Result:
    """The reference's own result, so that every phase has one. `other` has the same fixed scan."""
    scan, estimate = other.fixed, other.estimate
    still = Motion.from_affine(np.eye(4), estimate.fixed.image)
    field = Field(torch.zeros_like(other.field.vectors_mm), scan.grid)
    own = replace(estimate, field=field, motion=still, moving=estimate.fixed, blocks={}, motions={"coarse": still})
    return replace(other, moving=scan, estimate=own, seconds={"total": 0.0})
