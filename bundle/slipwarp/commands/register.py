"""`slipwarp register`."""

import sys
from pathlib import Path
from typing import Any

from fire.decorators import SetParseFn

import slipwarp
from slipwarp.errors import InputError

_TEXT = "fixed", "moving", "out_dir", "fixed_mask", "moving_mask", "lung_mask", "initial", "overlay", "weights"


# Otherwise fire reads paths such as 001 or 1e3 as numbers.
@SetParseFn(str, *_TEXT, "fixed_labels", "moving_labels", "fixed_series", "moving_series")
def register(
    fixed: str,
    moving: str,
    out_dir: str,
    *unexpected: str,
    model: str = "auto",
    preset: str = "best",
    fixed_mask: str = "",
    moving_mask: str = "",
    lung_mask: str = "",
    fixed_labels: str = "",
    moving_labels: str = "",
    fixed_series: str = "",
    moving_series: str = "",
    initial: str = "",
    stop_after: str = "",
    overlay: str = "",
    report: bool = True,
    **config: Any,
) -> None:
    """Register two scans, and write field.nii.gz, warped.nii.gz, result.json and report.html.

    The exit status is 1 if the result fails its self-check.

    Args:
        fixed: The scan whose grid the results lie on: NIfTI, MetaImage, NRRD or a DICOM folder.
        moving: The scan that is warped onto it.
        out_dir: The folder for the results.
        unexpected: Nothing; further words are an error.
        model: lung, body, or auto: lung for two chest scans, else body.
        preset: best, fast, network, refine (no weights; also for MR and PET) or paper.
        fixed_mask: Only its non-zero voxels guide the registration.
        moving_mask: The same, for the moving scan.
        lung_mask: The fixed scan's lungs, in place of the automatic mask.
        fixed_labels: Organ labels, which guide the body model in place of its own.
        moving_labels: The same, for the moving scan.
        fixed_series: Which series or acquisition, of a DICOM folder that holds several.
        moving_series: The same, for the moving scan.
        initial: An ITK transform or displacement field to start from.
        stop_after: translation, rigid or affine.
        overlay: A JSON or YAML file to lay over the config.
        report: With --noreport or --report false, report.html is left out.
        config: Any entry of the config, such as --device, --weights or --save_blocks.
    """
    if unexpected:
        raise InputError(
            f"Expected FIXED MOVING OUT_DIR, but also got {unexpected[0]}. Put quotes around paths with spaces."
        )
    from slipwarp.headers import refuse_oversized

    refuse_oversized(fixed, moving, *filter(None, (fixed_mask, moving_mask, lung_mask, fixed_labels, moving_labels)))
    from slipwarp.pipeline import is_on, paths, save_and_report
    from slipwarp.result import check_folder

    files = {"fixed_mask": fixed_mask, "moving_mask": moving_mask, "lung_mask": lung_mask, "initial": initial}
    files |= {"fixed_labels": fixed_labels, "moving_labels": moving_labels}
    choices = {"fixed_series": fixed_series, "moving_series": moving_series, "stop_after": stop_after}
    given = {name: value for name, value in (files | choices | {"overlays": overlay}).items() if value}
    report = is_on(config.pop("_report", report), "report")  # fire reads --no-report as _report=False.
    check_folder(Path(out_dir).expanduser(), report, paths(fixed, moving, *filter(None, files.values())))
    options: dict[str, Any] = given | {"progress": sys.stderr.isatty()} | config
    result = slipwarp.register(fixed, moving, model, preset, **options)
    print(f"Model {result.settings['model']}, preset {result.settings['preset']}.")
    save_and_report(result, out_dir, report)
