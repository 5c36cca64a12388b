"""Fills the page's template. Of a result's record it takes figures and settings, and never a name, path or UID."""

import math
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from slipwarp.anatomy import bounding_box
from slipwarp.data.stored import recorded_grid
from slipwarp.geometry import Field, Image
from slipwarp.inferers.scan import Scan
from slipwarp.metrics.consistency import inverse_consistency
from slipwarp.metrics.pleura import slip_at_pleura
from slipwarp.report.tolerances import Measured, tg132_rows
from slipwarp.report.viewer import Viewer

REPORT = "report.html"
SCAN_MM, STAGE_MM = 1.6, 6.0
"""The finest voxels that the scans, and the stages' maps, need to have."""

_SEQUENTIAL = "#440154", "#414487", "#2a788e", "#22a884", "#7ad151", "#fde725"  # Viridis.
_DIVERGING = "#2166ac", "#67a9cf", "#f2f2f2", "#ef8a62", "#b2182b"
_CHECKS = {"similarity": "Similarity", "anatomy": "Same anatomy", "volume": "Volume change"}
_STAGES = {"wholebody": "Whole body"}


def render(
    record: Mapping[str, Any],
    field: Field,
    fixed: Scan,
    moving: Scan,
    stages: Mapping[str, Image],
    measured: Measured | None = None,
    title: str = "",
) -> str:
    """`record` is the content of `result.json`, and `stages` holds how far each stage moved each point."""
    quality = record["quality"]
    slip_map, slip = _slip(field, fixed.lungs)
    wide = quality["jacobian_p1"] < 0.3 or quality["jacobian_p99"] > 3
    viewer = Viewer(field, np.array(record["affine_lps_mm"]), fixed, moving, stages, slip_map, 4 if wide else 2)
    grids = {"Fixed": field.grid}
    if known := recorded_grid(record.get("inputs", {}).get("moving", {})):
        grids["Moving"] = known
    voxel_mm = max(grid.spacing_mm.max() for grid in grids.values())
    colours = {"sequential": _SEQUENTIAL, "diverging": _DIVERGING}
    template = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True).from_string(_text("page.html"))
    return template.render(
        title=title,
        version=record["slipwarp_version"],
        failure=record["failure"],
        checks={_CHECKS.get(name, name.capitalize()): check for name, check in record.get("checks", {}).items()},
        quality=quality,
        both_ct=fixed.hounsfield and moving.hounsfield,
        settings=record["settings"],
        seconds=record["seconds"]["total"],
        grids=grids,
        tilt_degrees=math.degrees(math.acos(min(1, np.abs(field.grid.direction).max(0).min()))),
        lengths_mm={name: np.percentile(lengths, [50, 99]) for name, lengths in viewer.lengths_mm.items()},
        tops_mm=viewer.tops_mm,
        volume_factor=viewer.volume_factor,
        slip=slip,
        stages_mm={_label(name): mm for name, mm in record.get("stages_mm", {}).items()},
        stage_maps=list(enumerate(map(_label, stages))),
        rows=tg132_rows({**quality, **inverse_consistency(field, None, viewer.body)}, measured or Measured(), voxel_mm),
        colours=colours,
        content=viewer.content() | {"colours": colours},
        style=Markup(_text("page.css")),
        script=Markup(_text("viewer.js")),
    )


def _slip(field: Field, lungs: Image | None) -> tuple[Image | None, dict[str, float]]:
    if lungs is None:
        return None, {}
    lungs = lungs.cropped(bounding_box(lungs, 12.0, lungs.grid))
    slip = slip_at_pleura(field, lungs)
    return (slip.image(lungs.grid) if slip.figures() else None), slip.figures()


def _label(stage: str) -> str:
    return _STAGES.get(stage, stage.capitalize())


def _text(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
