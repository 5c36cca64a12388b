"""3D Slicer's markups: .mrk.json, and the older .fcsv."""

import csv
import json
import re
from functools import partial
from typing import Any

import numpy as np

from slipwarp.data.points.listing import DECIMALS, Listing
from slipwarp.data.points.tables import coordinates_of, rewritten

# Slicer checks this name; it is not fetched.
_SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/"
    "Modules/Loadable/Markups/Resources/Schema/markups-schema-v1.0.0.json#"
)
_MILLIMETRES = {"mm": 1.0, "um": 1e-3}
_FCSV_FRAMES = {"0": "ras", "1": "lps", "2": "ijk"}
_FCSV_COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID"
_FCSV_STATUS, _FCSV_UNPLACED = slice(14, 15), (["0"], ["3"])  # Slicer 5 adds this column, and does not name it.


def parse_markups(text: str) -> Listing:
    """Every control point of every markup, in the first one's frame."""
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not valid JSON ({error.msg})") from error
    if not isinstance(document, dict) or not any(m.get("controlPoints") for m in document.get("markups", [])):
        raise ValueError("it holds no 3D Slicer markups with control points")
    markups = document["markups"]
    frame = _frame(markups[0])
    points = [(point, _scale(markup, frame)) for markup in markups for point in markup.get("controlPoints", [])]
    coordinates = np.array([_position(point, n) * scale for n, (point, scale) in enumerate(points, 1)])

    def text_with(coordinates: np.ndarray) -> str:
        for (point, scale), position in zip(points, coordinates, strict=True):
            if not np.isnan(position).any():
                point["position"] = (position / scale).round(DECIMALS).tolist()
        for measurement in (entry for markup in markups for entry in markup.get("measurements", [])):
            measurement.pop("value", None)  # A length or angle of the old points.
        return json.dumps(document, indent=4, ensure_ascii=False) + "\n"

    labels = [str(point.get("label", "")) for point, _ in points]
    notes = [[label, str(point.get("description", ""))] for label, (point, _) in zip(labels, points, strict=True)]
    return Listing(coordinates, {frame}, notes, labels, text_with)


def new_markups(points_mm: np.ndarray, labels: list[str], descriptions: list[str]) -> str:
    points = [
        {"label": label, "description": description}
        | ({"positionStatus": "undefined"} if np.isnan(point).any() else {"position": point.round(DECIMALS).tolist()})
        for point, label, description in zip(points_mm, labels, descriptions, strict=True)
    ]
    markup = {"type": "Fiducial", "coordinateSystem": "LPS", "controlPoints": points}
    return json.dumps({"@schema": _SCHEMA, "markups": [markup]}, indent=4, ensure_ascii=False) + "\n"


def parse_fcsv(text: str) -> Listing:
    comments = (re.fullmatch(r"# *(\w+) *= *(.*)", line.rstrip(", \t")) for line in text.splitlines())
    settings = {match[1].lower(): match[2] for match in comments if match}
    names = settings.get("columns", _FCSV_COLUMNS).split(",")
    rows = [(n, next(csv.reader([line]), [])) for n, line in enumerate(text.splitlines(), 1)]
    body = [(n, [c.strip() for c in cells]) for n, cells in rows if "".join(cells).strip() and cells[0][:1] != "#"]
    if not body:
        raise ValueError("it holds no points")
    columns = [1, 2, 3]
    placed = np.array([cells[_FCSV_STATUS] not in _FCSV_UNPLACED for _, cells in body])
    coordinates = np.full((len(body), 3), np.nan)
    usable = [row for row, is_placed in zip(body, placed, strict=True) if is_placed]
    coordinates[placed] = coordinates_of(usable, columns, max(len(cells) for _, cells in body))
    entries = [dict(zip(names, cells, strict=False)) for _, cells in body]
    labels = [entry.get("label", "") for entry in entries]
    notes = [[entry.get("label", ""), entry.get("desc", "")] for entry in entries]
    # Versions of Slicer that wrote no frame differ from today's in what they meant.
    frame = settings.get("coordinatesystem", "unstated").lower()
    words = {_FCSV_FRAMES.get(frame, frame if frame in _FCSV_FRAMES.values() else "unstated")}
    return Listing(coordinates, words, notes, labels, partial(rewritten, text, ",", body, columns))


def _frame(markup: dict[str, Any]) -> str:
    frame = markup.get("coordinateSystem", "LPS")  # The schema's default, as with the unit.
    if frame not in ("LPS", "RAS"):
        raise ValueError(f"its coordinateSystem is {frame!r}, not LPS or RAS")
    return frame.lower()


def _scale(markup: dict[str, Any], frame: str) -> np.ndarray:
    """From this markup's coordinates to millimetres in `frame`."""
    if markup.get("type") in ("Plane", "ROI"):
        raise ValueError(f"it holds a {markup['type']} markup, which its points do not define; save the others apart")
    unit = markup.get("coordinateUnits", "mm")
    unit = unit[0] if isinstance(unit, list) else unit
    if unit not in _MILLIMETRES:
        raise ValueError(f"its coordinateUnits is {unit!r}, not mm or um")
    return _MILLIMETRES[unit] * np.array([1, 1, 1] if _frame(markup) == frame else [-1, -1, 1])


def _position(point: dict[str, Any], number: int) -> np.ndarray:
    position = point.get("position")
    if point.get("positionStatus", "defined") != "defined" or not position:
        return np.full(3, np.nan)
    if len(position) != 3 or not all(isinstance(value, int | float) and np.isfinite(value) for value in position):
        raise ValueError(f"point {number} has the position {position}, not three numbers")
    return np.array(position, np.float64)
