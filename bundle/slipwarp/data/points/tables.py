"""Landmark tables: one point a row, as people, spreadsheets and public datasets write them."""

import csv
import io
import re
from functools import partial

import numpy as np

from slipwarp.data.points.listing import DECIMALS, Listing

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9],\d{3}")
_AXES = {"xyz": "", "lps": "lps", "ras": "ras", "ijk": "voxel"}
_FRAME_COLUMNS = {"frame", "space", "system", "unit", "units"}
_UNITS = {"mm", "cm", "m", "px", "voxel", "voxels"}
_SUMMARIES = {"total", "sum", "mean", "average"}
_LABEL_COLUMNS = {"label", "name", "landmark"}

Row = tuple[int, list[str]]
"""A line's number and its cells."""


def parse_table(text: str) -> Listing:
    """Any table of points, elastix's included."""
    lines = text.replace("\N{MINUS SIGN}", "-").splitlines()
    rows, first, separator = _split(lines)
    for start in reversed(range(first)):
        if header := _header(*rows[start], lines[rows[start][0] - 1]):
            names, columns, words = header
            titles, body = rows[:start], rows[start + 1 :]
            units = {cell.strip("[]()").lower() for i, cell in enumerate(body[0][1]) if i in columns}
            if units and units <= _UNITS:
                words, body = words | units, body[1:]
            break
    else:
        # A damaged first point must not pass for a title.
        start = next(i for i, (_, cells) in enumerate(rows) if i == first or _is_damaged(cells, rows[first][1]))
        titles, body, names, words = rows[:start], rows[start:], [], set()
        columns = _unnamed_columns(titles, body[first - start :])
    body = [row for row in body if not (row[1][0] + " ").startswith("# ")]
    for line, _ in titles:
        title = re.sub(r"(?i)(voxel|pixel) (size|spacing).*", "", lines[line - 1])
        words |= {"ras"} if re.search(r"CoordinateSystem *= *0", title) else _words(title) - {"m"}  # Slicer's old RAS.
    words |= _elastix_words(titles, len(body), separator)
    stating = [i for i, name in enumerate(names) if _words(name) & _FRAME_COLUMNS]
    words |= {word for _, cells in body for i in stating if i < len(cells) for word in _words(cells[i])}
    notes = [[cell for i, cell in enumerate(cells) if i not in columns] for _, cells in body]
    if summary := {cell.lower().rstrip(":") for cell in notes[-1]} & _SUMMARIES:
        raise ValueError(f"line {body[-1][0]} says '{min(summary)}', so it is not a point; delete it")
    coordinates = coordinates_of(body, columns, len(names) or len(rows[first][1]))
    if "defined" in names:  # Slicer's tables give a point that is not placed a position all the same.
        coordinates[[cells[names.index("defined") :][:1] == ["0"] for _, cells in body]] = np.nan
    named = next((i for i, name in enumerate(names) if i not in columns and _words(name) & _LABEL_COLUMNS), None)
    labels = ["" if named is None else "".join(cells[named : named + 1]) for _, cells in body]
    return Listing(coordinates, words, notes, labels, partial(rewritten, text, separator, body, columns), bool(names))


def rewritten(text: str, separator: str, body: list[Row], columns: list[int], coordinates: np.ndarray) -> str:
    """The table with other coordinates. Its other lines and cells, line ends and decimal mark stay."""
    lines, written = text.splitlines(keepends=True), "".join(cells[i] for _, cells in body for i in columns)
    mark = "," if "," in written or (separator == ";" and "." not in written) else "."
    for (number, _), point in zip(body, coordinates, strict=True):
        if np.isnan(point).any():
            continue
        whole = lines[number - 1]
        line, stream = whole.splitlines()[0], io.StringIO()
        cells = _cells(line, separator)
        for column, value in zip(columns, point, strict=True):
            cells[column] = f"{value:z.{DECIMALS}f}".replace(".", mark)
        csv.writer(stream, delimiter=separator, lineterminator=whole[len(line) :]).writerow(cells)
        lines[number - 1] = stream.getvalue()
    return "".join(lines)


