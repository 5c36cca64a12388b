"""A report for a result that is already on disk."""

import os
from pathlib import Path

from slipwarp.data import ImageSource, read_field, read_image
from slipwarp.data.images import path_of
from slipwarp.data.outputs import check_writable, staged
from slipwarp.data.stored import Side, StoredResult
from slipwarp.errors import InputError
from slipwarp.geometry import Grid, Image
from slipwarp.inferers.scan import Scan
from slipwarp.report.page import REPORT, SCAN_MM, STAGE_MM, render


def write_report(
    result_dir: str | os.PathLike[str],
    *,
    fixed: ImageSource = None,
    moving: ImageSource = None,
    title: str = "",
) -> Path:
    stored = StoredResult.open(result_dir)
    check_writable(stored.folder, [REPORT])
    scans = _scan(stored, "fixed", fixed), _scan(stored, "moving", moving)
    page = render(stored.record, stored.field, *scans, _stages(stored, scans[0].image.grid), None, title)

    def still_the_same() -> list[str]:
        if StoredResult.open(stored.folder).record != stored.record:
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
    if not (stored.grid(side) or (stored.field if side == "fixed" else image).grid).matches(image.grid):
        raise InputError(f"Cannot use {image.name}: it is not on the grid of the {side} scan of {stored.folder}.")
    return Scan.prepare(image, SCAN_MM)


def _stages(stored: StoredResult, grid: Grid) -> dict[str, Image]:
    """From the block files, if they were saved."""
    stages = {}
    for name in stored.record.get("stages_mm", {}):
        if (file := f"field_{name}.nii.gz") in stored.record["files"] and (stored.folder / file).exists():
            step = read_field(stored.folder / file).resampled(grid.coarsened(STAGE_MM))
            stages[name] = Image(step.vectors_mm.square().sum(0).sqrt(), step.grid)
    return stages
