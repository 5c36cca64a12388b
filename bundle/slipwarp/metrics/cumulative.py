"""The measures as MONAI metrics, which judge batches of fields and add them up over an epoch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, to_affine_nd
from monai.metrics import CumulativeIterationMetric, do_metric_reduction
from monai.utils import MetricReduction
from torch import Tensor
from torch.nn import functional

from slipwarp.anatomy import body_and_lungs, foreground, why_not_hounsfield
from slipwarp.geometry import Field, Image
from slipwarp.geometry.image import grid_of
from slipwarp.kernels import plain, precise
from slipwarp.metrics.agreement import pattern_correlation
from slipwarp.metrics.landmarks import landmark_errors_mm
from slipwarp.metrics.overlap import organ_overlap
from slipwarp.metrics.slip import compare_slip


class FieldMetric(CumulativeIterationMetric):
    """`y_pred` is a (B, 3, X, Y, Z) field in voxels, or (B, 2, X, Y). A call gives (B, figures).

    The voxels' size is that of `y_pred` or else `y`, if one is a `MetaTensor`, and otherwise 1 mm. A figure that
    a sample cannot give is NaN, and `aggregate` leaves it out.
    """

    needs_volumes = False

    def __init__(self, reduction: MetricReduction | str = "mean", get_not_nans: bool = False) -> None:
        super().__init__()
        self.reduction, self.get_not_nans = MetricReduction(reduction), get_not_nans

    def aggregate(self, reduction: MetricReduction | str | None = None) -> Tensor | tuple[Tensor, Tensor]:
        if (figures := self.get_buffer()) is None:
            raise ValueError("There is nothing to aggregate: the metric has not been called since its reset.")
        value, counted = do_metric_reduction(figures, reduction or self.reduction)
        return (value, counted) if self.get_not_nans else value

    def _compute_tensor(self, y_pred: Tensor, y: Tensor | None = None, **kwargs: Any) -> Tensor:
        axes = y_pred.ndim - 2
        if axes not in ((3,) if self.needs_volumes else (2, 3)) or y_pred.shape[1] != axes:
            raise ValueError(f"{self} cannot judge a field of shape {tuple(y_pred.shape)}.")
        expected = self._shape_of_y(tuple(y_pred.shape[2:]), y)
        if (None if y is None else tuple(y.shape)) != (expected and (len(y_pred), *expected)):
            raise ValueError(f"{self} needs y of shape (B, *{expected}), got {y if y is None else tuple(y.shape)}.")
        placed = y if isinstance(y, MetaTensor) and not isinstance(y_pred, MetaTensor) else y_pred
        rows = []
        for index, ddf in enumerate(precise(y_pred).float()):
            ddf = ddf if axes == 3 else functional.pad(ddf[..., None], [0, 0, 0, 0, 0, 0, 0, 1])
            field = Field.from_ddf(ddf, grid_of(_placed_like(ddf, placed, index)))
            rows.append(self._figures(field, None if y is None else plain(y)[index].to(ddf.device)))
        return torch.tensor(rows, dtype=torch.float32, device=y_pred.device)

    def _shape_of_y(self, space: tuple[int, ...], y: Tensor | None) -> tuple[int, ...] | None:
        return 2, *space

    def _figures(self, field: Field, y: Any) -> Sequence[float]:
        raise NotImplementedError


def _placed_like(values: Tensor, batch: Tensor, index: int) -> Tensor:
    """With the affine of one sample of the batch, which in 2D gains a third axis."""
    if not isinstance(batch, MetaTensor):
        return values
    affine, space = batch.affine[index] if batch.affine.ndim == 3 else batch.affine, batch.meta.get("space")
    return MetaTensor(values, to_affine_nd(3, affine), {"space": space[index] if isinstance(space, list) else space})


def _images(field: Field, channels: Tensor) -> list[Image]:
    return [Image(values.reshape(field.grid.shape), field.grid) for values in channels]


class LandmarkErrorMetric(FieldMetric):
    """The mean distance in mm from mapped fixed landmarks to their partners.

    `y` is (B, 2, N, 3) voxel indices, moving then fixed, or (B, 2, N, 2) in 2D. Pad shorter lists with NaN.
    """

    def _shape_of_y(self, space: tuple[int, ...], y: Tensor | None) -> tuple[int, ...]:
        return 2, 1 if y is None or y.ndim < 3 else y.shape[2], len(space)

    def _figures(self, field: Field, y: Tensor) -> Sequence[float]:
        indices = functional.pad(y[:, y.isfinite().all(2).all(0)], [0, 3 - y.shape[2]])
        moving, fixed = field.grid.to_world(indices.double().cpu().numpy())
        return [float(landmark_errors_mm(field, fixed, moving).mean()) if len(fixed) else np.nan]


class FoldingMetric(FieldMetric):
    """The percentage of voxels whose Jacobian determinant is not positive. `y` may be a (B, 1, ...) mask."""

    def _shape_of_y(self, space: tuple[int, ...], y: Tensor | None) -> tuple[int, ...] | None:
        return None if y is None else (1, *space)

    def _figures(self, field: Field, y: Tensor | None) -> Sequence[float]:
        folded = ~(field.jacobian_determinant() > 0)
        return [100 * (folded if y is None else folded[y.reshape(folded.shape) != 0]).double().mean().item()]


class OrganOverlapMetric(FieldMetric):
    """Each organ's Dice after warping, from 0 to 1, or NaN if either scan lacks its label.

    `y` is (B, 2, ...) label maps, moving then fixed.

    Args:
        organ_count: the organs have the labels from 1 to this.
    """

    def __init__(self, organ_count: int, reduction: MetricReduction | str = "mean", get_not_nans: bool = False) -> None:
        super().__init__(reduction, get_not_nans)
        self.organ_count = organ_count

    def _figures(self, field: Field, y: Tensor) -> Sequence[float]:
        (moving, fixed), organs = _images(field, y), [str(index) for index in range(self.organ_count)]
        found = organ_overlap(field, fixed, moving, organs)
        return [found.get(f"dice_{organ}", np.nan) / 100 for organ in organs]


class PatternCorrelationMetric(FieldMetric):
    """`pattern_correlation` in the body, from -1 to 1. `y` is (B, 2, X, Y, Z) in HU, moving then fixed."""

    needs_volumes = True

    def _figures(self, field: Field, y: Tensor) -> Sequence[float]:
        moving, fixed = (image.axial() for image in _images(field, y.float()))
        small = fixed.coarsened(3.0)
        body = foreground(small) if why_not_hounsfield(fixed.values) else body_and_lungs(small)[0]
        return [pattern_correlation(field, fixed, moving, Image(body.float(), small.grid))]


class SlipMetric(FieldMetric):
    """The share of a known slip along the chest wall that is kept, 1 for all of it; see `compare_slip`.

    `y` is (B, 4, X, Y, Z): the true field in voxels, then a mask of the fixed scan's lungs.
    """

    needs_volumes = True

    def _shape_of_y(self, space: tuple[int, ...], y: Tensor | None) -> tuple[int, ...]:
        return 4, *space

    def _figures(self, field: Field, y: Tensor) -> Sequence[float]:
        truth, lungs = Field.from_ddf(y[:3].float(), field.grid), Image((y[3] > 0.5).float(), field.grid)
        return [compare_slip(field, truth, lungs).kept if lungs.values.any() else np.nan]
