"""slipwarp's presets beside other tools, on any list of cases."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import slipwarp
from slipwarp.api import choose_model
from slipwarp.configuration import PRESETS
from slipwarp.data import read_field, write_image
from slipwarp.data.cohort import Pair
from slipwarp.data.labels import ORGANS
from slipwarp.evaluation import evaluate
from slipwarp.geometry import Field, Image
from slipwarp.inferers.scan import Scan
from slipwarp.kernels import blur

from .inputs import write_points
from .measuring import Row, measure_call, measure_command

PEERS: dict[str, dict[str, Any]] = json.loads(Path(__file__).with_name("peers.json").read_bytes())
METHODS = (*PRESETS, *PEERS)
_MASK_BLUR_MM = 3.0
_ONE_SIGMA_OUT = 0.16


@dataclass(frozen=True)
class Case:
    """A pair as plain files, which every tool reads. `truth` holds the keywords of `evaluate`."""

    folder: Path
    task: str
    truth: dict[str, Any]

    @classmethod
    def write(cls, pair: Pair, folder: Path) -> "Case":
        folder.mkdir(parents=True)
        files = {"fixed": pair.fixed, "moving": pair.moving}
        scans = {side: scan.image() for side, scan in files.items()}
        truth: dict[str, Any] = {side: folder / f"{side}.nii.gz" for side in files}
        for side, scan in scans.items():
            write_image(scan, truth[side])
        _write_masks(scans["fixed"], folder)
        for side, points in zip(files, pair.landmarks() or (), strict=False):
            truth[f"{side}_points"] = folder / f"{side}.csv"
            write_points(points, truth[f"{side}_points"], pair.wall())
        if pair.fixed.has_labels and pair.moving.has_labels:
            organs = pair.organs or ORGANS
            truth |= {f"{side}_labels": scan.labels(organs) for side, scan in files.items()}
            truth["label_values"] = {organ: value for value, organ in enumerate(organs, start=1)}
        return cls(folder, choose_model(scans["fixed"], scans["moving"]), truth)

    def run(self, method: str, peers_python: Path | None) -> Row:
        """The time is from reading the files to having the field in memory."""
        figures, field = self._ours(method) if method in PRESETS else self._theirs(method, peers_python)
        return figures | evaluate(field, force=True, **self.truth).figures

    def _ours(self, preset: str) -> tuple[Row, Field]:
        register = partial(slipwarp.register, self.truth["fixed"], self.truth["moving"], preset=preset)
        figures, result = measure_call(register)
        return figures, result.field

    def _theirs(self, method: str, python: Path | None) -> tuple[Row, Field]:
        peer, path = PEERS[method], self.folder / "field.nii"
        settings = json.dumps(peer.get(self.task) or peer["any"])
        command = [python, Path(__file__).with_name("peers.py"), peer["tool"], settings, self.folder, path]
        figures, printed = measure_command(command)
        return figures | json.loads(printed.splitlines()[-1]), read_field(path)


def _write_masks(fixed: Image, folder: Path) -> None:
    """For the tuned peers, who are not charged for finding them. The wide ones reach 3 mm further."""
    scan = Scan.prepare(fixed, _MASK_BLUR_MM)
    for name, mask in {"body": scan.body, "lungs": scan.lungs or scan.body}.items():
        soft = Image(blur(mask.values, _MASK_BLUR_MM / mask.grid.spacing_mm), mask.grid).resampled(fixed.grid, fill=0)
        for suffix, level in (("", 0.5), ("_wide", _ONE_SIGMA_OUT)):
            write_image(Image((soft.values > level).to(torch.uint8), fixed.grid), folder / f"{name}{suffix}.nii.gz")
