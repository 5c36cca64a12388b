"""What a registration gives, and how it is stored."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

import slipwarp
from slipwarp.anatomy import kind_of
from slipwarp.data import write_field, write_image
from slipwarp.data.outputs import check_writable, staged
from slipwarp.data.stored import FILES, FORMAT_VERSION
from slipwarp.geometry import Field, Image
from slipwarp.inferers import Estimate
from slipwarp.metrics import jacobian_figures, pattern_correlation


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """`field` takes fixed points to moving points. `warped`, `quality` and `failure` are computed on first use."""

    fixed: Image
    moving: Image
    estimate: Estimate
    settings: dict[str, Any]
    seconds: dict[str, float]
    input_paths: tuple[Path, ...] = ()
    save_blocks: bool = False

    @property
    def field(self) -> Field:
        return self.estimate.field

    @cached_property
    def warped(self) -> Image:
        """The moving scan on the fixed grid. Where it has no voxels, CT gets air and other images 0."""
        return self._through(self.field)

    @cached_property
    def quality(self) -> dict[str, float]:
        scan = self.estimate.fixed
        fields = Field.from_affine(np.eye(4), scan.body.grid), self.field
        before, after = (pattern_correlation(field, scan.image, self.moving, scan.body) for field in fields)
        figures = jacobian_figures(self.field, self.fixed, scan.body, scan.lungs)
        return {"correlation_before": before, "correlation_after": after, **figures}

    @cached_property
    def failure(self) -> str | None:
        """Why the field should not be used, or None."""
        return self.estimate.failure()

    def save(self, out_dir: str | os.PathLike[str]) -> None:
        """Write `field.nii.gz`, `warped.nii.gz` and `result.json`: all of them whole, or none."""
        folder = Path(out_dir).expanduser()
        blocks = self.estimate.blocks if self.save_blocks else {}
        names = [*(f"{kind}_{block}.nii.gz" for block in blocks for kind in ("field", "warped")), *FILES]
        check_writable(folder, names, self.input_paths)
        with staged(folder, names) as scratch, ThreadPoolExecutor(1) as background:
            writing = background.submit(write_field, self.field, scratch / FILES[0])
            self._write(self.warped, scratch / FILES[1])
            before: torch.Tensor | float = 0.0
            for block, make_field in blocks.items():
                total = make_field()
                write_field(Field(total.vectors_mm - before, total.grid), scratch / f"field_{block}.nii.gz")
                self._write(self._through(total), scratch / f"warped_{block}.nii.gz")
                before = total.vectors_mm
            (scratch / FILES[2]).write_text(json.dumps(self._record(names), indent=2) + "\n", encoding="utf-8")
            writing.result()

    def _through(self, field: Field) -> Image:
        return field.warp(self.moving, kind_of(self.moving))

    def _write(self, warped: Image, path: Path) -> None:
        """CT that came as int16 goes out as int16: rounding costs under 1 HU, and halves the file."""
        rounded = self.moving.values.dtype == torch.int16
        write_image(Image(warped.values.round().to(torch.int16), warped.grid) if rounded else warped, path)

    def _record(self, files: list[str]) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "slipwarp_version": slipwarp.__version__,
            "fixed": self.fixed.name,
            "moving": self.moving.name,
            "inputs": {"fixed": _described(self.fixed), "moving": _described(self.moving)},
            "failure": self.failure,
            "files": files,
            "settings": self.settings,
            "affine_lps_mm": self.estimate.affine.tolist(),
            "seconds": {stage: round(value, 3) for stage, value in self.seconds.items()},
            "quality": {name: round(value, 4) for name, value in self.quality.items()},
        }

    def __str__(self) -> str:
        quality, outcome = self.quality, "Failed" if self.failure else "Registered"
        return (
            f"{outcome} in {self.seconds['total']:.1f} s. Correlation {quality['correlation_before']:.2f} -> "
            f"{quality['correlation_after']:.2f}; folding off the chest wall {quality['folding_off_wall_pct']:.2f} %."
        )


def _described(scan: Image) -> dict[str, Any]:
    return {**scan.source, "shape": scan.grid.shape, "affine_lps_mm": scan.grid.affine.tolist()}
