"""What a registration gives, and how it is stored."""

import json
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

import slipwarp
from slipwarp.anatomy import in_hounsfield, kind_of
from slipwarp.data import write_field, write_image
from slipwarp.data.outputs import check_writable, staged
from slipwarp.data.stored import FIELD, FILES, FORMAT_VERSION, RECORD, WARPED, described, listed_images
from slipwarp.geometry import Field, Image
from slipwarp.geometry.resampling import memory_order
from slipwarp.inferers import Estimate
from slipwarp.inferers.scan import Scan
from slipwarp.inferers.verdict import Verdict, self_check
from slipwarp.report import REPORT, SCAN_MM, STAGE_MM, render


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """`field` takes fixed points to moving points. `warped` and the self-check are computed on first use."""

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
    def verdict(self) -> Verdict:
        """The self-check."""
        # A mask may hold little to correlate, and after an initial field the moving scan's organs are unknown.
        partial = self.estimate.initial or {"fixed_mask", "moving_mask"} & set(self.settings.get("given", ()))
        refined = "refinement" in self.estimate.motions and not partial
        return self_check(self.field, in_hounsfield(self.fixed), self.estimate.fixed, self._moving_scan, refined)

    @property
    def quality(self) -> dict[str, float]:
        return self.verdict.figures

    @property
    def failure(self) -> str | None:
        """Why the field should not be used, or None."""
        return self.verdict.failure

    def prepare(self, report: bool = False) -> None:
        """Compute now what `save` needs, other than blocks, so that another thread has only to write it."""
        _ = self.warped, self._record([]), report and self._page

    def save(self, out_dir: str | os.PathLike[str], report: bool = False) -> None:
        """Write `field.nii.gz`, `warped.nii.gz`, `result.json` and perhaps `report.html`: all of them whole, or none.

        An earlier result's report and block files are removed.
        """
        folder = Path(out_dir).expanduser()
        blocks = self.estimate.blocks if self.save_blocks else {}
        extras = [f"{kind}_{block}.nii.gz" for block in blocks for kind in ("field", "warped")]
        names = [*extras, *[REPORT] * report, *FILES]
        check_folder(folder, report, self.input_paths, extras)
        with staged(folder, names, lambda: _earlier_files(folder)) as scratch, ThreadPoolExecutor(1) as background:
            writing = background.submit(write_field, self.field, scratch / FIELD)
            (scratch / RECORD).write_text(json.dumps(self._record(names), indent=2) + "\n", encoding="utf-8")
            if report:
                (scratch / REPORT).write_text(self._page, encoding="utf-8")
            self._write(self.warped, scratch / WARPED)
            writing.result()
            before: torch.Tensor | None = None
            for block, make_field in blocks.items():
                total = make_field()
                self._write(self._through(total), scratch / f"warped_{block}.nii.gz")
                step = total.vectors_mm if before is None else torch.sub(total.vectors_mm, before, out=before)
                write_field(Field(step, total.grid), scratch / f"field_{block}.nii.gz")
                before = total.vectors_mm
                del step  # A field may take gigabytes, and the next is made before this name is bound again.

    @cached_property
    def _moving_scan(self) -> Scan:
        """The estimate's own has been carried through any initial field."""
        return (
            self.estimate.moving if self.estimate.initial is None else Scan.prepare(in_hounsfield(self.moving), SCAN_MM)
        )

    @cached_property
    def _stages(self) -> dict[str, Image]:
        """How far each stage after the first moved each point, in mm on a coarse grid."""
        scan = self.estimate.fixed
        small = scan.image.coarsened(STAGE_MM)
        totals = {name: motion.field(small, scan.lungs).vectors_mm for name, motion in self.estimate.motions.items()}
        return {
            name: Image((totals[name] - totals[last]).square().sum(0).sqrt(), small.grid)
            for last, name in pairwise(totals)
        }

    @cached_property
    def _stages_mm(self) -> dict[str, float]:
        means = {}
        for name, lengths in self._stages.items():
            body = self.estimate.fixed.body.rescaled(lengths.grid).values
            means[name] = round(((lengths.values * body).sum() / body.sum()).item(), 3)
        return means

    @cached_property
    def _page(self) -> str:
        return render(self._record([]), self.field, self.estimate.fixed, self._moving_scan, self._stages)

    def _through(self, field: Field) -> Image:
        return field.warp(self.moving, kind_of(self.moving))

    def _write(self, warped: Image, path: Path) -> None:
        """CT that came as int16 goes out as int16: rounding costs under 1 HU, and halves the file."""
        if self.moving.values.dtype == torch.int16:
            rounded, slowest = torch.empty_like(warped.values, dtype=torch.int16), memory_order(warped.values)[0]
            for part, values in zip(rounded.split(16, slowest), warped.values.split(16, slowest), strict=True):
                part.copy_(values.round())
            warped = Image(rounded, warped.grid)
        write_image(warped, path)

    def _record(self, files: list[str]) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "slipwarp_version": slipwarp.__version__,
            "fixed": self.fixed.name,
            "moving": self.moving.name,
            "inputs": {"fixed": described(self.fixed), "moving": described(self.moving)},
            "failure": self.failure,
            "checks": {name: asdict(check) for name, check in self.verdict.checks.items()},
            "files": files,
            "settings": self.settings,
            "affine_lps_mm": self.estimate.affine.tolist(),
            "stages_mm": self._stages_mm,
            "seconds": {stage: round(value, 3) for stage, value in self.seconds.items()},
            "quality": {name: round(value, 4) for name, value in self.quality.items()},
        }

    def __str__(self) -> str:
        quality, outcome = self.quality, "Failed" if self.failure else "Registered"
        failed = [name for name, check in self.verdict.checks.items() if check.passed is False]
        return (
            f"{outcome} in {self.seconds['total']:.1f} s. Correlation {quality['correlation_before']:.2f} -> "
            f"{quality['correlation_after']:.2f}; folding off the chest wall {quality['folding_off_wall_pct']:.2f} %. "
            + (f"Self-check failed: {', '.join(failed)}." if failed else "Self-check passed.")
        )


def check_folder(folder: Path, report: bool, inputs: Iterable[Path], extras: Sequence[str] = ()) -> None:
    """Refuse a folder in which a result cannot take an earlier one's place, or would cost an input."""
    check_writable(folder, [*FILES, *[REPORT] * report, *extras], inputs)
    check_writable(folder, _earlier_files(folder), inputs)


def _earlier_files(folder: Path) -> list[str]:
    """The files that belong to the result in a folder. Users' own files there, however named, are not among them."""
    images = listed_images(folder / RECORD)
    return [] if images is None else [REPORT, *images]
