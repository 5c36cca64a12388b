"""Decides what each input is and where it goes, and writes the outputs whole or not at all."""

import math
import os
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from slipwarp.applying.images import KINDS, ImageJob
from slipwarp.applying.points import carry_landmarks
from slipwarp.data import ImageSource, file_names, points, read_image, write_field
from slipwarp.data.carrier import Carrier
from slipwarp.data.images import is_path, path_of
from slipwarp.data.layouts.files import is_volume, stem, visible
from slipwarp.data.outputs import check_writable, staged
from slipwarp.data.stored import RECORD
from slipwarp.errors import InputError
from slipwarp.geometry import Grid
from slipwarp.headers import NIFTI_SUFFIXES, has_suffix
from slipwarp.radiotherapy import Route, carry_files, involves_radiotherapy, read_dose
from slipwarp.radiotherapy.files import modality

PathLike = str | os.PathLike[str]
_WRITTEN = (*NIFTI_SUFFIXES, ".mha", ".mhd", ".nrrd")


def apply(
    result: Any,
    inputs: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    inverse: bool = False,
    kind: str | None = None,
    fill: float | None = None,
    grid: Grid | ImageSource = None,
    spacing_mm: float | None = None,
    series: str | None = None,
    frame: str | None = None,
    fixed: ImageSource = None,
    moving: ImageSource = None,
    scale: float = 1.0,
    add: PathLike | Sequence[PathLike] = (),
    save_field: PathLike | None = None,
    force: bool = False,
) -> list[str]:
    """Carry files from the moving scan to the fixed scan, and return notes to show. `Carrier` does so in memory.

    Args:
        result: a result or its folder, a `Field`, an ITK field or transform file, or a list of those as a chain.
        inputs: images, label maps, dose grids, landmark files, a folder of masks, an RTSTRUCT or RTDOSE files.
        output: a file, or for several inputs a folder. RTDOSE files are summed into one file.
        inverse: carry from the fixed scan to the moving scan.
        kind: "ct", "labels", "dose", "pet" or "other". By default the values tell.
        fill: for voxels that the input does not cover. By default air for CT, and else 0.
        grid: a `Grid`, or an image whose grid the output gets. By default the destination scan's.
        spacing_mm: cut that grid's box into voxels of about this size.
        series: which series of a DICOM folder, or volume of a 4D file.
        frame: of landmark files that state none: "lps", "ras", "index0", "index1" or "index1_flipped".
        fixed, moving: the scans, for a bare field, which does not record their grids.
        scale: multiplies a carried dose.
        add: doses that lie on the destination already, to add to it.
        save_field: also write the whole chain as one ITK field, on the output grid.
        force: go on despite a failed result, points outside the scan, or an input that seems to be the other scan's.

    Raises:
        InputError: with one line that names the file or option, and the cause.
    """
    paths, output, added = _paths(inputs), Path(output).expanduser(), _paths(add)
    kind = _checked_kind(kind)
    _check_numbers(fill=fill, spacing_mm=spacing_mm, scale=scale)
    for path in (*paths, *added):
        if not path.exists():
            raise InputError(f"Cannot use {path}: there is no such file or folder.")
    is_radiotherapy = involves_radiotherapy(paths, output)
    routes = {} if is_radiotherapy else _destinations(paths, output)
    landmark_files = [path for path in routes if has_suffix(path, points.SUFFIXES)]
    images = [path for path in routes if path not in landmark_files]
    dose_options = {"scale": scale if scale != 1 else None, "add": added or None}
    _refuse_unused("landmark files", bool(landmark_files), frame=frame)
    _refuse_unused("images", bool(images), kind=kind, fill=fill, series=series)
    _refuse_unused("one dose", is_radiotherapy or len(routes) == len(images) == 1, **dose_options)
    to_dicom = has_suffix(output, (".dcm",))
    has_grid = bool(images or save_field) or (is_radiotherapy and not to_dicom)
    _refuse_unused("outputs that are images", has_grid, grid=grid, spacing_mm=spacing_mm)

    scans = [None if scan is None else read_image(scan, "scan") for scan in (fixed, moving)]
    carrier = Carrier.open(result, force=force).with_scans(*scans)
    carrier = carrier.reversed() if inverse else carrier
    del scans
    protected = [*carrier.files(), *paths, *routes, *added, *filter(None, map(path_of, (grid, fixed, moving)))]
    field_path = None if save_field is None else _checked_image_name(Path(save_field).expanduser())
    outputs = [*(routes.values() or [output]), *filter(None, [field_path])]
    if len(set(outputs)) < len(outputs):
        raise InputError(f"Cannot write {max(outputs, key=outputs.count)}: two outputs would get this name.")
    for path in outputs:
        if not (is_radiotherapy and path.is_dir()):
            check_writable(path.parent, file_names(path), protected)

    job = ImageJob(carrier, _grid_of(grid), spacing_mm, kind, fill, series, scale, added, force)
    if is_radiotherapy:
        pull = carrier.field if to_dicom else lambda: carrier.field(job.output_grid())
        route = Route(pull, carrier.points, carrier.source, carrier.target, job.check_side)
        notes = carry_files(route, paths, output, added, scale)
    else:
        notes = []
        names = [name for path in routes.values() for name in file_names(path)]
        with staged(outputs[0].parent, names) as scratch:
            for path, target in routes.items():
                if path in landmark_files:
                    notes += carry_landmarks(carrier, path, scratch / target.name, frame, force)
                else:
                    notes += job(path, scratch / target.name)
    if field_path:
        with staged(field_path.parent, file_names(field_path)) as scratch:
            write_field(carrier.field(job.output_grid()), scratch / field_path.name)
    return notes


