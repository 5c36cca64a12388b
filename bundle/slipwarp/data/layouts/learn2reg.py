"""A Learn2Reg task: scans named <task>_<case>_<modality>, with companions of the same name in sibling folders."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from slipwarp.data.labels import ORGANS
from slipwarp.data.layouts import datalist
from slipwarp.data.layouts.files import listed_path, natural_key, stem
from slipwarp.data.layouts.records import Pair, Patient, ScanFiles, pairs_against
from slipwarp.data.points import read_points
from slipwarp.errors import InputError
from slipwarp.geometry import Image

PAIR_LISTS = ("training_paired_images", "registration_val", "registration_test")


class Learn2RegScan(ScanFiles):
    """Points are voxel indices from 0, and each task numbers its labels in its own way."""

    def labels(self, organs: Sequence[str] = ORGANS) -> Image | None:
        if self.has_labels and self.label_values is None:
            raise InputError(f"Cannot use {self.labels_path}: the task does not name its labels; set label_values.")
        return super().labels(organs)

    def _read_points(self, path: Path) -> np.ndarray:
        return read_points(path, self.image().grid)


def patients(content: dict[str, Any], folder: Path) -> list[Patient]:
    def scan(entry: Any, key: str) -> ScanFiles:
        if not isinstance(entry, dict) or key not in entry:
            raise ValueError(f"the entry {str(entry)[:80]} names no '{key}' scan")
        return _scan(listed_path(entry[key], folder), content.get("labels"))

    listed = [entry for key in PAIR_LISTS[:2] for entry in content.get(key) or ()]
    # Test scans are listed even where they are withheld.
    listed += [entry for entry in content.get(PAIR_LISTS[2]) or () if (folder / entry.get("fixed", "")).exists()]
    pairs = [_pair(scan(entry, "fixed"), scan(entry, "moving")) for entry in listed]
    scans = {scan(entry, "image") for entry in content.get("training") or ()}
    scans |= {scan(entry, role) for entry in listed for role in ("fixed", "moving")}
    cases: dict[str, list[ScanFiles]] = {}
    for each in sorted(scans, key=lambda each: natural_key(each.name)):
        cases.setdefault(each.name.rpartition("_")[0] or each.name, []).append(each)
    found = [
        Patient(name, tuple(own), () if pairs else pairs_against(name, own[0], own)) for name, own in cases.items()
    ]
    # Each pair joins the case, or the two cases, whose scans it shares.
    return found + [Patient(pair.name, (pair.fixed, pair.moving), (pair,)) for pair in pairs]


def _companion(path: Path, kind: str, name: str) -> Path | None:
    other = path.parent.with_name(path.parent.name.replace("images", kind)) / name
    return other if other != path and other.exists() else None


def _points(path: Path, kind: str) -> Path | None:
    return _companion(path, kind, f"{stem(path)}.csv")


def _modality(path: Path) -> str:
    return stem(path).rpartition("_")[2].lstrip("0") or "0"


def _scan(path: Path, tables: Any) -> ScanFiles:
    table = tables.get(_modality(path)) if isinstance(tables, dict) else None
    values = datalist.label_values(table if isinstance(table, dict) else tables)
    points = _points(path, "landmarks") or _points(path, "keypoints")
    return Learn2RegScan(stem(path), path, points, _companion(path, "labels", path.name), values)


def _pair(fixed: ScanFiles, moving: ScanFiles) -> Pair:
    """Only points of one kind correspond. With three scans a case, each pair has its own, as in keypoints01Tr."""
    name, digits = f"{fixed.name}-{moving.name}", "".join(sorted(_modality(scan.path) for scan in (fixed, moving)))
    for kind in (f"landmarks{digits}", "landmarks", f"keypoints{digits}", "keypoints"):
        if (first := _points(fixed.path, kind)) and (second := _points(moving.path, kind)):
            return Pair(name, replace(fixed, points_path=first), replace(moving, points_path=second))
    return Pair(name, replace(fixed, points_path=None), replace(moving, points_path=None))
