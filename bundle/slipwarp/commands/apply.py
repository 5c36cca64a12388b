"""`slipwarp apply`."""

from typing import Any

from fire.decorators import SetParseFn
from fire.parser import DefaultParseValue

from slipwarp.chains import split_chains
from slipwarp.errors import InputError


@SetParseFn(DefaultParseValue, "inverse", "force", "fill", "spacing_mm", "scale")
@SetParseFn(str)  # Otherwise fire reads paths such as 001 or 1e3 as numbers.
def apply(
    result: str,
    *paths: str,
    inverse: bool = False,
    kind: str = "",
    fill: float | None = None,
    grid: str = "",
    spacing_mm: float | None = None,
    series: str = "",
    frame: str = "",
    fixed: str = "",
    moving: str = "",
    scale: float = 1.0,
    add: str = "",
    save_field: str = "",
    force: bool = False,
    **unknown: Any,
) -> None:
    """Carry an image, label map, dose, PET volume, structure set or landmark file from the moving scan to the fixed.

    slipwarp apply RESULT [then RESULT ...] INPUT [INPUT ...] OUTPUT

    Args:
        result: A folder that `slipwarp register` wrote, or an ITK field or transform. inverse:RESULT reverses it.
        paths: Several inputs, or a folder of masks, need a folder as OUTPUT. RTDOSE files are summed.
        inverse: Carry from the fixed scan to the moving scan.
        kind: ct, labels, dose, pet or other. By default the values tell.
        fill: For voxels that the input does not cover. By default air for CT, and else 0.
        grid: An image whose grid the output gets. By default the destination scan's.
        spacing_mm: Cut that grid's box into voxels of about this size.
        series: Which series of a DICOM folder, or volume of a 4D file.
        frame: Of landmark files that state none: lps, ras, index0, index1 or index1_flipped.
        fixed: The fixed scan, for a bare field, which does not record its grid.
        moving: The same, for the moving scan.
        scale: Multiplies a carried dose.
        add: A dose that lies on the destination already, to add to it.
        save_field: Also write the whole chain as one ITK field, on the output grid.
        force: Go on despite a failed result, points outside the scan, or an input that seems to be the other scan's.
        unknown: Nothing; other options are an error.
    """
    if unknown:
        raise InputError(f"There is no option --{next(iter(unknown))}; see slipwarp apply --help.")
    if not isinstance(inverse, bool) or not isinstance(force, bool):
        raise InputError("--inverse and --force take no value; put them after the paths.")
    chain, *files = split_chains([result, *paths])
    if len(files) < 2 or max(map(len, files)) > 1:
        raise InputError("Expected RESULT [then RESULT ...] INPUT [INPUT ...] OUTPUT.")
    *inputs, output = (file for (file,) in files)
    from slipwarp.headers import refuse_oversized

    refuse_oversized(*chain, *inputs, *filter(None, (grid, fixed, moving, add)))
    from slipwarp import applying

    texts = {"kind": kind, "grid": grid, "series": series, "frame": frame, "fixed": fixed, "moving": moving}
    texts |= {"add": add, "save_field": save_field}
    options: dict[str, Any] = {name: value for name, value in texts.items() if value}
    notes = applying.apply(
        chain, inputs, output, inverse=inverse, fill=fill, spacing_mm=spacing_mm, scale=scale, force=force, **options
    )
    print(*notes, f"Wrote {' and '.join(filter(None, (output, save_field)))}.", sep="\n")
