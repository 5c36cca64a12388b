"""Organ labels, from a user's own label map or TotalSegmentator's output."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

import torch

from slipwarp.data import nifti
from slipwarp.data.images import ImageSource, is_path, naming, path_of, read_image
from slipwarp.data.layouts.files import is_volume, stem, visible
from slipwarp.data.layouts.totalsegmentator_classes import VERSIONS
from slipwarp.errors import InputError
from slipwarp.geometry import Image

ORGANS = ("lung", "liver", "kidney", "pancreas", "spleen")

LabelValues = Mapping[str, int | Sequence[int]] | str | None
"""Each organ's value or values in a label map, or "totalsegmentator_v1" or "totalsegmentator_v2"."""

Names = tuple[tuple[int, str], ...]
"""Values in a label map, each with the name of its structure."""

_MOST_DEFAULT_VALUE = 7
_WAY_OUT = 'set label_values to "totalsegmentator_v1", "totalsegmentator_v2" or a mapping such as {"liver": 1}'
# Words that name a part of an organ. Others, as in hip_implant or lung_trachea_bronchia, name something else.
_PART = re.compile(r"left|right|upper|middle|lower|lobe|cyst|myocardium|atrium|ventricle|m(axim|edi|inim)u|[ctls]?\d+")


def read_labels(source: ImageSource, organs: Sequence[str] = ORGANS, label_values: LabelValues = None) -> Image:
    """uint8 on the file's own grid: i + 1 for organs[i], and 0 for anything else. `source` may be a folder."""
    if isinstance(organs, str) or len(organs) > 255:
        raise InputError(f"The organs must be a list of at most 255 names, not {organs!r}.")
    path = path_of(source)
    with naming(str(source) if is_path(source) else "the labels"):
        if path and path.is_dir():
            return _from_masks(path, organs)
        image = read_image(source, "labels")
        values = image.values
        fractional = values.is_floating_point() and values.frac().any()
        if fractional or values.min().item() < 0 or values.max().item() >= 2**16:
            raise ValueError("its values are not whole numbers from 0 to 65535, so it is not a label map")
        values = values.int()
        names = given_names(label_values)
        if not isinstance(label_values, Mapping):
            names = (header_names(path) if path and path.is_file() else ()) or names or _unstated_names(values)
        table = torch.zeros(2**16, dtype=torch.uint8)
        for label, members in enumerate(_members(organs, [name for _, name in names]), 1):
            table[[names[i][0] for i in members]] = label
        return Image(table[values], image.grid, image.name)


def given_names(label_values: LabelValues) -> Names:
    """What the option says, or an InputError if it is malformed."""
    if label_values is None:
        return ()
    if isinstance(label_values, str) and label_values in VERSIONS:
        return tuple(enumerate(VERSIONS[label_values], 1))
    if isinstance(label_values, Mapping):
        names = tuple(
            (value, str(name))
            for name, values in label_values.items()
            for value in (values if isinstance(values, Sequence) else [values])
        )
        if names and all(hasattr(value, "__index__") and 0 < value < 2**16 for value, _ in names):
            return names
    raise InputError(f"Cannot use the label values {label_values!r}: {_WAY_OUT}, with whole numbers from 1.")


def _words(name: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"[^\W_]+", name.lower())}


def _belongs(structure: str, organ: str) -> bool:
    have, wanted = _words(structure), _words(organ)
    return bool(wanted) and wanted <= have and all(_PART.fullmatch(word) for word in have - wanted)


def _members(organs: Sequence[str], structures: Sequence[str]) -> list[list[int]]:
    """Which structures make up each organ. A known organ may be unlabelled, but an unknown one is a slip of the pen."""
    members = [[i for i, structure in enumerate(structures) if _belongs(structure, organ)] for organ in organs]
    for organ, found in zip(organs, members, strict=True):
        if not found and not any(_belongs(known, organ) for version in VERSIONS.values() for known in version):
            raise ValueError(f"it names no '{organ}'; check the spelling, or give the organ's value in label_values")
    return members


def header_names(path: Path) -> Names:
    """From the label table that TotalSegmentator puts in a NIfTI extension."""
    if path.name.lower().endswith(nifti.SUFFIXES):
        for extension in nifti.load(path).header.extensions:
            content = extension.get_content()
            if isinstance(content, bytes) and b"<CaretExtension" in content:
                labels = ElementTree.fromstring(content.strip(b"\0 \n")).iter("Label")
                return tuple((int(label.attrib["Key"]), label.text or "") for label in labels)
    return ()


def _unstated_names(values: torch.Tensor) -> Names:
    """The default numbering, unless the values speak against it."""
    counts = torch.bincount(values.flatten(), minlength=_MOST_DEFAULT_VALUE + 1)
    largest = len(counts) - 1
    v1, v2 = VERSIONS.values()
    if len(v1) < largest <= len(v2) and counts.count_nonzero() > 10:  # Only v2 counts this far.
        return tuple(enumerate(v2, 1))
    if largest > _MOST_DEFAULT_VALUE:
        raise ValueError(f"its values run to {largest} and it does not name them; {_WAY_OUT}")
    # TotalSegmentator's liver and kidneys would pass for a spleen that dwarfs the liver and kidneys together.
    if counts[2] and counts[3] and counts[5] > 2 * (counts[2] + counts[3]):
        raise ValueError(f"its value 5 is too large for a spleen, and may be TotalSegmentator's liver; {_WAY_OUT}")
    return tuple(enumerate(ORGANS, 1))


def _from_masks(folder: Path, organs: Sequence[str]) -> Image:
    files = [path for path in visible(folder) if is_volume(path)]
    if not files:
        raise ValueError("it holds no masks, such as liver.nii.gz")
    members = _members(organs, [stem(path) for path in files])
    wanted = [(label, files[i]) for label, found in enumerate(members, 1) for i in found] or [(0, files[0])]
    labels = None
    for label, path in wanted:
        mask = read_image(path)
        labels = labels or Image(torch.zeros_like(mask.values, dtype=torch.uint8), mask.grid, str(folder))
        if not mask.grid.matches(labels.grid):
            raise ValueError(f"{path.name} and {wanted[0][1].name} lie on different grids")
        labels.values.masked_fill_(mask.values > 0.5, label)
    assert labels is not None
    return labels
