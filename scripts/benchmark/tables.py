"""The benchmark's tables, and its plot of error against time."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from slipwarp.configuration import PRESETS
from slipwarp.data.outputs import write_table

from .measuring import Row

_TITLES = {
    "tre_mm": "Landmark error, mm",
    "tre_wall_mm": "At the wall, mm",
    "dice_mean": "Dice, %",
    "folding_off_wall_pct": "Folding off the wall, %",
    "seconds": "Seconds",
    "peak_gib": "Peak GiB",
}


def write_features(rows: Sequence[Row], folder: Path) -> None:
    """The Markdown has a row for each feature, and a column for each interface and size."""
    write_table(rows, folder / "features.csv")
    table: dict[str, Row] = {}
    columns = dict.fromkeys(
        sorted((f"{row['interface']}, {row['size']}" for row in rows), key=lambda c: "small" not in c)
    )
    for row in rows:
        cell = "failed" if "failure" in row else f"{row['seconds']:.2f} s, {row['peak_gib']:.1f} GiB"
        table.setdefault(row["feature"], {"Feature": row["feature"], **columns})[
            f"{row['interface']}, {row['size']}"
        ] = cell
    (folder / "features.md").write_text(_markdown(list(table.values())), encoding="utf-8")


def write_comparison(rows: Sequence[Row], folder: Path) -> None:
    write_table(rows, folder / "comparison.csv")
    summary = summarised(rows)
    keys = [key for key in ("list", "method", "cases", *_TITLES) if any(key in row for row in summary)]
    titled = [{_TITLES.get(key, key.capitalize()): row.get(key) for key in keys} for row in summary]
    (folder / "comparison.md").write_text(_markdown(titled), encoding="utf-8")


def summarised(rows: Sequence[Row]) -> list[Row]:
    """Means for each list and method, and the highest peak. A failed case leaves no means: they would flatter."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row["list"], row["method"]), []).append(row)
    summary = []
    for (name, method), group in groups.items():
        failed = sum("failure" in row for row in group)
        line: Row = {
            "list": name,
            "method": method,
            "cases": f"{failed} of {len(group)} failed" if failed else len(group),
        }
        for key in () if failed else _TITLES:
            if values := [row[key] for row in group if key in row]:
                line[key] = max(values) if key == "peak_gib" else float(np.mean(values))
        summary.append(line)
    return summary


def plot(rows: Sequence[Row], path: Path) -> None:
    """A panel for each list: its landmark error, or else what its Dice lacks."""
    panels: dict[str, list[Row]] = {}
    for line in summarised(rows):
        if "tre_mm" in line or "dice_mean" in line:
            panels.setdefault(line["list"], []).append(line)
    if not panels:
        return
    figure = Figure((4 * len(panels) + 2, 4), layout="constrained")
    tools, handles = list(dict.fromkeys(row["method"].removesuffix("-tuned") for row in rows)), {}
    for axes, (name, lines) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        by_landmarks = "tre_mm" in lines[0]
        for line in lines:
            place = line["seconds"], line["tre_mm"] if by_landmarks else 100 - line["dice_mean"]
            method = line["method"]
            is_ours, colour = method in PRESETS, f"C{tools.index(method.removesuffix('-tuned'))}"
            marker = "o" if is_ours else "D" if method.endswith("-tuned") else "s"
            (handles[f"slipwarp {method}" if is_ours else method],) = axes.plot(*place, marker, color=colour)
        error = _TITLES["tre_mm"] if by_landmarks else "100 - Dice, %"
        axes.set(xscale="log", yscale="log", xlabel="Seconds a pair", ylabel=error)
        axes.set_title(name, parse_math=False)
        for axis, steps in ((axes.xaxis, (1, 2, 5)), (axes.yaxis, (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8))):
            axis.set_major_locator(LogLocator(subs=steps))
            axis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axis.set_minor_formatter(NullFormatter())
        axes.margins(0.12)
        low, high = axes.get_ylim()
        axes.set_ylim(low / 1.15, high * 1.15)  # So that a tie does not look like a gap.
        axes.grid(alpha=0.3)
    figure.legend(handles.values(), handles, loc="outside right center")
    figure.savefig(path, dpi=130)


def _markdown(rows: Sequence[Row]) -> str:
    def cell(value: object) -> str:
        text = "" if value is None else f"{value:.2f}" if isinstance(value, float) else " ".join(str(value).split())
        return re.sub(r"([\\|<\[*`])", r"\\\1", text)

    keys = list(dict.fromkeys(key for row in rows for key in row))
    lines = [keys, *([cell(row.get(key)) for key in keys] for row in rows)]
    header, *body = (f"| {' | '.join(line)} |\n" for line in lines)
    return "".join([header, "|-" * len(keys) + "|\n", *body])
