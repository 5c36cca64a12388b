"""The folder of a series: a result folder for each phase, the maps, and `series.json`, which lists them."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import slipwarp
from slipwarp.data import write_field, write_image
from slipwarp.data.outputs import check_writable, staged
from slipwarp.data.stored import listed_images
from slipwarp.phases.contours import painted
from slipwarp.phases.series import Series
from slipwarp.result import Result, check_folder

FORMAT_VERSION = 1
RECORD = "series.json"
_MAPS = VENTILATION, MID_POSITION, MEAN_FIELD, UNION = tuple(
    f"{name}.nii.gz" for name in ("ventilation", "mid_position", "mean_field", "union")
)


class SeriesFolder:
    """Refuses at once what cannot be written. Until `finish`, the record says that the folder's files do not agree."""

    def __init__(
        self, folder: Path, phases: Iterable[str], structures: Iterable[str], inputs: list[Path], report: bool
    ) -> None:
        self.folder, self.report, self.begun = folder, report, False
        unions = map(_union_file, structures)
        check_writable(folder, [RECORD, *_MAPS, *unions, *self._earlier_files()], inputs)
        for name in phases:
            check_folder(folder / name, report, inputs)

    def add(self, name: str, result: Result) -> None:
        if not self.begun:
            self._write({"failure": "unfinished", "files": self._earlier_files()}, {}, list)
            self.begun = True
        result.save(self.folder / name, self.report)

    def finish(self, series: Series) -> None:
        """If a phase has failed, the maps would be wrong too, and none is written."""
        record: dict[str, Any] = {"reference": series.reference, "phases": list(series.phases), "notes": series.notes}
        writers: dict[str, Callable[[Path], None]] = {}
        if not series.failures:
            grid = series.phases[series.reference].grid
            images = {VENTILATION: series.ventilation, MID_POSITION: series.mid_position, UNION: series.union}
            writers = {name: partial(write_image, image) for name, image in images.items() if image}
            writers[MEAN_FIELD] = partial(write_field, series.mean_field)
            for name, mask in series.unions.items() if len(series.unions) > 1 else ():
                writers[_union_file(name)] = partial(lambda m, path: write_image(painted({1: m}, grid), path), mask)
            record |= dict(zip(("exhale", "inhale"), series.extremes or (None, None), strict=True))
            record["lung_volumes_ml"] = {name: round(ml, 1) for name, ml in series.lung_volumes_ml.items()}
        self._write({"failure": series.failure, "files": list(writers)} | record, writers, self._earlier_files)

    def _write(
        self, record: dict[str, Any], writers: dict[str, Callable[[Path], None]], outdated: Callable[[], list[str]]
    ) -> None:
        versions = {"format_version": FORMAT_VERSION, "slipwarp_version": slipwarp.__version__}
        with staged(self.folder, [*writers, RECORD], outdated) as scratch:
            for name, write in writers.items():
                write(scratch / name)
            (scratch / RECORD).write_text(json.dumps(versions | record, indent=2) + "\n", encoding="utf-8")

    def _earlier_files(self) -> list[str]:
        return listed_images(self.folder / RECORD) or []


def _union_file(structure: str) -> str:
    return f"union_{structure}.nii.gz"
