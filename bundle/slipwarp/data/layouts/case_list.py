"""A list of cases, each a fixed and a moving scan with optional landmarks, labels and organs."""

from pathlib import Path
from typing import Any

from slipwarp.data.labels import LabelValues
from slipwarp.data.layouts.files import listed_path, stem
from slipwarp.data.layouts.pair_list import Entry
from slipwarp.data.layouts.records import Pair, Patient, ScanFiles


def patients(entries: list[Entry], folder: Path) -> list[Patient]:
    if faulty := next((entry for entry in entries if entry.fault), None):
        raise ValueError(f"{faulty.place}: {faulty.fault}")
    return [case(entry.cells, folder) for entry in entries]


def case(entry: Any, folder: Path, label_values: LabelValues = None) -> Patient:
    fixed, moving = (_scan(entry, role, folder, label_values) for role in ("fixed", "moving"))
    name = str(entry.get("name") or f"{fixed.name}-{moving.name}")
    if (fixed.points_path is None) != (moving.points_path is None):
        raise ValueError(f"case {name} needs both fixed_points and moving_points, or neither")
    organs = entry.get("organs")
    if organs is not None and not (isinstance(organs, list) and all(isinstance(organ, str) for organ in organs)):
        raise ValueError(f"the organs of case {name} are not a list of names")
    return Patient(name, (fixed, moving), (Pair(name, fixed, moving, None if organs is None else tuple(organs)),))


def _scan(entry: Any, role: str, folder: Path, label_values: LabelValues) -> ScanFiles:
    def given(*keys: str) -> Path | None:
        return next((listed_path(entry[key], folder) for key in keys if entry.get(key)), None)

    if not isinstance(entry, dict) or (path := given(role, f"{role}_image")) is None:
        raise ValueError(f"the entry {str(entry)[:80]} names no '{role}' scan")
    return ScanFiles(stem(path), path, given(f"{role}_points"), given(f"{role}_labels", f"{role}_label"), label_values)
