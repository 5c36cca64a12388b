"""`slipwarp export`."""

from typing import Any

from fire.decorators import SetParseFn

from slipwarp.errors import InputError


@SetParseFn(str, "result_dir", "output", "format", "fixed", "moving")
def export(
    result_dir: str,
    output: str,
    *unexpected: str,
    format: str = "",
    inverse: bool = False,
    spacing_mm: float | None = None,
    fixed: str = "",
    moving: str = "",
    force: bool = False,
    **unknown: Any,
) -> None:
    """Write a result's field for ITK, ANTs, 3D Slicer, elastix, plastimatch, Learn2Reg or a planning system.

    Args:
        result_dir: The folder that `slipwarp register` wrote.
        output: .h5 for ITK and ANTs; .nrrd, .mha or .nii.gz for Slicer; .txt for elastix; .dcm for DICOM.
        unexpected: Nothing; further words are an error.
        format: itk, slicer, elastix, dicom, or learn2reg, for which OUTPUT may be the submission's folder.
        inverse: Export the field on the moving grid, which pulls the fixed scan.
        spacing_mm: Sample the field this coarsely, for a smaller file.
        fixed: Where the fixed scan is now, if it has moved or the result does not record it.
        moving: The same, for the moving scan.
        force: Export a registration that failed its own check.
        unknown: Nothing; other options are an error.
    """
    stray = [*unexpected, *(f"--{name}" for name in unknown), *(v for v in (inverse, force) if not isinstance(v, bool))]
    if stray:
        raise InputError(f"Expected RESULT_DIR OUTPUT and the options in --help, but also got {stray[0]}.")
    from slipwarp import exports

    scans = {"fixed": fixed or None, "moving": moving or None}
    written = exports.export(
        result_dir, output, format or None, inverse=inverse, spacing_mm=spacing_mm, force=force, **scans
    )
    print(f"Wrote {' and '.join(map(str, written))}.")
