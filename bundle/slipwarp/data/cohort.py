"""Datasets for training and evaluation: find the patients in any known layout, and split them."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from slipwarp.data.images import naming
from slipwarp.data.labels import LabelValues, given_names
from slipwarp.data.layouts import case_list, creatis, datalist, dirlab, folders, learn2reg, popi, totalsegmentator
from slipwarp.data.layouts.files import files_below, natural_key, read_json, visible
from slipwarp.data.layouts.pair_list import TABLE_SUFFIXES, entries_of, read_entries
from slipwarp.data.layouts.records import Pair, Patient, ScanFiles
from slipwarp.errors import InputError

__all__ = ["Pair", "Patient", "ScanFiles", "find_patients", "published_4dct", "split_patients"]

Source = str | os.PathLike[str]


def find_patients(source: Source | Sequence[Source], label_values: LabelValues = None) -> list[Patient]:
    """The patients in folders, scans, or lists in JSON or CSV, in natural order. No voxels or points are read yet."""
    given_names(label_values)  # A malformed option fails now, not in the middle of training.
    sources = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not sources or "" in sources:
        raise InputError("No dataset was given; name a folder of scans or a JSON list.")
    found = []
    for path in (Path(os.path.normpath(Path(each).expanduser().absolute())) for each in sources):
        with naming(str(path)):
            found += _read_source(path)
    patients = _named_apart(_joined(found))
    if label_values is not None:
        patients = [_with_label_values(patient, label_values) for patient in patients]
    return sorted(patients, key=lambda patient: natural_key(patient.name))


def split_patients(
    patients: Sequence[Patient], held_out: int | float | Sequence[str]
) -> tuple[list[Patient], list[Patient]]:
    """(training, validation). A count or a fraction holds out the last patients, and names pick them."""
    names = [patient.name for patient in patients]
    if isinstance(held_out, int | float):
        if not (0 <= held_out < 1 or (held_out > 0 and isinstance(held_out, int))):
            raise InputError(f"Cannot hold out {held_out} patients: give a count, a fraction below 1, or names.")
        count = max(1, round(held_out * len(names))) if 0 < held_out < 1 else int(held_out)
        chosen = set(names[max(len(names) - count, 0) :])
    else:
        chosen = {held_out} if isinstance(held_out, str) else {str(name) for name in held_out}
        if unknown := sorted(chosen - set(names)):
            known = ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")
            raise InputError(f"Cannot hold out {', '.join(unknown)}: the patients are {known}.")
    training = [patient for patient in patients if patient.name not in chosen]
    if not training:
        raise InputError(f"Holding out {len(chosen)} of {len(names)} patients leaves none to train on; hold out fewer.")
    return training, [patient for patient in patients if patient.name in chosen]


def published_4dct(folder: Path) -> list[Patient]:
    """The patients of DIR-Lab, POPI or CREATIS in a folder, whose files need more than a reader knows."""
    files = files_below(folder, (".img", ".txt", ".mhd", ".pts"))
    return [*dirlab.patients(files), *popi.patients(files), *creatis.patients(files)]


def _read_source(path: Path) -> list[Patient]:
    if not path.exists():
        raise ValueError("there is no such file or folder")
    if path.is_dir():
        patients = _read_folder(path)
    elif path.suffix.lower() in TABLE_SUFFIXES:
        patients = case_list.patients(read_entries(path), path.parent)
    else:
        patients = _read_list(path) if path.suffix.lower() == ".json" else folders.patients(path)
    if not patients:
        raise ValueError(
            "no scans were found; expected are NIfTI, MetaImage, NRRD or DICOM scans, a folder of them for each "
            "patient, a JSON or CSV list of them, or DIR-Lab, POPI, CREATIS, Learn2Reg or TotalSegmentator data"
        )
    return patients


def _read_folder(folder: Path) -> list[Patient]:
    lists = [path for path in visible(folder) if f"_{path.name.lower()}".endswith("_dataset.json")]
    if len(lists) > 1:
        raise ValueError(f"it holds both {lists[0].name} and {lists[1].name}; give the one to use")
    if lists:
        return _read_list(lists[0])
    if (folder / "imagesTr").is_dir():
        raise ValueError("it holds imagesTr but no dataset.json to say which scan is whose; give that file")
    if patients := totalsegmentator.patients(folder):
        return patients
    return published_4dct(folder) or folders.patients(folder)


def _read_list(path: Path) -> list[Patient]:
    with naming(str(path)):
        content = read_json(path)
        if isinstance(content, list):
            return case_list.patients(entries_of(content), path.parent)
        if not isinstance(content, dict) or not content.keys() & {*datalist.SECTIONS, *learn2reg.PAIR_LISTS}:
            raise ValueError("it is neither a list of cases nor a datalist with 'training' or 'validation' entries")
        layout = learn2reg if content.keys() & {"pairings", *learn2reg.PAIR_LISTS} else datalist
        return layout.patients(content, path.parent)


def _joined(patients: list[Patient]) -> list[Patient]:
    """Patients that share a scan become one, under the first one's name, so that no split can leak."""
    leader = list(range(len(patients)))

    def root(index: int) -> int:
        while leader[index] != index:
            index = leader[index]
        return index

    owners: dict[Path, int] = {}
    for index, patient in enumerate(patients):
        for scan in patient.scans:
            first, second = sorted((root(owners.setdefault(scan.path.resolve(), index)), root(index)))
            leader[second] = first
    groups: dict[int, list[Patient]] = {}
    for index, patient in enumerate(patients):
        groups.setdefault(root(index), []).append(patient)
    return [_as_one(group) for group in groups.values()]


def _as_one(group: list[Patient]) -> Patient:
    scans: dict[Path, ScanFiles] = {}
    for scan in (scan for patient in group for scan in patient.scans):
        known = scans.setdefault(scan.path.resolve(), scan)
        if scan.has_labels and not known.has_labels:
            scans[scan.path.resolve()] = replace(known, labels_path=scan.labels_path, label_values=scan.label_values)
    pairs = dict.fromkeys(pair for patient in group for pair in patient.pairs)
    return Patient(group[0].name, tuple(scans.values()), tuple(pairs))


def _named_apart(patients: list[Patient]) -> list[Patient]:
    """Namesakes, as from two hospitals' case1, get the name of the nearest folder that tells them apart."""
    counts = Counter(patient.name for patient in patients)
    for name in (name for name, count in counts.items() if count > 1):
        paths = {i: patient.scans[0].path for i, patient in enumerate(patients) if patient.name == name}
        common = os.path.commonpath(list(paths.values()))
        routes = {i: path.relative_to(common).parts for i, path in paths.items()}
        depth = next(n for n in range(1, 99) if len({route[:n] for route in routes.values()}) == len(routes))
        for i, route in routes.items():
            prefix = "-".join(route[:depth])
            pairs = tuple(replace(pair, name=f"{prefix}-{pair.name}") for pair in patients[i].pairs)
            patients[i] = Patient(f"{prefix}-{name}", patients[i].scans, pairs)
    return patients


def _with_label_values(patient: Patient, label_values: LabelValues) -> Patient:
    values = label_values if isinstance(label_values, str | None) else dict(label_values)

    def told(scan: ScanFiles) -> ScanFiles:
        return replace(scan, label_values=values)

    pairs = tuple(replace(pair, fixed=told(pair.fixed), moving=told(pair.moving)) for pair in patient.pairs)
    return Patient(patient.name, tuple(map(told, patient.scans)), pairs)
