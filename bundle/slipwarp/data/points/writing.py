"""Writes moved landmarks in their file's own format, or as CSV or Slicer markups."""

from decimal import Decimal
from pathlib import Path

import numpy as np

from slipwarp.data.outputs import staged, write_table
from slipwarp.data.points.landmarks import SUFFIXES, Landmarks
from slipwarp.data.points.listing import DECIMALS
from slipwarp.data.points.slicer import new_markups
from slipwarp.data.stored import ScanRecord
from slipwarp.errors import InputError


def check_output(source: Path, output: Path) -> None:
    """Refuse a name that promises a format which these landmarks cannot be written in."""
    own, wanted = source.suffix.lower(), output.suffix.lower()
    both_tables = wanted in SUFFIXES and not {own, wanted} & {".fcsv", ".json"}
    if wanted not in (own, ".csv", ".json") and not both_tables:
        raise InputError(
            f"Cannot write {output}: for landmarks, end its name like the input's, in .csv or in .mrk.json."
        )


def write_landmarks(landmarks: Landmarks, points_mm: np.ndarray, output: Path, scan: ScanRecord) -> str:
    """The file of `landmarks` with other points, which lie on `scan`. Returns the frame that it is written in."""
    check_output(landmarks.path, output)
    suffix, frame = output.suffix.lower(), "lps"
    labels = [label or str(n) for n, label in enumerate(landmarks.listing.labels, 1)]
    notes = zip(landmarks.listing.notes, landmarks.listing.labels, strict=True)
    descriptions = ["; ".join(cell for cell in cells if cell not in ("", label)) for cells, label in notes]
    if suffix == landmarks.path.suffix.lower() or suffix not in (".csv", ".json"):
        text, frame = landmarks.text_with(points_mm, scan), landmarks.frame
    elif suffix == ".json":
        text = new_markups(points_mm, labels, descriptions)
    else:
        rows = zip(labels, map(_cells, points_mm), descriptions, strict=True)
        write_table([{"label": label, **cells, "description": text} for label, cells, text in rows], output)
        return frame
    with staged(output.parent, [output.name]) as scratch:
        (scratch / output.name).write_bytes(text.encode())
    return frame


def _cells(point: np.ndarray) -> dict[str, object]:
    """Decimals, which `write_table` leaves as they are."""
    cells = ("" if np.isnan(value) else Decimal(f"{value:z.{DECIMALS}f}") for value in point)
    return dict(zip(("x_lps_mm", "y_lps_mm", "z_lps_mm"), cells, strict=True))
