"""What the page's viewer draws: each layer's slices as 8-bit codes, and the scales that decode them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from scipy.linalg import polar
from torch import Tensor

from slipwarp.anatomy import TISSUE_HU, bounding_box
from slipwarp.geometry import AIR_HU, Field, Image
from slipwarp.geometry.extent import contains
from slipwarp.geometry.field import affine_vectors, transform_vectors
from slipwarp.geometry.resampling import resample
from slipwarp.inferers.scan import Scan
from slipwarp.report.packing import as_jpeg, as_png, as_text
from slipwarp.report.planes import Plane, planes_through

# Soft tissue gets most of the 256 codes, so that its narrow window is not banded.
_HU, _CODES = (AIR_HU, -200.0, 300.0, 1000.0), (0.0, 95.0, 215.0, 255.0)
_BODY, _UNSEEN, _FOLDED = 1, 2, 3
_LINE_MM, _LINE_POINTS, _LINE_UNITS = 20.0, 100, 32000
_SURVEY_MM = 6.0
# Each layer's most bytes in one plane. With three planes and base64, these layers stay under 7 MB.
_SCAN_BYTES, _MAP_BYTES, _STAGE_BYTES = 330e3, 160e3, 200e3


@dataclass(frozen=True)
class Viewer:
    """`affine` is the linear part of `field`. `stages` and `slip` are maps in mm, on any grids.

    The Jacobian's colours run from 1 / `volume_factor` to `volume_factor`.
    """

    field: Field
    affine: np.ndarray
    fixed: Scan
    moving: Scan
    stages: Mapping[str, Image]
    slip: Image | None
    volume_factor: float

    def content(self) -> dict[str, Any]:
        return {
            "planes": [self._plane(plane) for plane in planes_through(self.body, self.field.grid)],
            "intensity": {"hu": _HU, "codes": _CODES},
            "flags": {"unseen": _UNSEEN, "folded": _FOLDED},
            "shiftedMm": round(np.linalg.norm(self._start[:3, 3])),
            "lineUnits": _LINE_UNITS,
        }

    @cached_property
    def lengths_mm(self) -> dict[str, np.ndarray]:
        """Of the whole displacement, and of what is left without the rigid motion, at points through the body."""
        points, moved = self._survey
        rest = moved - points @ self._rigid[:3, :3].T - self._rigid[:3, 3]
        return {"displacement": np.linalg.norm(moved - points, axis=1), "deformation": np.linalg.norm(rest, axis=1)}

    @cached_property
    def tops_mm(self) -> dict[str, float]:
        """The value at which each map's colours end."""
        values = dict(self.lengths_mm)
        if self.slip is not None:
            values["slip"] = self.slip.values[self.slip.values > 0].numpy()
        if self.stages:
            maps = [stage.values[self.body.rescaled(stage.grid).values > 0.5] for stage in self.stages.values()]
            values["stages"] = torch.cat(maps).numpy()
        return {name: _round_up(np.percentile(some, 99) if len(some) else 0) for name, some in values.items()}

    @cached_property
    def body(self) -> Image:
        """The scan's own mask may keep air that the image's edge cuts, which should not be coloured."""
        scan = self.fixed.unmasked or self.fixed
        body = scan.body.cropped(bounding_box(scan.body, _SURVEY_MM, scan.body.grid))
        if not scan.hounsfield:
            return body
        solid = scan.image.rescaled(body.grid).values > TISSUE_HU
        if scan.lungs is not None:
            solid |= scan.lungs.rescaled(body.grid).values > 0.5
        filled = body.values * torch.from_numpy(np.stack([ndimage.binary_fill_holes(part) for part in solid.numpy()]))
        return Image(filled, body.grid) if filled.any() else body

    @cached_property
    def _survey(self) -> tuple[np.ndarray, np.ndarray]:
        body = self.body.coarsened(_SURVEY_MM)
        points = body.grid.to_world((body.values > body.values.max() / 2).nonzero().numpy())
        return points, np.nan_to_num(self.field.map_points(points))

    @cached_property
    def _rigid(self) -> np.ndarray:
        """The linear part's rotation, and the median shift: in breathing, that of the still chest wall."""
        (points, moved), rigid = self._survey, np.eye(4)
        rigid[:3, :3] = polar(self.affine[:3, :3])[0]
        rigid[:3, 3] = np.median(moved - points @ rigid[:3, :3].T, axis=0)
        return rigid

    @cached_property
    def _start(self) -> np.ndarray:
        """Where the headers place the scans apart, "before" would be empty, so it gets the median shift."""
        (points, moved), start = self._survey, np.eye(4)
        before, after = (contains((self.moving.unmasked or self.moving).image.grid, p).sum() for p in (points, moved))
        if before < after / 4:
            start[:3, 3] = np.median(moved - points, axis=0)
        return start

    def _plane(self, plane: Plane) -> dict[str, Any]:
        grid, (axis, rows, columns), tops = plane.grid, plane.axes, self.tops_mm
        vectors = plane.vectors_mm(self.field).nan_to_num_(0, 0, 0)
        rest = vectors - affine_vectors(torch.from_numpy(self._rigid), grid)
        determinant = plane.determinant(self.field, vectors)
        fixed, moving = self._coded
        after = resample(moving.values[None], moving.grid, grid, vectors, fill=-1)[0]
        body = self.body.resampled(grid, fill=0).values > 0.5
        flags = body * torch.where(determinant > 0, torch.where(after < 0, _UNSEEN, _BODY), _FOLDED).to(torch.uint8)
        scans = {
            "fixed": fixed.resampled(grid, 0).values,
            "before": moving.resampled(grid.moved(self._start), 0).values,
            "after": after,
        }
        maps = {
            "displacement": _length(vectors) * (255 / tops["displacement"]),
            "deformation": _length(rest) * (255 / tops["deformation"]),
            "jacobian": determinant.clamp(min=1e-3).log_() * (127.5 / math.log(self.volume_factor)) + 127.5,
        }
        layers = {name: as_jpeg(plane.shown(values), _SCAN_BYTES) for name, values in scans.items()}
        layers |= {name: as_jpeg(plane.shown(values), _MAP_BYTES) for name, values in maps.items()}
        layers["flags"] = as_png(plane.shown(flags))
        for index, stage in enumerate(self.stages.values()):
            values = stage.resampled(plane.coarse(3)).values * (255 / tops["stages"])
            layers[f"stage{index}"] = as_jpeg(plane.shown(values), _STAGE_BYTES / len(self.stages))
        if self.slip is not None:
            both = torch.stack([self.slip.values, (self.slip.values > 0).float()])
            slip, near = resample(both, self.slip.grid, grid, fill=0)
            # Few codes compress well. 0 is for voxels off the pleura.
            layers["slip"] = as_png(
                plane.shown((slip / near * (50 / tops["slip"])).round_().mul_(5).add_(5) * (near > 0.5))
            )
        centres = np.tile((np.array(grid.shape) - 1) / 2, (grid.shape[axis], 1))
        centres[:, axis] = range(grid.shape[axis])
        return {
            "name": plane.name,
            "letters": plane.letters,
            "axes": plane.axes,
            "shape": [grid.shape[each] for each in plane.axes],
            "sizeMm": grid.extent_mm[[columns, rows]].tolist(),
            "firstMm": (grid.origin_mm @ grid.direction).tolist(),
            "stepMm": grid.spacing_mm.tolist(),
            "labels": [f"{'zyx'[axis]} = {round(mm)} mm" for mm in grid.to_world(centres)[:, 2 - axis]],
            "start": self._best_slice(plane, flags == _BODY),
            "layers": layers,
            "lines": self._lines(plane, rest),
        }

    @cached_property
    def _coded(self) -> tuple[Image, ...]:
        """Both scans as codes from 0 to 255, without any mask."""
        slopes = np.diff(_CODES) / np.diff(_HU)
        coded = []
        for scan in (self.fixed, self.moving):
            image = (scan.unmasked or scan).image
            codes = torch.zeros_like(image.values)
            for hu, bend in zip(_HU, np.diff(slopes, prepend=0), strict=False):
                codes.add_((image.values - hu).clamp_(min=0), alpha=bend)
            coded.append(Image(codes, image.grid))
        return tuple(coded)

    def _best_slice(self, plane: Plane, seen: Tensor) -> int:
        """In a chest, the one with the most lung. Else the middle of what both scans show."""
        areas = plane.shown(seen).count_nonzero((1, 2))
        if self.fixed.lungs is not None and self.fixed.lungs.values.sum() > 0.1 * self.body.values.sum():
            return int(plane.shown(self.fixed.lungs.resampled(plane.coarse(4)).values).sum((1, 2)).argmax())
        return int(torch.searchsorted(areas.cumsum(0), areas.sum() // 2))

    def _lines(self, plane: Plane, rest_mm: Tensor) -> list[dict[str, Any]]:
        """A square grid in the moving scan, pulled as that scan is: where its lines cross some rows, then columns."""
        along_axes = transform_vectors((self._rigid[:3, :3] @ plane.grid.direction).T, rest_mm)
        families = []
        for axis, across in ((plane.axes[2], 2), (plane.axes[1], 1)):
            shifts = plane.shown(along_axes[axis]).movedim(across, 2) * (-1 if axis == 0 else 1)
            (_, height, width), extent = shifts.shape, plane.grid.extent_mm[axis]
            step = -(-height // _LINE_POINTS)
            # One pixel more at each end lets lines leave the picture.
            centres = (torch.arange(-1, width + 1) + 0.5) * (extent / width)
            places = torch.nn.functional.pad(shifts[:, ::step], (1, 1), "replicate").add_(centres).cummax(2).values
            spacing = _LINE_MM * math.ceil(plane.grid.extent_mm[list(plane.axes[1:])].max() / (40 * _LINE_MM))
            levels = torch.arange(-1.5 * spacing, extent + 2 * spacing, spacing).expand(*places.shape[:2], -1)
            right = torch.searchsorted(places.contiguous(), levels.contiguous()).clamp_(1, width + 1)
            low, high = places.gather(2, right - 1), places.gather(2, right)
            pixels = right - 1.5 + ((levels - low) / (high - low)).nan_to_num_(0).clamp_(0, 1)
            codes = (pixels / width * _LINE_UNITS).clamp_(-700, 32700).round_().transpose(1, 2).numpy().astype("<i2")
            families.append(
                {"shape": codes.shape, "step": step, "spacingMm": spacing, "codes": as_text(codes.tobytes())}
            )
        return families


def _length(vectors: Tensor) -> Tensor:
    return (vectors[0].square() + vectors[1].square() + vectors[2].square()).sqrt_()


def _round_up(mm: float) -> float:
    """To a number whose quarters read well."""
    tops = (base * 10**power for power in range(4) for base in (2, 2.4, 3.2, 4, 6, 8, 12, 16))
    return next((top for top in tops if top >= mm), 16000)
