"""`slipwarp.register_batch`."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from slipwarp.api import choose_model
from slipwarp.batching import fingerprint
from slipwarp.batching.jobs import SUMMARY, Job, read_jobs
from slipwarp.batching.memory import release_freed_memory
from slipwarp.batching.scores import has_truth, score
from slipwarp.batching.team import Row, Team
from slipwarp.configuration import Overlays, build_pipeline, models
from slipwarp.data import read_image
from slipwarp.data.layouts.pair_list import INPUTS, SIDES
from slipwarp.data.outputs import check_writable, write_table
from slipwarp.data.points import FRAMES
from slipwarp.data.stored import FILES, RECORD, StoredResult
from slipwarp.errors import InputError
from slipwarp.geometry import Grid, Image
from slipwarp.pipeline import Pipeline, paths
from slipwarp.report import REPORT
from slipwarp.result import Result, check_folder

_FIRST_COLUMNS = ("case", "status", "message", "folder", "resumed", "model", "seconds", *SIDES)


def register_batch(
    pairs: str | os.PathLike[str] | Iterable[Any],
    out_dir: str | os.PathLike[str],
    model: str = "auto",
    preset: str = "best",
    *,
    guide_by_labels: bool = False,
    frame: str | None = None,
    report: bool = False,
    on_pair: Callable[[Row], object] | None = None,
    overlays: Overlays = (),
    **overrides: Any,
) -> list[Row]:
    """Register each pair into a folder of its own, write `summary.csv`, and return that table's rows.

    A pair that cannot be used gets a row that says why. A result that is already there is kept if it was made from
    the same files and settings. Under `torchrun` the processes share the list; the first one returns all rows, and
    the others their own.

    Args:
        pairs: a CSV or JSON list; or its entries, as dicts or (fixed, moving) paths.
        guide_by_labels: the list's organ labels guide the body model. Otherwise they only score the result.
        frame: of landmark files that state none, as for `slipwarp.evaluate`.
        report: write each pair's `report.html` too.
        on_pair: gets each row as its pair ends, in another thread.
        model, preset, overlays, overrides: as for `slipwarp.register`.

    Raises:
        InputError: before any work, if the list, the output folder or an option cannot be used.
    """
    if stray := overrides.keys() & set(INPUTS):  # The config has these entries too, and they would be ignored.
        raise InputError(f"{min(stray)} belongs to one pair: give it as a column of the list.")
    if frame not in (None, *FRAMES):
        raise InputError(f"There is no frame {frame!r}. Choose from {', '.join(FRAMES)}.")
    jobs, folder = read_jobs(pairs), Path(out_dir).expanduser()
    _check_outputs(jobs, folder, paths(pairs))
    methods = _Methods(model, preset, overlays, overrides)
    team = Team()
    if team.rank == 0:
        (folder / SUMMARY).unlink(missing_ok=True)  # It would describe results that are about to be replaced.
    mine = team.claim(len(jobs))
    cases = ((i, _Case(jobs[i], folder / jobs[i].folder, methods, guide_by_labels, report, frame)) for i in mine)
    rows = team.gather(_overlapped(cases, on_pair))
    if team.rank == 0:
        write_table(rows, folder / SUMMARY)
    return rows


class _Methods:
    """The pipelines, each loaded once. With `auto`, an option of one model only is an error for the other's pairs."""

    def __init__(self, model: str, preset: str, overlays: Overlays, overrides: dict[str, Any]) -> None:
        self.requested, self.pipelines, self.refusals = model, dict[str, Pipeline](), dict[str, str]()
        for name in reversed(models()) if model == "auto" else [model]:
            try:
                self.pipelines[name] = build_pipeline(name, preset, overlays, overrides)
            except InputError as error:
                self.refusals[name] = str(error)
        if not self.pipelines:
            raise InputError(next(iter(self.refusals.values())))
        self.fingerprints = {name: fingerprint.of_method(pipeline) for name, pipeline in self.pipelines.items()}

    def choose(self, fixed: Image, moving: Image, **guides: Any) -> str:
        model = choose_model(fixed, moving, **guides) if self.requested == "auto" else self.requested
        if model in self.refusals:
            raise InputError(f"This pair needs the {model} model. {self.refusals[model]}")
        return model