def _elastix_words(titles: list[Row], count: int, separator: str) -> set[str]:
    """elastix puts the count above the points, and above that "point", or "index", which is its default."""
    *keyword, stated = [" ".join(cells).strip().lower() for _, cells in titles] or [""]
    if not stated.isdecimal() or keyword not in ([], ["point"], ["index"]) or separator in ",;":
        return set()
    if int(stated) != count:
        raise ValueError(f"line {titles[-1][0]} promises {stated} points, and {count} follow")
    return {"lps"} if keyword == ["point"] else {"index", "index0"}


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = re.sub(r" (?=[(\[])", "", " ".join(line.split()))  # In a table of spaces, "x (mm)" is one cell.
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _split(lines: list[str]) -> tuple[list[Row], int, str]:
    """The rows that are not blank, the first to hold three numbers, and the separator that gives most such rows."""
    tables = []
    for separator in "\t;, ":
        cells = (_cells(line, separator) for line in lines)
        rows = [(n, [cell.strip() for cell in row]) for n, row in enumerate(cells, 1) if "".join(row).strip()]
        tables.append((rows, [i for i, (_, row) in enumerate(rows) if len(_numeric(row)) >= 3], separator))
    rows, full, separator = max(tables, key=lambda table: len(table[1]))
    if not full:
        raise ValueError("no line holds three numbers, and x, y and z are needed for each point")
    return rows, full[0], separator


def _numeric(cells: list[str]) -> list[int]:
    return [i for i, cell in enumerate(cells) if _NUMBER.fullmatch(cell)]


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()))


def _header(line: int, cells: list[str], text: str) -> tuple[list[str], list[int], set[str]] | None:
    """If the row names three axes: its names, the columns of the axes, and what those say of the frame."""
    names = cells if len(cells) >= 3 else re.split(r"[,;\s]+", text.strip())
    names = names[1:] if names[0] == "#" and text.startswith("# ") else names
    for axes, frame in _AXES.items():
        found = [[i for i, name in enumerate(names) if axis in _words(name)] for axis in axes]
        if all(found) and len({columns[0] for columns in found}) == 3:
            if max(map(len, found)) > 1:
                raise ValueError(f"line {line} names an axis twice; give each scan's points a file of their own")
            columns = [columns[0] for columns in found]
            stated = {name.lower() for name in names} & {"lps", "ras"}
            return names, columns, stated | _words(" ".join([frame, *(names[i] for i in columns)]))
    return None


def _is_damaged(cells: list[str], point: list[str]) -> bool:
    shared = set(_numeric(cells)) & set(_numeric(point))
    return not cells[0].startswith("# ") and len(shared) >= (1 if len(cells) == len(point) else 2)


def _unnamed_columns(titles: list[Row], body: list[Row]) -> list[int]:
    line, cells = body[0]
    columns = _numeric(cells)
    if titles and sum(map(bool, titles[-1][1])) >= 3 and not titles[-1][1][0].startswith("#"):
        raise ValueError(f"line {titles[-1][0]} does not name the columns x, y and z")
    counts_up = any(all(row[0] == str(n) for n, (_, row) in enumerate(body, start)) for start in (0, 1))
    if len(columns) == 4 and len(body) >= 3 and counts_up:
        return columns[1:]
    if len(columns) > 3:
        raise ValueError(f"line {line} holds {len(columns)} numbers; add a header that names x, y and z")
    return columns


def coordinates_of(body: list[Row], columns: list[int], width: int) -> np.ndarray:
    found = []
    for line, cells in body:
        if _numeric(cells[width:]):
            raise ValueError(f"line {line} has {len(cells)} cells, not {width}; with decimal commas, separate by ';'")
        for axis, column in zip("xyz", columns, strict=True):
            cell = cells[column] if column < len(cells) else ""
            if not _NUMBER.fullmatch(cell) or not np.isfinite(float(cell.replace(",", "."))):
                raise ValueError(f"line {line} has {repr(cell) if cell else 'nothing'} for {axis}, not a number")
            found.append((line, cell))
    commas = [(line, cell) for line, cell in found if "," in cell]
    if commas and (any("." in cell for _, cell in found) or all(_MAYBE_THOUSANDS.fullmatch(c) for _, c in commas)):
        line, cell = commas[0]
        raise ValueError(f"line {line} has '{cell}', whose comma may mark decimals or thousands; use decimal points")
    return np.array([float(cell.replace(",", ".")) for _, cell in found]).reshape(-1, 3)
