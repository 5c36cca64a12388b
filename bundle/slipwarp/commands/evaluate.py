"""`slipwarp evaluate`."""

import json
from pathlib import Path
from typing import Any

from fire.decorators import SetParseFn
from fire.parser import DefaultParseValue

from slipwarp.chains import THEN, split_chains
from slipwarp.errors import InputError


@SetParseFn(DefaultParseValue, "force", "label_values")
@SetParseFn(str)  # Otherwise fire reads paths such as 001 or 1e3 as numbers.
def evaluate(
    result: str,
    *others: str,
    fixed: str = "",
    moving: str = "",
    fixed_points: str = "",
    moving_points: str = "",
    frame: str = "",
    fixed_labels: str = "",
    moving_labels: str = "",
    organs: str = "",
    label_values: Any = None,
    backward: str = "",
    output: str = "",
    force: bool = False,
    **unknown: Any,
) -> None:
    """Measure landmark error, Dice, surface distances, the Jacobian, inverse consistency and slip at the pleura.

    Args:
        result: A folder that `slipwarp register` wrote, or any tool's ITK field. AFFINE then FIELD is one chain.
        others: Further registrations of the same scans, to show beside it.
        fixed: The fixed scan, which gives the body and the lungs. A result finds its own.
        moving: The moving scan, for its grid. A result records that.
        fixed_points: The fixed scan's landmarks.
        moving_points: The moving scan's, in the same order.
        frame: Of landmark files that state none: lps, ras, index0, index1 or index1_flipped.
        fixed_labels: The fixed scan's label map, or a folder of masks.
        moving_labels: The same, for the moving scan.
        organs: Such as lung,liver: compare these, in place of every value.
        label_values: What the values mean: totalsegmentator_v1, totalsegmentator_v2, or such as "{gtv: 1}".
        backward: The registration of the swapped scans, for inverse consistency.
        output: Also write the figures to this .json or .csv file.
        force: Go on despite points outside a scan, or files that seem to belong to the other scan.
        unknown: Nothing; other options are an error.
    """
    if unknown:
        raise InputError(f"There is no option --{next(iter(unknown))}; see slipwarp evaluate --help.")
    if not isinstance(force, bool):
        raise InputError("--force takes no value; put it after the paths.")
    results = [result, *others]
    chains = {f" {THEN} ".join(chain): chain for chain in split_chains(results)}
    if backward and len(chains) > 1:
        raise InputError("--backward is the way back of one registration; give only that one.")
    target = Path(output).expanduser()
    if output and target.suffix.lower() not in (".json", ".csv"):
        raise InputError(f"Cannot write {output}: end its name in .json or .csv.")
    files = {"fixed": fixed, "moving": moving, "fixed_points": fixed_points, "moving_points": moving_points}
    files |= {"fixed_labels": fixed_labels, "moving_labels": moving_labels, "backward": backward}
    from slipwarp.headers import refuse_oversized

    refuse_oversized(*results, *filter(None, files.values()))
    from slipwarp.data.outputs import check_writable, staged, write_table
    from slipwarp.data.stored import FIELD, RECORD
    from slipwarp.evaluation import compare

    if output:
        given = [Path(name).expanduser() for name in (*results, *filter(None, files.values()))]
        records = [target.parent / RECORD] if (target.parent / FIELD).exists() else []
        check_writable(target.parent, [target.name], [*given, *records])
    options: dict[str, Any] = {name: value for name, value in (files | {"frame": frame}).items() if value}
    names = [name.strip() for name in organs.split(",") if name.strip()]
    found = compare(chains, organs=names or None, label_values=label_values, force=force, **options)
    table = {name: evaluation.figures for name, evaluation in found.items()}
    print(_as_text(table), *dict.fromkeys(note for each in found.values() for note in each.notes), sep="\n")
    if target.suffix.lower() == ".csv":
        write_table([{"result": name, **figures} for name, figures in table.items()], target)
    elif output:
        with staged(target.parent, [target.name]) as scratch:
            (scratch / target.name).write_text(json.dumps(table, indent=2) + "\n", encoding="utf-8")


def _as_text(table: dict[str, dict[str, float]]) -> str:
    def cell(value: float | None) -> str:
        return "-" if value is None else str(value) if isinstance(value, int) else f"{value:.3f}"

    keys = dict.fromkeys(key for figures in table.values() for key in figures)
    rows = [["", *table], *([key, *(cell(figures.get(key)) for figures in table.values())] for key in keys)]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)
