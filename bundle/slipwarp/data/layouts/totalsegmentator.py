"""The TotalSegmentator dataset: <id>/ct.nii.gz, with a mask for each structure in <id>/segmentations."""

from pathlib import Path

from slipwarp.data.layouts.files import stem, visible
from slipwarp.data.layouts.records import Patient, ScanFiles


def patients(root: Path) -> list[Patient]:
    found = []
    for folder in (root, *(path for path in visible(root) if path.is_dir())):
        entries = {stem(path).lower(): path for path in visible(folder)}
        if "ct" in entries:
            found.append(Patient(folder.name, (ScanFiles("ct", entries["ct"], None, entries.get("segmentations")),)))
    return found if any(patient.scans[0].has_labels for patient in found) else []
