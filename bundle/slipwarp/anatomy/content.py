"""Tells CT, label maps and other images apart by their values."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from slipwarp.anatomy.intensity import kind_of
from slipwarp.geometry import Image
from slipwarp.geometry.field import Kind
from slipwarp.geometry.resampling import memory_order, permute_space

_SAMPLE = 200_000
_ROUNDING = 0.02  # Labels that were saved through NIfTI's scaling are not quite whole.
_FEW_VALUES, _MANY_VALUES, _TOO_MANY_VALUES = 8, 128, 1024


def kind_by_content(image: Image) -> Kind | None:
    """None if its values may be either labels or intensities."""
    if kind_of(image) == "ct" and _has_air_peak(image.values):
        return "ct"
    changes = _changes(image.values)
    distinct = np.unique(changes[:: len(changes) // _SAMPLE + 1])
    if not _are_whole(distinct):
        return "other"
    if len(distinct) <= _FEW_VALUES or (flat := _flat_share(image.values)) > 0.4:
        return "labels"
    if len(distinct) > _TOO_MANY_VALUES or (flat < 0.1 and len(distinct) > _MANY_VALUES):
        return "other"
    return "other" if flat < 0.01 and image.values.is_floating_point() else None


def distinct_values(values: Tensor) -> np.ndarray:
    """Sorted. Quick for label maps, as only the voxels where the value changes are looked at."""
    return np.unique(_changes(values))


def as_labels(image: Image) -> Image:
    """With floating-point labels rounded. Raises ValueError if they are not whole numbers."""
    if not image.values.is_floating_point():
        return image
    if not _are_whole(distinct_values(image.values)):
        raise ValueError("its values are not whole numbers, so it is not a label map")
    return replace(image, values=image.values.round())


def _changes(values: Tensor) -> np.ndarray:
    flat = permute_space(values, memory_order(values)).cpu().flatten().numpy()
    return flat[np.r_[True, flat[1:] != flat[:-1]]]


def _are_whole(distinct: np.ndarray) -> bool:
    if distinct.dtype.kind != "f":
        return True
    whole = distinct.round()
    return bool(np.abs(distinct - whole).max() < _ROUNDING and np.diff(whole).all())


def _has_air_peak(values: Tensor) -> bool:
    """Noise about zero, as in a PET or a dose difference, is negative too, but thins out towards -1000."""
    few = values[::2, ::3, ::3]
    air, between = (((few >= low) & (few < low + 400)).count_nonzero().item() for low in (-1100, -700))
    is_windowed = air + between < 0.01 * few.numel() and few.max().item() > 0 > few.min().item() > -700
    return air > between or (is_windowed and few.count_nonzero().item() > 0.75 * few.numel())  # Dose has many zeros.


def _flat_share(values: Tensor) -> float:
    """Of the voxels above the lowest value, how many equal their next neighbour along every axis."""
    own = values[:-1, :-1, :-1]
    flat = own > values.min()
    count = int(flat.count_nonzero())
    for neighbours in (values[1:, :-1, :-1], values[:-1, 1:, :-1], values[:-1, :-1, 1:]):
        flat &= torch.eq(own, neighbours)
    return int(flat.count_nonzero()) / max(count, 1)