@dataclass
class _Case:
    """One pair on its way through `read`, `compute` and `write`. After an error, the remaining steps do nothing."""

    job: Job
    folder: Path
    methods: _Methods
    guide_by_labels: bool
    report: bool
    frame: str | None

    def __post_init__(self) -> None:
        self.row: Row = dict.fromkeys(_FIRST_COLUMNS) | {"case": self.job.name}
        self.row |= {side: self.job.entry.cells.get(side) for side in SIDES}
        self.scans: list[Image] = []
        self.stored: StoredResult | None = None
        self.result: Result | None = None

    def read(self) -> None:
        with self._noting("error"):
            self.files, series = self.job.files(self.guide_by_labels), self.job.series()
            self.inputs = fingerprint.of_inputs(self.files, series | {"model": self.methods.requested})
            self.stored = self._earlier_result()
            if self.stored is None:
                check_folder(self.folder, self.report, self.files.values())
                self.scans = [read_image(self.files[s], f"{s} scan", series[f"{s}_series"]) for s in SIDES]

    def compute(self) -> None:
        scans, self.scans = self.scans, []
        with self._noting("error"):
            if scans:
                self.result = result = self._register(*scans)
                self._note(result.settings, result.seconds, result.quality, result.failure)
                self._score(result, result.moving.grid)
            elif stored := self.stored:
                self._note(*(stored.record[key] for key in ("settings", "seconds", "quality", "failure")))
                self._score(stored, stored.grid("moving"))
        self.stored = None

    def write(self) -> Row:
        result, self.result = self.result, None
        with self._noting("error"):
            if result is not None and self.row["status"] != "error":
                result.save(self.folder, self.report)
        if self.row["status"] == "error":
            known = {key: self.row[key] for key in ("case", "status", "message", *SIDES)}
            self.row = dict.fromkeys(_FIRST_COLUMNS) | known
            if os.path.exists(self.folder / RECORD):  # noqa: PTH110  Unlike Path's, it never raises.
                self.row["message"] += f" The result in {self.folder} is from an earlier run."
        return self.row

    def _register(self, fixed: Image, moving: Image) -> Result:
        guides: dict[str, Any] = {key: path for key, path in self.files.items() if key not in SIDES}
        model = self.methods.choose(fixed, moving, **guides)
        result = self.methods.pipelines[model](fixed, moving, **guides)
        settings = result.settings | {"fingerprint": self._fingerprint(model)}
        result = replace(result, settings=settings, input_paths=tuple(self.files.values()))
        release_freed_memory()  # The peak comes next.
        result.prepare(self.report)
        return result

    def _fingerprint(self, model: str) -> dict[str, str]:
        return {"inputs": self.inputs, "method": self.methods.fingerprints[model]}

    def _earlier_result(self) -> StoredResult | None:
        with suppress(InputError, KeyError):
            stored = StoredResult.open(self.folder)
            settings, names = stored.record["settings"], [*stored.record["files"], *[REPORT] * self.report]
            whole = all((self.folder / name).is_file() for name in names)
            if whole and settings["fingerprint"] == self._fingerprint(settings["model"]):
                return stored
        return None

    def _note(self, settings: Row, seconds: Row, quality: Row, failure: str | None) -> None:
        self.row |= {"status": "failed" if failure else "ok", "message": failure, "folder": self.folder.name}
        self.row |= {"resumed": self.stored is not None, "model": settings["model"], "seconds": seconds["total"]}
        self.row |= quality

    def _score(self, source: Result | StoredResult, moving: Grid | None) -> None:
        with self._noting("unscored"):
            if has_truth(self.job):
                label_values = self.methods.pipelines[self.row["model"]].label_values
                self.row |= score(self.job, source.field, moving, self.frame, label_values)

    @contextmanager
    def _noting(self, status: str) -> Iterator[None]:
        """Whatever goes wrong with one pair, such as a lack of memory, must not end the others."""
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            if status == "error" or self.row["status"] == "ok":
                self.row |= {"status": status, "message": " ".join(cause.split())}


def _overlapped(cases: Iterable[tuple[int, _Case]], on_pair: Callable[[Row], object] | None) -> dict[int, Row]:
    """While one pair is computed, the next is read and the last is written. No more than those three are held."""
    rows: dict[int, Row] = {}

    def finish(index: int, case: _Case) -> None:
        rows[index] = case.write()
        if on_pair:
            on_pair(rows[index])

    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        readings = ((index, case, reader.submit(case.read)) for index, case in cases)
        writing: Future[None] = writer.submit(lambda: None)
        for (index, case, reading), _ in pairwise(chain(readings, [None])):  # type: ignore[misc]
            reading.result()
            case.compute()
            writing.result()
            writing = writer.submit(finish, index, case)
        writing.result()
    return rows


def _check_outputs(jobs: list[Job], folder: Path, lists: Iterable[Path]) -> None:
    check_writable(folder, [SUMMARY], lists)
    outputs = {os.path.realpath(folder / job.folder / name): job for job in jobs for name in FILES}
    for job in jobs:
        for path in job.mentioned():
            if owner := outputs.get(os.path.realpath(path)):
                raise InputError(f"Cannot use {job.origin}: case {owner.name} would overwrite {path}. Write elsewhere.")
