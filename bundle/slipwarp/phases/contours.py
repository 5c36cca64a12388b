"""Structures drawn on the reference phase, and the space that they sweep over a breath."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from slipwarp.anatomy import bounding_box
from slipwarp.data import ImageSource, read_image
from slipwarp.data.images import is_path, naming
from slipwarp.data.names import file_name
from slipwarp.data.stored import described
from slipwarp.geometry import Field, Grid, Image
from slipwarp.radiotherapy import Route, read_structures
from slipwarp.radiotherapy.files import modality
from slipwarp.radiotherapy.structure_warping import filled, shapes_of_contours

Masks = dict[str, Image]
"""Boolean, and cropped to save memory. Each name starts with the structure's number."""
Box = tuple[slice, ...]
_MOST_LABELS = 255


def read_contours(source: ImageSource, phases: Mapping[str, Image], reference: str) -> Masks:
    """From a mask or a label map on any grid, or from an RTSTRUCT. What lies outside the scans is left out."""
    with naming(str(source) if is_path(source) else "the contour"):
        if is_path(source) and modality(path := Path(source).expanduser()) == "RTSTRUCT":
            masks = _of_structure_set(path, phases, reference)
        else:
            masks = _of_labels(read_image(source, "contour"))
        grid = phases[reference].grid
        masks = {name: mask for name, mask in masks.items() if min(_shape(bounding_box(mask, 0, grid))) > 0}
        if not masks:
            raise ValueError(f"it marks nothing within {phases[reference].name}")
    return masks


def swept(masks: Masks, fields: Iterable[Field], grid: Grid, reach_mm: float) -> Masks:
    """Each mask's union over where the fields take it. They lie on `grid`, and no vector is longer than `reach_mm`."""
    boxes = {name: bounding_box(mask, reach_mm + grid.spacing_mm.max(), grid) for name, mask in masks.items()}
    unions = {name: Image(torch.zeros(_shape(box), dtype=torch.bool), _part(grid, box)) for name, box in boxes.items()}
    around = tuple(slice(min(p.start for p in axis), max(p.stop for p in axis)) for axis in zip(*boxes.values()))  # noqa: B905
    for field in fields:
        inverse = field.invert(_part(grid, around))
        for name, union in unions.items():
            union.values.logical_or_(inverse.resampled(union.grid).warp_labels(masks[name]).values)
    return unions


def painted(masks: Mapping[int, Image], grid: Grid) -> Image:
    """A label map from masks that are parts of `grid`. Where they overlap, the smallest is on top."""
    labels = torch.zeros(grid.shape, dtype=torch.uint8 if all(0 <= value < 256 for value in masks) else torch.int32)
    for value, mask in sorted(masks.items(), key=lambda item: -int(item[1].values.count_nonzero())):
        corner = grid.to_index(mask.grid.origin_mm).round().astype(int)
        labels[tuple(map(slice, corner, corner + mask.grid.shape))].masked_fill_(mask.values, value)
    return Image(labels, grid)


def _of_labels(labels: Image) -> Masks:
    values = labels.values
    in_range = values.min().item() >= 0 and values.max().item() < 2**16
    whole = in_range and not (values.is_floating_point() and values.frac().any())
    found = ndimage.find_objects(values.int().numpy()) if whole else []
    parts = {value: labels.cropped(_padded(box)) for value, box in enumerate(found, start=1) if box}
    if not whole or len(parts) > _MOST_LABELS:
        raise ValueError(f"it is neither a mask nor a map of up to {_MOST_LABELS} labels from 1 to 65535")
    return {str(value): Image(part.values == value, part.grid) for value, part in parts.items()}


def _of_structure_set(path: Path, phases: Mapping[str, Image], reference: str) -> Masks:
    given, scan = read_structures(path), described(phases[reference])
    drawn_on = [name for name, phase in phases.items() if phase.source.get("series_uid") in given.series]
    if drawn_on and reference not in drawn_on:
        raise ValueError(f"it was drawn on phase {drawn_on[0]}, not {reference}; add --reference {drawn_on[0]}")
    route = Route(lambda: Field.from_affine(np.eye(4), phases[reference].grid), np.array, scan, scan)
    route.check_start(path, given.frames)
    masks = {}
    for shape in shapes_of_contours(route, given.structures, route.was_drawn_on_source(given.series)):
        if (whole := filled(route, shape)).values.any():
            part = whole.cropped(_padded(bounding_box(whole, 0, whole.grid)))
            masks[file_name(f"{shape.structure.number}_{shape.structure.name}")] = Image(part.values.clone(), part.grid)
    return masks


def _shape(box: Box) -> list[int]:
    return [part.stop - part.start for part in box]


def _part(grid: Grid, box: Box) -> Grid:
    return grid.reindexed(_shape(box), [part.start for part in box])


def _padded(box: Box) -> Box:
    """With some background around it, against which a smooth edge is found."""
    return tuple(slice(max(0, part.start - 3), part.stop + 3) for part in box)
