"""The rows of a list of pairs: JSON, or a table as a spreadsheet saves it."""

import csv
import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from slipwarp.data.layouts.files import read_json

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
SIDES = ("fixed", "moving")
INPUTS = (
    *(*SIDES, "lung_mask", "initial"),
    *(f"{side}_{kind}" for side in SIDES for kind in ("mask", "series", "points", "labels")),
)
COLUMNS = ("name", "organs", *INPUTS)
_NAMES = ("name", "case", "case_name", "case_id", "pair", "id")
_SYNONYMS = {"image": "", "scan": "", "label": "labels", "landmarks": "points"}


@dataclass(frozen=True)
class Entry:
    """One pair's cells that are not empty, by their names in `COLUMNS`. `fault` says why they cannot be trusted."""

    place: str
    cells: dict[str, Any]
    fault: str | None = None


def read_entries(path: Path) -> list[Entry]:
    if not path.is_file():
        raise ValueError("it is a folder, not a list of pairs" if path.is_dir() else "there is no such file")
    if path.suffix.lower() == ".json":
        content = read_json(path)
        return entries_of(content.get("pairs") if isinstance(content, dict) else content)
    try:
        return _table_entries(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError("it is not UTF-8 text; in a spreadsheet, save it as 'CSV UTF-8'") from error


def entries_of(items: Any) -> list[Entry]:
    """From objects with a key for each column, or from (fixed, moving) pairs."""
    if not isinstance(items, Iterable) or isinstance(items, str | Mapping):
        raise ValueError("it is not a list of pairs")
    entries = []
    for number, item in enumerate(items, start=1):
        place = f"entry {number}"
        if isinstance(item, list | tuple) and len(item) == 2:
            item = dict(zip(SIDES, item, strict=True))
        if isinstance(item, Mapping):
            entries.append(Entry(place, _cells(_columns(list(item), place), list(item.values()))))
        else:
            entries.append(Entry(place, {}, "it is neither an object nor two paths"))
    return entries


def _table_entries(text: str) -> list[Entry]:
    """The header is the first line that names both scans, and its separator is the table's."""
    lines = io.StringIO(text).readlines()
    for start, line in enumerate(lines):
        for separator in ",;\t|":
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if set(SIDES) <= set(map(_spelled, header)):
                return _rows(header, lines, start + 1, separator)
    raise ValueError("no line names the columns 'fixed' and 'moving', separated by commas, semicolons or tabs")


def _rows(header: list[str], lines: list[str], start: int, separator: str) -> list[Entry]:
    columns, entries = _columns(header, f"line {start}"), []
    width = max(index for index, title in enumerate(header, start=1) if title.strip())
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    for row in reader:
        place, cells = f"line {start + reader.line_num}", _cells(columns, row)
        if any("\n" in cell for cell in cells.values()):  # An open quote swallows the rows after it.
            raise ValueError(f"a cell that ends on {place} spans several lines; a quote may be missing")
        is_comment = "".join(row).startswith("#") and not cells.keys() >= set(SIDES)
        if cells and not is_comment and not set(SIDES) <= set(map(_spelled, row)):
            fault = f"it has more cells than the header; put quotes around a path that holds {separator!r}"
            entries.append(Entry(place, cells, fault if "".join(row[width:]).strip() else None))
    return entries


def _spelled(title: object) -> str:
    """Letter case, spacing and words such as 'path' do not matter: 'Fixed Image Path' is 'fixed'."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(title)).lower())
    return "_".join(filter(None, (_SYNONYMS.get(word, word) for word in words if word not in ("path", "file"))))


def _columns(titles: Sequence[object], place: str) -> list[str | None]:
    """Each title's column, or None for the user's own notes. A mask that is misspelt must not pass for a note."""
    spelled = list(map(_spelled, titles))
    name = next((word for word in _NAMES if word in spelled), None)
    columns = ["name" if word == name else word if word in COLUMNS else None for word in spelled]
    for title, word, column in zip(titles, spelled, columns, strict=True):
        if column and columns.count(column) > 1:
            raise ValueError(f"{place} names the column '{column}' twice")
        if not column and (close := get_close_matches(word, set(COLUMNS) - set(columns), 1, 0.85)):
            raise ValueError(f"{place} has a column '{title}'; if that means '{close[0]}', spell it so")
    return columns


def _cells(columns: Sequence[str | None], values: Sequence[Any]) -> dict[str, Any]:
    cells = {}
    for column, value in zip(columns, values, strict=False):
        value = str(value).strip() if isinstance(value, str | int | float | os.PathLike) else value
        if column and column.endswith("series") and isinstance(value, str):
            value = re.sub(r"^(\d+)[.,]0+$", r"\1", value)  # As pandas writes a column of numbers with gaps.
        if column and value not in ("", None):
            cells[column] = re.split(r"[,;\s]+", value) if column == "organs" and isinstance(value, str) else value
    return cells
