"""The datalist JSON of MONAI and the Medical Segmentation Decathlon."""

from pathlib import Path
from typing import Any

from slipwarp.data.layouts import case_list
from slipwarp.data.layouts.files import listed_path, stem
from slipwarp.data.layouts.records import Patient, ScanFiles

SECTIONS = ("training", "validation")


def patients(content: dict[str, Any], folder: Path) -> list[Patient]:
    values = label_values(content.get("labels"))
    found = []
    for entry in (entry for section in SECTIONS for entry in content.get(section) or ()):
        entry = {"image": entry} if isinstance(entry, str) else entry
        if isinstance(entry, dict) and "image" in entry:
            path, label = listed_path(entry["image"], folder), entry.get("label")
            labels = listed_path(label, folder) if label and isinstance(label, str) else None  # Else it is a class.
            found.append(Patient(stem(path), (ScanFiles(stem(path), path, None, labels, values),)))
        else:
            found.append(case_list.case(entry, folder, values))
    return found


def label_values(table: Any) -> dict[str, list[int]] | None:
    """From the list's own table, which is {"1": "liver"} in the Decathlon and {"liver": 1} in nnU-Net."""
    values: dict[str, list[int]] = {}
    for key, entry in table.items() if isinstance(table, dict) else ():
        name, numbers = (entry, key) if key.isdecimal() else (key, entry)
        for number in numbers if isinstance(numbers, list) else [numbers]:
            if isinstance(name, str) and str(number).isdecimal() and int(number):
                values.setdefault(name, []).append(int(number))
    return values or None
