"""Picks the format, checks what it needs, and writes it whole or not at all."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slipwarp.anatomy import kind_of
from slipwarp.data import read_image, write_field
from slipwarp.data.carrier import same_voxels
from slipwarp.data.dicom_objects import DicomScan, check_replaceable
from slipwarp.data.outputs import check_writable, staged
from slipwarp.data.stored import FILES, WARPED, Side, StoredResult, described, recorded_grid
from slipwarp.errors import InputError
from slipwarp.exports import elastix, learn2reg
from slipwarp.exports.itk_files import write_displacement_nifti, write_hdf5
from slipwarp.exports.spatial_registration import write_registration
from slipwarp.geometry import AIR_HU, Grid

SUFFIXES = {
    "itk": (".h5",),
    "slicer": (".nrrd", ".mha", ".nii.gz", ".nii"),
    "elastix": (".txt",),
    "dicom": (".dcm",),
    "learn2reg": (".nii.gz", ".npz"),
}
PathLike = str | os.PathLike[str]


def export(
    result_dir: PathLike,
    output: PathLike,
    format: str | None = None,
    *,
    inverse: bool = False,
    spacing_mm: float | None = None,
    fixed: PathLike | None = None,
    moving: PathLike | None = None,
    force: bool = False,
) -> list[Path]:
    """Write a result's field for another program, and return the files written.

    Args:
        output: The file, whose ending picks the format. For "learn2reg" it may be the submission's folder.
        format: "itk", "slicer", "elastix", "dicom" or "learn2reg".
        inverse: Export the field on the moving grid, which pulls the fixed scan.
        spacing_mm: Sample the field this coarsely, for a smaller file.
        fixed: Where the fixed scan is now, if it has moved or the result does not record it.
        moving: The same, for the moving scan.
        force: Export a registration that failed its own check.
    """
    path = Path(output).expanduser()
    format = _format_of(path, format)
    if spacing_mm is not None and (format == "learn2reg" or not _is_length(spacing_mm)):
        raise InputError(f"Cannot use the spacing {spacing_mm!r}: it is a positive number, and not for learn2reg.")
    result = StoredResult.open(result_dir)
    if (failure := result.record.get("failure")) and not force:
        raise InputError(
            f"The registration in {result.folder} failed: {failure.rstrip('.')}. --force exports it anyway."
        )
    sides: list[Side] = ["moving", "fixed"] if inverse else ["fixed", "moving"]
    scans = {"fixed": _scan(result, "fixed", fixed), "moving": _scan(result, "moving", moving)}
    if format == "learn2reg" and not _ends_in(path, SUFFIXES[format]):
        path /= learn2reg.file_name(*(scans[side].get("path") or result.record[side] for side in sides))
    names = [elastix.field_name(path), path.name] if format == "elastix" else [path.name]
    inputs = [*(result.folder / name for name in FILES), *(Path(s["path"]) for s in scans.values() if "path" in s)]
    series = [_series(result, side, scans[side]) for side in sides] if format == "dicom" else []
    check_writable(path.parent, names, inputs)
    check_replaceable(path)

    whole = result.field.invert(_known_grid(result, scans["moving"])) if inverse else result.field
    field = whole.resampled(whole.grid.coarsened(spacing_mm)) if spacing_mm else whole
    with staged(path.parent, names) as scratch:
        target = scratch / path.name
        if format == "itk":
            write_hdf5(field, target)
        elif format == "slicer":
            (write_displacement_nifti if _ends_in(path, (".nii", ".nii.gz")) else write_field)(field, target)
        elif format == "dicom":
            write_registration(field, series[0], series[1], target)
        elif format == "learn2reg":
            learn2reg.write(field, result.field.grid if inverse else _known_grid(result, scans["moving"]), target)
        else:
            fill = AIR_HU if kind_of(read_image(result.folder / WARPED)) == "ct" else 0
            write_field(field, scratch / names[0])
            target.write_text(elastix.parameters(path.parent / names[0], whole.grid, fill), encoding="utf-8")
    return [path.parent / name for name in reversed(names)]


def _is_length(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < 1e3


def _ends_in(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes)


def _format_of(path: Path, format: str | None) -> str:
    if format is not None and format not in SUFFIXES:
        raise InputError(f"There is no format {format!r}; choose from {', '.join(SUFFIXES)}.")
    fitting = [name for name, suffixes in SUFFIXES.items() if _ends_in(path, suffixes)]
    if format is None and fitting:
        return fitting[-1] if path.name.startswith("disp_") else fitting[0]
    if format in fitting or (format == "learn2reg" and (path.is_dir() or not path.suffix)):
        return format
    endings = "; ".join(f"{' or '.join(SUFFIXES[name])} for {name}" for name in ([format] if format else SUFFIXES))
    raise InputError(f"Cannot write {path}: end its name in {endings}.")


def _scan(result: StoredResult, side: Side, given: PathLike | None) -> dict[str, Any]:
    """As the result records it, or as it is found at `given`, which must be the same scan."""
    recorded = result.source(side)
    if given is None:
        return recorded
    scan = read_image(given, series=recorded.get("series"))
    found, grid = described(scan), result.grid(side) or (result.field.grid if side == "fixed" else scan.grid)
    if not same_voxels(scan.grid, grid) or recorded.get("series_uid") not in (None, found.get("series_uid")):
        raise InputError(f"Cannot use {given}: it is not the {side} scan of {result.folder}.")
    return found


def _known_grid(result: StoredResult, moving: Mapping[str, Any]) -> Grid:
    if (grid := recorded_grid(moving)) is None:
        raise InputError(f"{result.folder} does not record the moving scan's grid; give that scan with --moving.")
    return grid


def _series(result: StoredResult, side: Side, scan: Mapping[str, Any]) -> DicomScan:
    if not scan.get("frame_of_reference_uid"):
        raise InputError(
            f"A DICOM registration needs both scans' frames of reference, and {result.folder} records none for "
            f"the {side} scan. Give its DICOM folder with --{side}."
        )
    return DicomScan.find(scan, f"give its new place with --{side}")
