"""The tables that evaluate.json writes."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from slipwarp.data.images import naming
from slipwarp.data.outputs import write_table

Row = dict[str, Any]
CASES, SUMMARY = "cases.csv", "summary.csv"


def columns(rows: Sequence[Row]) -> dict[str, dict[str, float]]:
    """For each measure, its value in each case that has one."""
    keys = dict.fromkeys(key for row in rows for key in row if key != "case")
    return {key: {row["case"]: row[key] for row in rows if key in row} for key in keys}


def read_cases(path: Path) -> list[Row]:
    with naming(str(path)), path.open(newline="", encoding="utf-8-sig") as stream:
        rows = csv.DictReader(stream)
        return [{k: v.removeprefix("'") if k == "case" else float(v) for k, v in row.items() if v} for row in rows]


def write_tables(rows: Sequence[Row], folder: Path, others: Sequence[Row] = ()) -> None:
    """A row for each case; then a row for each measure, with a paired t-test on the cases that `others` has too."""
    summary, compared = [], columns(others)
    for measure, values in columns(rows).items():
        line: Row = {"measure": measure, "cases": len(values), **_spread(list(values.values()))}
        pairs = np.array([(values[case], other) for case, other in compared.get(measure, {}).items() if case in values])
        if len(pairs):
            line |= {"paired_cases": len(pairs)} | {f"other_{k}": v for k, v in _spread(pairs[:, 1].tolist()).items()}
            if len(pairs) > 1 and np.ptp(pairs[:, 0] - pairs[:, 1]) > 0:
                line["p_value"] = float(stats.ttest_rel(*pairs.T).pvalue)
        summary.append(line)
    write_table(rows, folder / CASES)
    write_table(summary, folder / SUMMARY)
    for line in summary:
        print(f"{line['measure']:24s}{line['mean']:9.2f}" + (f" +- {line['sd']:.2f}" if "sd" in line else ""))
    print(f"Wrote {CASES} and {SUMMARY} to {folder}")


def _spread(values: list[float]) -> Row:
    return {"mean": float(np.mean(values))} | ({"sd": float(np.std(values, ddof=1))} if len(values) > 1 else {})
