"""Finds the phases of a 4D-CT, in the order of the breath."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from slipwarp.data import ImageSource, read_image, read_volumes
from slipwarp.data.cohort import published_4dct
from slipwarp.data.dicom import is_dicom
from slipwarp.data.images import is_path, naming, path_of
from slipwarp.data.layouts.files import is_volume, stem, visible
from slipwarp.data.layouts.folders import NOT_A_SCAN
from slipwarp.data.names import file_name, folded
from slipwarp.errors import InputError
from slipwarp.geometry import Image

Phases = dict[str, Image]
_OF_ALL_PHASES = re.compile(r"(?<![a-z])(avg|ave|average|mean|aip|mip|minip|midp)(?![a-z])", re.IGNORECASE)


def read_phases(source: ImageSource | Sequence[ImageSource], others: Sequence[Path] = ()) -> tuple[Phases, list[str]]:
    """The phases by names that can be folders', and a note on each scan of a folder that is left out.

    `others` are files that may lie among the phases and are none, such as a contour.
    """
    notes: list[str] = []
    if isinstance(source, list | tuple):
        phases = _named(list(map(path_of, source)), [read_image(s, f"phase {i}") for i, s in enumerate(source)])
    elif is_path(source) and (folder := Path(str(source)).expanduser()).is_dir():
        with naming(str(source)):
            phases, notes = _in_folder(folder, others)
    else:
        phases = _volumes(source)
    if len(phases) < 2:
        name = source if is_path(source) else "the phases"
        raise InputError(f"Cannot use {name}: two or more phases are needed, and it holds {len(phases)}.")
    return phases, notes


def choose_reference(names: Sequence[str], wanted: str | int | None) -> str:
    """By its name, or by the last number in its name. The default is the first phase."""
    if wanted is None:
        return names[0]
    word = folded(file_name(stem(Path(str(wanted))) if os.path.exists(str(wanted)) else str(wanted)))  # noqa: PTH110
    found = [name for name in names if folded(name) == word]
    if not found and word.removesuffix("%").isdecimal():
        numbers = {name: re.findall(r"\d+", name)[-1:] for name in names}
        found = [name for name in names if list(map(int, numbers[name])) == [int(word.removesuffix("%"))]]
    if len(found) != 1:
        raise InputError(f"Cannot use the reference {wanted}: choose one of the phases {', '.join(names)}.")
    return found[0]


def _in_folder(folder: Path, others: Sequence[Path]) -> tuple[Phases, list[str]]:
    if patients := published_4dct(folder):
        if len(patients) > 1:
            raise ValueError(f"it holds {len(patients)} patients; give the folder of one")
        return {scan.name: scan.image() for scan in patients[0].scans}, []
    skipped = {path.resolve() for path in others}
    files = [path for path in visible(folder) if is_volume(path) and path.resolve() not in skipped]
    reasons = {path: reason for path in files if (reason := _why_no_phase(stem(path)))}
    files = [path for path in files if path not in reasons]
    if len(files) < 2:
        return _volumes(files[0] if files and not _has_more(folder, files[0]) else folder), []
    scans = {path: read_image(path) for path in files}
    spacings = np.array([sorted(scan.grid.spacing_mm) for scan in scans.values()])
    usual = np.isclose(spacings, np.median(spacings, axis=0), rtol=0.05).all(1)
    if usual.mean() > 0.5:
        reasons |= dict.fromkeys(np.array(files)[~usual], "its voxel size is not the other phases'")
    files = [path for path in files if path not in reasons]
    return _named(files, [scans[path] for path in files]), [f"Left out {p.name}: {r}." for p, r in reasons.items()]


def _why_no_phase(name: str) -> str | None:
    if NOT_A_SCAN.fullmatch(name):
        return "by its name it is no scan"
    return "by its name it is made from all phases" if _OF_ALL_PHASES.search(name) else None


def _has_more(folder: Path, file: Path) -> bool:
    """Whether DICOM may lie beside this one image."""
    return any(path.is_dir() or is_dicom(path) for path in visible(folder) if path != file)


def _volumes(source: ImageSource) -> Phases:
    return {file_name(volume.source["series"]): volume for volume in read_volumes(source)}


def _named(paths: Sequence[Path | None], scans: Sequence[Image]) -> Phases:
    """After the files, or else their folders, or else by position."""
    files = [path for path in paths if path]
    for words in (map(stem, files), (path.parent.name for path in files)):
        names = list(map(file_name, words))
        if len(set(map(folded, filter(None, names)))) == len(scans):
            return dict(zip(names, scans, strict=True))
    return {str(index): scan for index, scan in enumerate(scans)}
