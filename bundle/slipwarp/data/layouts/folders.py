"""Plain folders: one for each patient with a scan for each phase, or one of scans that are each a patient."""

import re
from itertools import islice
from pathlib import Path

from slipwarp.data.layouts.files import is_volume, stem, visible
from slipwarp.data.layouts.records import Patient, ScanFiles, pairs_against

NOT_A_SCAN = re.compile(r"(.*[-_. ])?(label|mask|seg|segmentation|dose)s?", re.IGNORECASE)
_NOT_A_PATIENT = {"images", "scans", "train", "training", "val", "validation"}


def patients(source: Path) -> list[Patient]:
    if not source.is_dir() or _is_dicom(source):
        readable = source.is_dir() or is_volume(source)
        return [Patient(stem(source), (_scan(source, _by_name(visible(source.parent))),))] if readable else []
    found = [Patient(scan.name, (scan,)) for scan in _scans(source)]
    for folder in visible(source):
        if folder.is_dir() and not NOT_A_SCAN.fullmatch(folder.name) and (scans := _scans(folder)):
            if folder.name.lower() in _NOT_A_PATIENT:  # Its scans would pass for one patient's phases.
                raise ValueError(f"its folder '{folder.name}' does not look like one patient; give that folder itself")
            found.append(Patient(folder.name, scans, pairs_against(folder.name, scans[0], scans)))
    return found


def _scans(folder: Path) -> tuple[ScanFiles, ...]:
    entries = visible(folder)
    beside = _by_name(entries)
    scans: dict[str, ScanFiles] = {}
    for path in entries:
        if not NOT_A_SCAN.fullmatch(stem(path)) and (is_volume(path) or (path.is_dir() and _is_dicom(path))):
            if other := scans.get(stem(path)):
                raise ValueError(f"{other.path} and {path.name} are two scans of one name; remove or rename one")
            scans[stem(path)] = _scan(path, beside)
    return tuple(scans.values())


def _by_name(entries: list[Path]) -> dict[str, Path]:
    return {stem(path).lower(): path for path in entries}


def _scan(path: Path, beside: dict[str, Path]) -> ScanFiles:
    name = stem(path).lower()
    points = beside.get(f"{name}.csv") or beside.get(f"{name}.tsv") or beside.get(f"{name}.pts")
    return ScanFiles(stem(path), path, points, beside.get(f"{name}_labels"))


def _is_dicom(folder: Path) -> bool:
    """Whether it holds two or more slices, which often have no suffix, and no other scan."""
    files = [path for path in visible(folder) if path.is_file() and path.name.upper() != "DICOMDIR"]
    slices = (path for path in files if path.suffix.lower() == ".dcm" or _has_dicom_mark(path))
    scans = (path for path in files if is_volume(path) and not NOT_A_SCAN.fullmatch(stem(path)))
    return not any(scans) and len(list(islice(slices, 2))) == 2


def _has_dicom_mark(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(132)[128:] == b"DICM"
