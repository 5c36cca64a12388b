"""Sorts slices into volumes, so that two acquisitions or phases never end up in one."""

import filecmp
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np

from slipwarp.data.dicom.slices import ACQUISITION_TAGS, OTHER_TAGS, PHASE_TAGS, Slice

SAME_PLACE_MM = 0.01
_Key = TypeVar("_Key", bound=Hashable)


@dataclass(frozen=True, eq=False)
class Stack:
    """Parallel slices of one size, in the order of their positions.

    Attributes:
        name: what the `series` option calls it: the series number, then "/" and the part if the series has several.
        part: what sets it apart from the rest of its series, such as ("acquisition", "2").
    """

    slices: list[Slice]
    name: str = ""
    part: tuple[str, str] | None = None

    @property
    def tags(self) -> dict[str, str]:
        return self.slices[0].tags

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(one.path for one in self.slices))

    @property
    def repeats(self) -> bool:
        """Whether slices share a position, so that this is not one volume."""
        return _repeats(self.slices)

    def __str__(self) -> str:
        words = self.tags["Modality"], self.tags["SeriesDescription"], " ".join(self.part or ())
        return f"{self.name} ({', '.join(filter(None, words))}, {len(self.slices)} slices)"


def stacks_of(slices: Iterable[Slice]) -> list[Stack]:
    """Every volume of two or more slices, in the order of the series numbers."""
    # Anonymisers may blank the UID.
    by_series = _grouped(slices, lambda one: one.tags["SeriesInstanceUID"] or (one.path.parent, *_identity(one)))
    series = [parts for members in by_series.values() if (parts := _parts(members))]
    series.sort(key=lambda parts: [_natural(text) for text in _identity(parts[0].slices[0])])
    numbers = [parts[0].tags["SeriesNumber"] or "1" for parts in series]
    stacks, seen = [], Counter[str]()
    for number, parts in zip(numbers, series, strict=True):
        seen[number] += 1
        name = number if numbers.count(number) == 1 else f"{number}-{seen[number]}"
        for part, label in zip(parts, _labels(parts), strict=True):
            stacks.append(replace(part, name=name if len(parts) == 1 else f"{name}/{label}"))
    return stacks


def _identity(one: Slice) -> list[str]:
    return [one.tags[key] for key in ("SeriesNumber", "StudyDate", "SeriesTime", "SeriesDescription")]


def _labels(parts: list[Stack]) -> list[str]:
    """The parts' own numbers, as of acquisitions or phases, if these tell them apart. Else they count from 1."""
    own = [(part.part or ("", ""))[1].removesuffix(".0") for part in parts]
    usable = len(set(own)) == len(own) and all(label.isdecimal() for label in own)
    return own if usable else [str(index + 1) for index in range(len(parts))]


def _parts(series: list[Slice]) -> list[Stack]:
    alike: list[list[Slice]] = []
    for one in _without_copies(series):
        group = next((group for group in alike if _same_layout(group[0], one)), None)
        alike.append([one]) if group is None else group.append(one)
    return [part for group in alike for part in _split(Stack(_in_order(group))) if _is_volume(part.slices)]


def _without_copies(slices: list[Slice]) -> Iterator[Slice]:
    for twins in _grouped(slices, lambda one: (one.tags["SOPInstanceUID"], one.frame, *one.origin_mm)).values():
        yield twins[0]
        yield from (one for one in twins[1:] if not filecmp.cmp(one.path, twins[0].path, shallow=False))


def _same_layout(a: Slice, b: Slice) -> bool:
    return (
        a.size == b.size and np.abs(a.axes - b.axes).max() < 1e-3 and np.abs(a.pixel_mm / b.pixel_mm - 1).max() < 1e-3
    )


def _split(stack: Stack) -> list[Stack]:
    """Parts that cover the same positions are the surest sign of several volumes, so they are looked for first."""
    slices, repeats = stack.slices, stack.repeats
    if not repeats and stack.tags["Modality"] == "MR":
        return [stack]  # One MR volume may be acquired in interleaved packages.
    timed = [_by_tag(slices, tag, word) for tag, word in (PHASE_TAGS | ACQUISITION_TAGS).items()]
    others = [_by_tag(slices, tag, word) for tag, word in OTHER_TAGS.items()] if repeats else []
    others.append([Stack(g, part=("folder", p.name)) for p, g in _grouped(slices, lambda s: s.path.parent).items()])
    passes = _passes(slices)
    for parts in (*timed, *others, passes):
        if repeats and len(parts) > 1 and all(_same_places(parts[0].slices, part.slices) for part in parts[1:]):
            return [piece for part in parts for piece in _split(part)]
    for parts in (*timed, *others * repeats, passes if repeats or len(passes) == 2 else []):
        if _overlap(parts) and 2 * sum(len(part.slices) for part in parts if _is_volume(part.slices)) > len(slices):
            return [piece for part in parts for piece in _split(part)]
    return [stack]


def _by_tag(slices: list[Slice], tag: str, word: str) -> list[Stack]:
    groups = _grouped(slices, lambda one: one.tags[tag])
    return [Stack(groups[value], part=(word, value)) for value in sorted(groups, key=_natural)]


def _passes(slices: list[Slice]) -> list[Stack]:
    """The even sweeps through the patient that the instance numbers make, if they make nothing else."""
    if len({(one.tags["InstanceNumber"], one.frame) for one in slices}) < len(slices):
        return []
    counted = sorted(slices, key=lambda one: (_natural(one.tags["InstanceNumber"]), one.frame))
    steps = np.diff(_heights_mm(counted))
    usual = np.median(steps) if len(steps) else 0
    ends = [0, *(np.flatnonzero(steps * usual <= 0) + 1).tolist(), len(counted)]
    if min(np.diff(ends)) < 3 or not np.allclose(steps[steps * usual > 0], usual, rtol=0.1):
        return []
    return [Stack(_in_order(counted[a:b]), part=("pass", str(i))) for i, (a, b) in enumerate(pairwise(ends), 1)]


def _heights_mm(slices: list[Slice]) -> np.ndarray:
    return np.array([one.origin_mm for one in slices]) @ np.cross(*slices[0].axes)


def _in_order(slices: list[Slice]) -> list[Slice]:
    return [slices[index] for index in np.argsort(_heights_mm(slices), kind="stable")]


def _repeats(slices: list[Slice]) -> bool:
    return bool((np.diff(_heights_mm(slices)) < SAME_PLACE_MM).any())


def _is_volume(slices: list[Slice]) -> bool:
    return bool(np.ptp(_heights_mm(slices)) >= SAME_PLACE_MM)


def _same_places(a: list[Slice], b: list[Slice]) -> bool:
    return len(a) == len(b) and np.allclose(_heights_mm(a), _heights_mm(b), rtol=0, atol=SAME_PLACE_MM)


def _overlap(parts: list[Stack]) -> bool:
    """The slabs of a step-and-shoot scan have acquisition numbers of their own, but follow one another."""
    spans = sorted(tuple(_heights_mm(part.slices)[[0, -1]]) for part in parts)
    return any(start < stop + SAME_PLACE_MM for (_, stop), (start, _) in pairwise(spans))


def _grouped(slices: Iterable[Slice], key: Callable[[Slice], _Key]) -> dict[_Key, list[Slice]]:
    groups = defaultdict(list)
    for one in slices:
        groups[key(one)].append(one)
    return groups


def _natural(text: str) -> tuple[float, str]:
    """Sorts numbers by their values, before any other text."""
    try:
        return float(text), ""
    except ValueError:
        return np.inf, text
