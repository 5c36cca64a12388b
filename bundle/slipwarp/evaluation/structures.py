"""Overlap and surface distances, from two label maps or folders of masks."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from slipwarp.anatomy.content import as_labels, distinct_values
from slipwarp.data import ImageSource, read_image
from slipwarp.data.images import naming, path_of
from slipwarp.data.labels import LabelValues, given_names, header_names, read_labels
from slipwarp.data.layouts.files import is_volume, stem, visible
from slipwarp.errors import InputError
from slipwarp.geometry import Field, Image
from slipwarp.metrics.surfaces import compare_labels

LabelPair = tuple[Image, Image, dict[int, str]]
"""The fixed and the moving label map in one numbering, and the name of each value that both hold."""


def structure_figures(
    field: Field,
    fixed_labels: ImageSource,
    moving_labels: ImageSource,
    organs: Sequence[str] | None = None,
    label_values: LabelValues = None,
) -> dict[str, dict[str, float]]:
    """`dice_before`, `dice`, `hd95_mm` and `msd_mm` of each structure that both scans have, by name.

    The moving labels are pulled onto the fixed labels' grid by the nearest voxel, as is usual for comparing tools.
    """
    figures: dict[str, dict[str, float]] = {}
    own = field
    for fixed, moving, names in _pairs(fixed_labels, moving_labels, organs, label_values):
        if not own.grid.matches(fixed.grid):
            own = field.resampled(fixed.grid)
        still = Image(moving.resampled(fixed.grid, 0, nearest=True).values.to(moving.values.dtype), fixed.grid)
        before, after = compare_labels(fixed, still, False), compare_labels(fixed, own.warp(moving, "labels"))
        figures |= {name: {"dice_before": before[value]["dice"], **after[value]} for value, name in names.items()}
    if not figures:
        raise InputError(f"{_name(fixed_labels)} and {_name(moving_labels)} have no structure in common.")
    return figures


def _pairs(
    fixed: ImageSource, moving: ImageSource, organs: Sequence[str] | None, label_values: LabelValues
) -> Iterator[LabelPair]:
    folders = [path for path in map(path_of, (fixed, moving)) if path and path.is_dir()]
    if organs:
        maps = [read_labels(source, organs, label_values) for source in (fixed, moving)]
        yield _shared(maps[0], maps[1], dict(enumerate(organs, 1)))
    elif len(folders) == 2:  # Masks may overlap, so each is a map of its own.
        ours, theirs = ({stem(path): path for path in visible(folder) if is_volume(path)} for folder in folders)
        for name in filter(theirs.__contains__, ours):
            masks = [read_image(paths[name]) for paths in (ours, theirs)]
            maps = [Image((mask.values > 0.5).to(torch.uint8), mask.grid) for mask in masks]
            yield _shared(maps[0], maps[1], {1: name})
    elif folders:
        raise InputError(f"Cannot compare the folder {folders[0]} with a label map; name the --organs to compare.")
    else:
        yield _label_maps(fixed, moving, label_values)


def _label_maps(fixed: ImageSource, moving: ImageSource, label_values: LabelValues) -> LabelPair:
    """Values correspond, unless both files name theirs: then names do."""
    maps, tables = [_read_whole_numbers(source) for source in (fixed, moving)], [_names(fixed), _names(moving)]
    if label_values is not None:
        names = list(dict.fromkeys(name for _, name in given_names(label_values)))
        tables = [dict(given_names(label_values))] * 2
    elif all(tables) and tables[0] != tables[1]:
        names = list(dict.fromkeys(tables[0].values()))
    else:
        table = tables[0] or tables[1]
        is_unique = len(set(table.values())) == len(table)
        return _shared(maps[0], maps[1], {v: table.get(v, str(v)) if is_unique else str(v) for v in _present(maps[0])})
    numbers = {name: number for number, name in enumerate(names, 1)}
    for index, (labels, table) in enumerate(zip(maps, tables, strict=True)):
        lookup = torch.zeros(2**16, dtype=torch.int32)
        lookup[list(table)] = torch.tensor([numbers.get(name, 0) for name in table.values()], dtype=torch.int32)
        maps[index] = Image(lookup[labels.values.int()], labels.grid)
    return _shared(maps[0], maps[1], dict(enumerate(names, 1)))


def _shared(fixed: Image, moving: Image, names: dict[int, str]) -> LabelPair:
    """An organ that a file lacks may be unlabelled, not absent."""
    both = set(_present(fixed)) & set(_present(moving))
    return fixed, moving, {value: name for value, name in names.items() if value in both}


def _present(labels: Image) -> list[int]:
    return [value for value in distinct_values(labels.values).tolist() if value > 0]


def _read_whole_numbers(source: ImageSource) -> Image:
    image = read_image(source, "labels")
    with naming(image.name):
        labels = as_labels(image)
        if labels.values.min().item() < 0 or labels.values.max().item() >= 2**16:
            raise ValueError("its values are not from 0 to 65535, so it is not a label map")
    is_plain = not labels.values.is_floating_point() and labels.values.dtype != torch.bool
    return labels if is_plain else Image(labels.values.int(), labels.grid, labels.name)


def _names(source: ImageSource) -> dict[int, str]:
    path: Path | None = path_of(source)
    with naming(str(path)):
        return {value: name for value, name in header_names(path) if value and name} if path else {}


def _name(source: ImageSource) -> str:
    return str(path_of(source) or "the labels")
