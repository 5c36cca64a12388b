"""`slipwarp.register`."""

import time
from dataclasses import replace
from typing import Any

from slipwarp.anatomy import is_chest_scan
from slipwarp.configuration import Overlays, build_pipeline
from slipwarp.data import ImageSource
from slipwarp.errors import InputError
from slipwarp.geometry import Image
from slipwarp.pipeline import paths, read_scans
from slipwarp.result import Result

_FINEST_MM = 2.0


def register(
    fixed: ImageSource,
    moving: ImageSource,
    model: str = "auto",
    preset: str = "best",
    *,
    fixed_mask: ImageSource = None,
    moving_mask: ImageSource = None,
    lung_mask: ImageSource = None,
    fixed_labels: ImageSource = None,
    moving_labels: ImageSource = None,
    fixed_series: str | int | None = None,
    moving_series: str | int | None = None,
    initial: Any = None,
    overlays: Overlays = (),
    **overrides: Any,
) -> Result:
    """Find the field that carries points of `fixed` to `moving`, and so pulls `moving` onto `fixed`.

    Args:
        fixed, moving: paths (NIfTI, MetaImage, NRRD, a DICOM folder), nibabel or ITK images, or MetaTensors.
        model: "lung", "body", or "auto": lung for two chest scans, else body.
        preset: "best", "fast", "network", "refine" (no weights; also for MR and PET) or "paper".
        fixed_mask, moving_mask: only their non-zero voxels guide the registration.
        lung_mask: the fixed scan's lungs, in place of the automatic mask.
        fixed_labels, moving_labels: organ labels, which guide the body model in place of its own.
        fixed_series, moving_series: which series or acquisition, of a DICOM folder that holds several.
        initial: a 4x4 matrix in LPS mm, a `Field`, or an ITK transform or field file; from fixed to moving.
        overlays: JSON or YAML files to lay over the config.
        overrides: entries of the config, such as `stop_after="rigid"`, `device`, `weights` or `progress`.

    Raises:
        InputError: with one line that names the file or option, and the cause.
    """
    if "report" in overrides:
        raise InputError("A report is written with the result: use result.save(folder, report=True).")
    sources = {"fixed_mask": fixed_mask, "moving_mask": moving_mask, "lung_mask": lung_mask, "initial": initial}
    sources |= {"fixed_labels": fixed_labels, "moving_labels": moving_labels}
    sources |= {"fixed_series": fixed_series, "moving_series": moving_series}
    if model != "auto":
        return build_pipeline(model, preset, overlays, overrides)(fixed, moving, **sources)
    began = time.perf_counter()
    scans = read_scans(fixed, moving, fixed_series, moving_series)
    model = choose_model(*scans, **sources)
    spent = time.perf_counter() - began
    result = build_pipeline(model, preset, overlays, overrides)(*scans, **sources)
    seconds = result.seconds | {key: result.seconds[key] + spent for key in ("read", "total")}
    return replace(result, seconds=seconds, input_paths=result.input_paths + paths(fixed, moving))


def choose_model(fixed: Image, moving: Image, **sources: Any) -> str:
    """What "auto" stands for, given the scans and any further keywords of `register`."""
    if sources.get("fixed_labels") is not None or sources.get("moving_labels") is not None:
        return "body"
    chest = sources.get("lung_mask") is not None or (_shows_chest(fixed) and _shows_chest(moving))
    return "lung" if chest else "body"


def _shows_chest(scan: Image) -> bool:
    """Judged by every few voxels of a fine scan, which spares copying all of it."""
    box = tuple(slice(None, None, max(1, int(_FINEST_MM / mm))) for mm in scan.grid.spacing_mm)
    return is_chest_scan(scan.cropped(box))
