"""Finds the volumes in a folder, and picks the one that the user means."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from slipwarp.data.dicom.slices import DamagedFileError, Slice, read_slices
from slipwarp.data.dicom.stacks import Stack, stacks_of

_MOST_LISTED = 30
_PERCENTAGE = re.compile(r"(\d+(?:\.\d+)?) ?%")
# What 4D-CT exports hold besides the phases: projections over all of them, or over a range such as 0-90%.
_SUMMARY = re.compile(r"(?<![a-z])(t?mip|min-?ip|ave?g?|average|aip|mean|untag\w*)(?![a-z])|\d ?%? ?- ?\d+ ?%", re.I)


def find_stack(path: Path, series: str | int | None = None, option: str | None = None) -> Stack:
    """The volume that a folder holds, or that a file is part of. Errors suggest choosing with `option`."""
    stacks, damaged = _survey(path)
    chosen = stacks if series is None else _matching(stacks, str(series).strip())
    if len(chosen) != 1:
        problem = f"it has no series {series}, but" if not chosen else "it"
        way = (
            "Give one file of the one to use"
            if option is None
            else f"Choose one with {option}, or give one of its files"
        )
        raise ValueError(f"{problem} holds {_listed(chosen or stacks)}. {way}")
    return _whole(chosen[0], damaged)


def find_phases(path: Path) -> list[Stack]:
    """The volumes of a 4D scan, in the order of their percentages if these tell it, else of their numbers."""
    stacks, damaged = _survey(path)
    phases = [stack for stack in stacks if not _SUMMARY.search(_caption(stack))] or stacks
    gated = [stack for stack in phases if _percentage(stack) is not None]
    if len(gated) > 1:
        phases = gated
        if not any(re.search(r"% ?(in|ex)", _caption(stack), re.I) for stack in gated):  # These count up, then down.
            phases = sorted(gated, key=lambda stack: _percentage(stack) or 0)
    kinds = {(s.tags["Modality"], s.tags["FrameOfReferenceUID"], s.slices[0].size) for s in phases}
    if len(kinds) > 1:
        raise ValueError(f"it holds {_listed(phases)}, which are not of one 4D scan. Put the phases in a folder")
    return [_whole(stack, damaged) for stack in phases]


def _survey(path: Path) -> tuple[list[Stack], list[DamagedFileError]]:
    """Subfolders count only if the folder itself holds no volume."""
    damaged: list[DamagedFileError] = []

    def slices_in(files: Iterable[Path]) -> Iterator[Slice]:
        for file in files:
            try:
                yield from read_slices(file)
            except DamagedFileError as error:
                damaged.append(error)

    if path.is_dir():
        stacks = stacks_of(slices_in(_files(path, deep=False))) or stacks_of(slices_in(_files(path, deep=True)))
    elif not (own := read_slices(path)):
        raise ValueError("it is DICOM, but not a slice of a CT, MR or PET scan")
    else:
        found = stacks_of(own if len(own) > 1 else slices_in(_files(path.parent, deep=False, also=path)))
        stacks = [stack for stack in found if path in stack.files]
    if not stacks:
        raise damaged[0] if damaged else ValueError("it holds no DICOM series of two or more slices")
    return stacks, damaged


def _files(folder: Path, deep: bool, also: Path | None = None) -> Iterator[Path]:
    """`also` comes first, so that it is the one that stays if it has copies."""
    yield from [also] if also else []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if deep and not name.startswith((".", "__MACOSX")))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("._"))
        yield from (path for path in paths if path != also and path.is_file())


def _matching(stacks: list[Stack], wanted: str) -> list[Stack]:
    """By name, series number, UID or description; failing those, by what follows the "/" in the name."""

    def aliases(stack: Stack) -> list[str]:
        tags = (stack.tags[key] for key in ("SeriesNumber", "SeriesInstanceUID", "SeriesDescription"))
        return [text.casefold() for text in (stack.name.partition("/")[0], *tags) if text]

    return (
        [stack for stack in stacks if stack.name == wanted]
        or [stack for stack in stacks if wanted.casefold() in aliases(stack)]
        or [stack for stack in stacks if stack.name.endswith(f"/{wanted}")]
    )


def _whole(stack: Stack, damaged: list[DamagedFileError]) -> Stack:
    for error in damaged:
        if stack.tags["SeriesInstanceUID"].startswith(error.series_uid):
            raise error
    if stack.repeats:
        raise ValueError(
            "several slices share a position, as with two acquisitions or phases, and no tag tells them apart; "
            "put each in a folder of its own"
        )
    return stack


def _listed(stacks: list[Stack]) -> str:
    names = "; ".join(map(str, stacks[:_MOST_LISTED])) + "; and more" * (len(stacks) > _MOST_LISTED)
    return f"{len(stacks)} DICOM volume{'s' * (len(stacks) > 1)}: {names}"


def _caption(stack: Stack) -> str:
    return f"{stack.tags['ImageComments']}, {stack.tags['SeriesDescription']}"


def _percentage(stack: Stack) -> float | None:
    if tagged := stack.tags["NominalPercentageOfRespiratoryPhase"] or stack.tags["NominalPercentageOfCardiacPhase"]:
        return float(tagged)
    found = _PERCENTAGE.search(_caption(stack))
    return float(found[1]) if found else None
