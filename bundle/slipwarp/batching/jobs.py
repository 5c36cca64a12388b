"""Turns a list's entries into jobs, each with a folder of its own inside the output folder."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slipwarp.data.images import naming
from slipwarp.data.layouts.files import listed_path, located, stem
from slipwarp.data.layouts.pair_list import SIDES, Entry, entries_of, read_entries
from slipwarp.data.names import file_name, folded

SUMMARY = "summary.csv"
_GUIDES = ("fixed_mask", "moving_mask", "lung_mask", "initial")
_LABELS = ("fixed_labels", "moving_labels")


@dataclass(frozen=True)
class Job:
    """`base` is the folder that the entry's paths are relative to, and `origin` names the entry in errors."""

    name: str
    entry: Entry
    base: Path
    origin: str

    @property
    def folder(self) -> str:
        folder = file_name(self.name)
        return f"{folder}_" if folded(folder) == SUMMARY else folder

    def files(self, with_labels: bool) -> dict[str, Path]:
        """What the registration reads, by the keywords of `slipwarp.register`."""
        cells = self.entry.cells
        with naming(self.origin):
            if self.entry.fault:
                raise ValueError(self.entry.fault)
            if missing := [side for side in SIDES if side not in cells]:
                raise ValueError(f"it names no {missing[0]} scan")
            keys = (*SIDES, *_GUIDES, *_LABELS * with_labels)
            return {key: listed_path(cells[key], self.base) for key in keys if key in cells}

    def series(self) -> dict[str, Any]:
        return {f"{side}_series": self.entry.cells.get(f"{side}_series") for side in SIDES}

    def mentioned(self) -> list[Path]:
        """Every file that the entry names, whether it exists or not."""
        cells = (self.entry.cells.get(key) for key in (*SIDES, *_GUIDES, *_LABELS))
        return [located(cell, self.base) for cell in cells if isinstance(cell, str) and "\0" not in cell]


def read_jobs(pairs: Any) -> list[Job]:
    """From a list's file, or from its entries, whose paths are then relative to the working folder."""
    in_file = isinstance(pairs, str | os.PathLike)
    title = str(pairs) if in_file else "the pairs"
    with naming(title):
        path = Path(pairs).expanduser().absolute() if in_file else None
        entries, base = (read_entries(path), path.parent) if path else (entries_of(pairs), Path.cwd())
        if not entries:
            raise ValueError("it lists no pair")
        names = _names(entries)
        jobs = [Job(name, e, base, f"{e.place} of {title}") for name, e in zip(names, entries, strict=True)]
        owners: dict[str, Job] = {}
        for job in jobs:
            if (first := owners.setdefault(folded(job.folder), job)) is not job:
                raise ValueError(
                    f"{first.entry.place} and {job.entry.place} would share the folder '{job.folder}'; "
                    "give them different names"
                )
    return jobs


def _names(entries: Sequence[Entry]) -> list[str]:
    """A pair without a name is called after its scans, with as many of their folders as tell such pairs apart."""
    unnamed = [entry for entry in entries if "name" not in entry.cells]
    choices = ([_after_scans(entry, depth) for entry in unnamed] for depth in range(1, 9))
    made, seen, names = iter(max(choices, key=lambda found: len(set(map(folded, found))))), Counter[str](), []
    for entry in entries:
        name = str(entry.cells["name"]) if "name" in entry.cells else next(made)
        seen[folded(name)] += 1
        names.append(name if "name" in entry.cells or seen[folded(name)] == 1 else f"{name}-{seen[folded(name)]}")
    return names


def _after_scans(entry: Entry, depth: int) -> str:
    paths = [Path(str(entry.cells[side]).replace("\\", "/")) for side in SIDES if side in entry.cells]
    routes = ([part for part in (*path.parent.parts, stem(path)) if part.strip("./")] for path in paths)
    return "-".join("_".join(route[-depth:]) for route in routes) or entry.place