def _paths(given: PathLike | Sequence[PathLike]) -> list[Path]:
    names: Any = given if isinstance(given, list | tuple) else [given]
    if not all(map(is_path, names)):
        raise InputError("apply takes paths; for images and points in memory, use Carrier.")
    return [Path(name).expanduser() for name in names]


def _destinations(paths: list[Path], output: Path) -> dict[Path, Path]:
    """Each input's output. A folder with image files stands for those, and any other is taken as DICOM."""
    files = [file for path in paths for file in _volumes_in(path) or [path]]
    if not files:
        raise InputError("Give at least one input.")
    if len(files) == 1 and files == paths and not output.is_dir():
        routes = {files[0]: output}
    elif has_suffix(output, _WRITTEN + points.SUFFIXES) and not output.is_dir():
        raise InputError(f"Cannot write {output}: several inputs need a folder. For a chain, write RESULT then RESULT.")
    else:
        routes = {file: output / _own_name(file) for file in files}
    for path, target in routes.items():
        if has_suffix(path, points.SUFFIXES):
            points.check_output(path, target)
        else:
            _checked_image_name(target)
    return routes


def _volumes_in(path: Path) -> list[Path]:
    if path.is_dir() and (path / RECORD).is_file():
        raise InputError(f"Cannot carry {path}: it is a result. For a chain, write RESULT then RESULT.")
    return list(filter(is_volume, visible(path))) if path.is_dir() else []


def _own_name(path: Path) -> str:
    return path.name if has_suffix(path, _WRITTEN + points.SUFFIXES) else f"{stem(path.absolute())}.nii.gz"


def _checked_image_name(path: Path) -> Path:
    if not has_suffix(path, _WRITTEN):
        raise InputError(f"Cannot write {path}: end an image's name in {', '.join(_WRITTEN[:-1])} or {_WRITTEN[-1]}.")
    return path


def _checked_kind(kind: str | None) -> str | None:
    if kind is not None and str(kind).lower() not in KINDS:
        raise InputError(f"Cannot use the kind {kind!r}: choose from {', '.join(KINDS)}.")
    return kind and kind.lower()


def _check_numbers(**options: Any) -> None:
    for name, value in options.items():
        lowest = -math.inf if name == "fill" else 0
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if value is not None and not (is_number and lowest < value < math.inf):
            raise InputError(f"Cannot use --{name} {value}: it must be a {'positive ' * (lowest == 0)}number.")


def _refuse_unused(user: str, is_used: bool, **options: Any) -> None:
    given = [name for name, value in options.items() if value is not None]
    if given and not is_used:
        raise InputError(f"Cannot use --{given[0]} here: it is for {user}.")


def _grid_of(source: Grid | ImageSource) -> Grid | None:
    if source is None or isinstance(source, Grid):
        return source
    is_dose = is_path(source) and modality(Path(source).expanduser()) == "RTDOSE"
    return (read_dose(Path(source).expanduser()).image if is_dose else read_image(source, "grid")).grid
