"""What all losses share: MONAI's tensor conventions, masks, spacing and reduction."""

from collections.abc import Sequence

import torch
from monai.data import MetaTensor
from monai.utils import LossReduction
from torch import Tensor, nn

from slipwarp.kernels import precise

Spacing = Sequence[float] | None


def as_volume(tensor: Tensor) -> Tensor:
    """(B, C, X, Y, Z), or (B, C, X, Y) as one slice, as a plain tensor of at least float32."""
    if tensor.ndim not in (4, 5):
        raise ValueError(f"Expected a tensor of shape (B, C, X, Y, Z) or (B, C, X, Y), got {tuple(tensor.shape)}.")
    return precise(tensor if tensor.ndim == 5 else tensor.unsqueeze(2))


def masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """Each sample's weighted mean, and 0 for an empty mask: (B, ...) -> (B,)."""
    if mask is None:
        return values.flatten(1).mean(1)
    mask = mask.expand_as(values)
    return (values * mask).flatten(1).sum(1) / mask.flatten(1).sum(1).clamp(min=1e-6)


def mask_for(image: Tensor, mask: Tensor | None) -> Tensor:
    """A weight for every value of the image."""
    return (image.new_ones(()) if mask is None else mask).expand_as(image)


def reduced(losses: Tensor, reduction: LossReduction) -> Tensor:
    if reduction == LossReduction.NONE:
        return losses
    return losses.mean() if reduction == LossReduction.MEAN else losses.sum()


class _Loss(nn.Module):
    uses_spacing = True

    def __init__(self, spacing_mm: Spacing = None, reduction: LossReduction | str = "mean") -> None:
        super().__init__()
        self.spacing_mm, self.reduction = spacing_mm, LossReduction(reduction)

    def _spacing(self, tensor: Tensor, spacing_mm: Spacing) -> tuple[float, ...]:
        """The call's spacing, else the constructor's, else the MetaTensor's, else 1 mm."""
        dimensions = tensor.ndim - 2
        if not self.uses_spacing:
            return 1.0, 1.0, 1.0
        given = self.spacing_mm if spacing_mm is None else spacing_mm
        if given is None and isinstance(tensor, MetaTensor):
            edges = tensor.affine[..., :-1, :dimensions].norm(dim=-2).reshape(-1, dimensions)
            if not torch.allclose(edges, edges[0], rtol=1e-3):
                raise ValueError("The samples of this batch differ in spacing. Resample them, or pass spacing_mm.")
            given = edges[0].tolist()
        spacing = (1.0,) * dimensions if given is None else tuple(float(step) for step in given)
        if len(spacing) != dimensions or not all(step > 0 for step in spacing):
            raise ValueError(f"Expected {dimensions} positive spacings, got {spacing}.")
        return spacing if dimensions == 3 else ((spacing[0] * spacing[1]) ** 0.5, *spacing)


class ImageLoss(_Loss):
    """Compares two (B, C, X, Y, Z) images. With reduction "none" it returns one value per sample."""

    def forward(self, pred: Tensor, target: Tensor, mask: Tensor | None = None, spacing_mm: Spacing = None) -> Tensor:
        """`mask` holds weights from 0 to 1, with one channel or with C."""
        if pred.shape != target.shape:
            raise ValueError(f"pred has shape {tuple(pred.shape)} but target has {tuple(target.shape)}.")
        a, b = as_volume(pred), as_volume(target)
        weights = None if mask is None else as_volume(mask).to(a)
        spacing = self._spacing(target if isinstance(target, MetaTensor) else pred, spacing_mm)
        with torch.autocast(a.device.type, enabled=False):
            return reduced(self.per_sample(a, b.to(a), weights, spacing), self.reduction)

    def per_sample(self, pred: Tensor, target: Tensor, mask: Tensor | None, spacing_mm: tuple[float, ...]) -> Tensor:
        raise NotImplementedError


class FieldLoss(_Loss):
    """Judges a (B, 3, X, Y, Z) field in voxels. With reduction "none" it returns one value per sample."""

    def forward(self, ddf: Tensor, mask: Tensor | None = None, spacing_mm: Spacing = None) -> Tensor:
        """`mask` is (B, 1, X, Y, Z). A term counts only if the mask holds every voxel that it reads."""
        field = as_volume(ddf)
        if ddf.shape[1] != ddf.ndim - 2:
            raise ValueError(f"A field needs one channel per spatial axis, but has shape {tuple(ddf.shape)}.")
        if ddf.ndim == 4:
            field = torch.cat([torch.zeros_like(field[:, :1]), field], dim=1)
        weights = None if mask is None else as_volume(mask).to(field).expand_as(field[:, :1])[:, 0]
        with torch.autocast(field.device.type, enabled=False):
            return reduced(self.per_sample(field, weights, self._spacing(ddf, spacing_mm)), self.reduction)

    def per_sample(self, ddf: Tensor, mask: Tensor | None, spacing_mm: tuple[float, ...]) -> Tensor:
        raise NotImplementedError
