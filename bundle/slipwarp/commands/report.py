"""`slipwarp report`."""

from typing import Any

from fire.decorators import SetParseFn
from fire.parser import DefaultParseValue

from slipwarp.errors import InputError


@SetParseFn(str)
@SetParseFn(DefaultParseValue, "label_values")
def report(
    result_dir: str,
    *unexpected: str,
    fixed_points: str = "",
    moving_points: str = "",
    fixed_labels: str = "",
    moving_labels: str = "",
    frame: str = "",
    label_values: Any = None,
    reverse: str = "",
    title: str = "",
    fixed: str = "",
    moving: str = "",
    **unknown: Any,
) -> None:
    """Write report.html into a result's folder, with TG-132's measures for any landmarks and labels.

    Args:
        result_dir: The folder that `slipwarp register` wrote.
        unexpected: Nothing; further words are an error.
        fixed_points: Landmarks in the fixed scan, for the target registration error.
        moving_points: The same landmarks in the moving scan.
        fixed_labels: A label map of the fixed scan, for Dice and the mean distance to agreement.
        moving_labels: The same structures in the moving scan.
        frame: Of landmark files that state none: lps, ras, index0, index1 or index1_flipped.
        label_values: The labels' names: totalsegmentator_v1, totalsegmentator_v2, or such as "{gtv: 1}".
        reverse: The result of registering the swapped scans, for inverse consistency.
        title: Shown at the top. Without it, nothing in the report names the case.
        fixed: Where the fixed scan is now, if it has moved or the result does not record it.
        moving: The same, for the moving scan.
        unknown: Nothing; other options are an error.
    """
    if stray := [*unexpected, *(f"--{name}" for name in unknown)]:
        raise InputError(f"Expected RESULT_DIR and the options in --help, but also got {stray[0]}.")
    from slipwarp.report import write_report

    options = {"fixed_points": fixed_points, "moving_points": moving_points, "frame": frame, "reverse": reverse}
    options |= {"fixed_labels": fixed_labels, "moving_labels": moving_labels, "fixed": fixed, "moving": moving}
    given = {name: value for name, value in options.items() if value}
    print(f"Wrote {write_report(result_dir, label_values=label_values, title=title, **given)}")
