"""Registers and scores a list of cases, for validation and for evaluate.json."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Events
from monai.engines import Evaluator
from torch import nn

from slipwarp.data import read_field
from slipwarp.data.outputs import check_writable
from slipwarp.devices import default_device
from slipwarp.errors import InputError
from slipwarp.geometry import Field, Image
from slipwarp.inferers import RegistrationInferer
from slipwarp.inferers.scan import Scan
from slipwarp.metrics import compare_slip, jacobian_figures, landmark_errors_mm, organ_overlap, pattern_correlation
from slipwarp.training.cases import Case
from slipwarp.training.tables import CASES, SUMMARY, Row, columns, read_cases, write_tables

_FEWEST_WALL_POINTS = 10


class RegistrationEvaluator(Evaluator):
    """After `run`, `rows` has each case's figures and `state.metrics` their means.

    Args:
        output_dir: if given, gets `cases.csv` and `summary.csv`, and slower figures are added: HD95, and Dice
            before registration.
        compare_to: another run's `output_dir`, or a folder with any tool's `<case>/field.nii.gz`.
    """

    def __init__(
        self,
        cases: Iterable[Case],
        inferer: RegistrationInferer,
        network: nn.Module | None = None,
        device: str | None = None,
        output_dir: str | None = None,
        compare_to: str | None = None,
    ) -> None:
        super().__init__(device=device or default_device(), val_data_loader=cases, decollate=False)
        self.inferer, self.network = inferer, network
        self.folder, self.compare_to = (None if path is None else Path(str(path)) for path in (output_dir, compare_to))
        self.rows: list[Row] = []
        self.others: list[Row] = []
        self.add_event_handler(Events.EPOCH_STARTED, self._begin)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._summarise)

    def _begin(self) -> None:
        self.rows, self.others = [], []
        if self.compare_to is not None and not self.compare_to.is_dir():
            raise InputError(f"Cannot compare to {self.compare_to}: there is no such folder.")
        tables = [path for path in [self.compare_to and self.compare_to / CASES] if path and path.exists()]
        if self.folder is not None:
            check_writable(self.folder, [CASES, SUMMARY], tables)
        self._scores_fields = self.compare_to is not None and not tables
        self.others = [row for path in tables for row in read_cases(path)]

    def _iteration(self, engine: Any, case: Any) -> Row:
        fixed, moving = case.fixed, case.moving
        network = None if self.network is None else self.network.to(self.state.device).eval()
        began = time.perf_counter()
        estimate = self.inferer.estimate(fixed, moving, network, device=self.state.device)
        seconds = time.perf_counter() - began
        self.rows.append(self._score(case, estimate.field, fixed, moving, estimate.fixed) | {"seconds": seconds})
        if self._scores_fields and self.compare_to is not None:
            other = read_field(self.compare_to / case.name / "field.nii.gz").resampled(fixed.grid)
            self.others.append(self._score(case, other, fixed, moving, estimate.fixed))
        return self.rows[-1]

    def _score(self, case: Case, field: Field, fixed: Image, moving: Image, scan: Scan) -> Row:
        row: Row = {"case": case.name}
        if case.landmarks is not None and len(case.landmarks[0]):
            errors = landmark_errors_mm(field, *case.landmarks)
            row["landmarks"] = len(errors)
            row["error_before_mm"] = float(np.linalg.norm(np.subtract(*case.landmarks), axis=1).mean())
            row["error_mm"] = float(errors.mean())
            row["error_snapped_mm"] = float(landmark_errors_mm(field, *case.landmarks, snap_to=moving.grid).mean())
            if case.wall is not None and case.wall.sum() >= _FEWEST_WALL_POINTS:
                row["error_wall_mm"] = float(errors[case.wall].mean())
        if case.known is not None:
            slip = compare_slip(field, case.known.truth, case.known.lungs)
            row |= {"slip_kept_pct": 100 * slip.kept, "gap_mm": slip.gap_mm}
        if case.labels is not None:
            overlap = organ_overlap(field, *case.labels, case.organs, distances=self.folder is not None)
            if dice := [value for key, value in overlap.items() if key.startswith("dice")]:
                row |= overlap | {"dice_mean": float(np.mean(dice))}
            if self.folder is not None:
                before = organ_overlap(Field.from_affine(np.eye(4), case.labels[0].grid), *case.labels, case.organs)
                row |= {f"{key}_before": value for key, value in before.items()}
        row["correlation"] = pattern_correlation(field, scan.image, moving, scan.body)
        return row | jacobian_figures(field, fixed, scan.body, scan.lungs)

    def _summarise(self) -> None:
        self.state.metrics = {key: float(np.mean(list(values.values()))) for key, values in columns(self.rows).items()}
        if self.folder is not None:
            write_tables(self.rows, self.folder, self.others)
