"""`slipwarp.register`."""

from typing import Any

from slipwarp.configuration import Overlays, build_pipeline
from slipwarp.data import ImageSource
from slipwarp.result import Result


def register(
    fixed: ImageSource,
    moving: ImageSource,
    model: str = "auto",
    preset: str = "best",
    *,
    fixed_mask: ImageSource = None,
    moving_mask: ImageSource = None,
    lung_mask: ImageSource = None,
    initial: Any = None,
    overlays: Overlays = (),
    **overrides: Any,
) -> Result:
    """Find the field that carries points of `fixed` to `moving`, and so pulls `moving` onto `fixed`.

    Args:
        fixed, moving: paths (NIfTI, MetaImage, NRRD, a DICOM folder), nibabel or ITK images, or MetaTensors.
        model: "lung", or "auto".
        preset: "best", "fast", "network", "refine" (no weights; also for MR and PET) or "paper".
        fixed_mask, moving_mask: only their non-zero voxels guide the registration.
        lung_mask: the fixed scan's lungs, in place of the automatic mask.
        initial: a 4x4 matrix in LPS mm, a `Field`, or an ITK transform or field file; from fixed to moving.
        overlays: JSON or YAML files to lay over the config.
        overrides: entries of the config, such as `stop_after="rigid"`, `device`, `weights` or `progress`.

    Raises:
        InputError: with one line that names the file or option, and the cause.
    """
    pipeline = build_pipeline("lung" if model == "auto" else model, preset, overlays, overrides)
    return pipeline(fixed, moving, initial, fixed_mask=fixed_mask, moving_mask=moving_mask, lung_mask=lung_mask)
