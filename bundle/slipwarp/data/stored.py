"""A result folder, opened again."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from slipwarp.data.images import naming, read_field
from slipwarp.data.outputs import recover
from slipwarp.geometry import Field, Grid, Image

FORMAT_VERSION = 1
FIELD, WARPED, RECORD = FILES = "field.nii.gz", "warped.nii.gz", "result.json"

Side = Literal["fixed", "moving"]
ScanRecord = Mapping[str, Any]
"""What is known of a scan: its `Image.source`, `shape` and `affine_lps_mm`. It may be empty."""


@dataclass(frozen=True)
class StoredResult:
    """`record` is the content of `result.json`."""

    folder: Path
    record: dict[str, Any]

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> "StoredResult":
        folder = Path(folder).expanduser()
        recover(folder)
        with naming(str(folder)):
            if not (folder / RECORD).is_file():
                raise ValueError(f"it has no {RECORD}, so it is not a finished result")
        with naming(str(folder / RECORD)):
            record = json.loads((folder / RECORD).read_bytes())
            if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
                raise ValueError("it has no format_version, so slipwarp did not write it")
            if record["format_version"] > FORMAT_VERSION:
                raise ValueError("a newer slipwarp wrote it; upgrade this one")
        return cls(folder, record)

    @cached_property
    def field(self) -> Field:
        return read_field(self.folder / FIELD)

    def source(self, side: Side) -> dict[str, Any]:
        """That scan's `Image.source`, `shape` and `affine_lps_mm`. Empty for results of slipwarp 0.1."""
        return self.record.get("inputs", {}).get(side, {})

    def grid(self, side: Side) -> Grid | None:
        return recorded_grid(self.source(side))


def described(scan: Image) -> dict[str, Any]:
    """A scan as `result.json` records it."""
    return {**scan.source, **described_grid(scan.grid)}


def described_grid(grid: Grid) -> dict[str, Any]:
    return {"shape": grid.shape, "affine_lps_mm": grid.affine.tolist()}


def recorded_grid(scan: ScanRecord) -> Grid | None:
    return Grid(scan["shape"], scan["affine_lps_mm"]) if "shape" in scan else None


def listed_images(record: Path) -> list[str] | None:
    """The images beside a record that its `files` names, or None if there is no such record."""
    try:
        listed = json.loads(record.read_bytes())["files"]
        return [path.name for path in record.parent.glob("*.nii.gz") if path.name in listed]
    except (OSError, ValueError, KeyError, TypeError):
        return None
