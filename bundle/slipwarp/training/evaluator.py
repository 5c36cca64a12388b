"""Registers and scores a list of cases, for validation and for evaluate.json."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.engines import Evaluator
from torch import nn

from slipwarp.data.outputs import write_table
from slipwarp.geometry import Image
from slipwarp.inferers import RegistrationInferer
from slipwarp.metrics import compare_slip, jacobian_figures, landmark_errors_mm, local_correlation_gain
from slipwarp.training.cases import Case

Row = dict[str, Any]


class RegistrationEvaluator(Evaluator):
    """After `run`, `rows` has each case's figures and `state.metrics` their means.

    Args:
        output_dir: if given, gets `cases.csv`, which ends with the mean and the standard deviation.
    """

    def __init__(
        self,
        cases: Iterable[Case],
        inferer: RegistrationInferer,
        network: nn.Module | None = None,
        device: str = "cpu",
        output_dir: str | None = None,
    ) -> None:
        super().__init__(device=device, val_data_loader=cases, decollate=False)
        self.inferer, self.network, self.output_dir = inferer, network, output_dir
        self.rows: list[Row] = []
        self.add_event_handler(Events.EPOCH_STARTED, self.rows.clear)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._summarise)

    def _iteration(self, engine: Any, case: Any) -> Row:
        fixed, moving = (Image(s.values.to(self.state.device), s.grid, s.name) for s in (case.fixed, case.moving))
        network = None if self.network is None else self.network.to(self.state.device).eval()
        began = time.perf_counter()
        estimate = self.inferer.estimate(fixed, moving, network)
        if fixed.values.is_cuda:
            torch.cuda.synchronize()
        seconds, field = time.perf_counter() - began, estimate.field
        row: Row = {"case": case.name}
        if case.landmarks is not None and len(case.landmarks[0]):
            errors = landmark_errors_mm(field, *case.landmarks)
            row["landmarks"] = len(errors)
            row["error_before_mm"] = float(np.linalg.norm(np.subtract(*case.landmarks), axis=1).mean())
            row["error_mm"] = float(errors.mean())
            row["error_snapped_mm"] = float(landmark_errors_mm(field, *case.landmarks, snap_to=moving.grid).mean())
            if case.wall is not None and case.wall.sum() >= 10:
                row["error_wall_mm"] = float(errors[case.wall].mean())
        if case.known is not None:
            slip = compare_slip(field, case.known.truth, case.known.lungs)
            row |= {"slip_kept_pct": 100 * slip.kept, "gap_mm": slip.gap_mm}
        row["mismatch"] = 1 - local_correlation_gain(field, estimate.fixed.image, moving, estimate.fixed.body)[1]
        self.rows.append(
            row | jacobian_figures(field, fixed, estimate.fixed.body, estimate.fixed.lungs) | {"seconds": seconds}
        )
        return self.rows[-1]

    def _summarise(self) -> None:
        keys = dict.fromkeys(key for row in self.rows for key in row if key != "case")
        columns = {key: [row[key] for row in self.rows if key in row] for key in keys}
        self.state.metrics = {key: float(np.mean(values)) for key, values in columns.items()}
        if self.output_dir is not None:
            spread = {key: float(np.std(values, ddof=1)) for key, values in columns.items() if len(values) > 1}
            path = Path(self.output_dir) / "cases.csv"
            write_table([*self.rows, {"case": "mean", **self.state.metrics}, {"case": "sd", **spread}], path)
            print(
                f"Wrote {path}. Means: " + ", ".join(f"{key} {value:.3g}" for key, value in self.state.metrics.items())
            )
