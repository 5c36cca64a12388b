"""DICOM RT Dose files."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, permutations
from pathlib import Path

import numpy as np
import torch
from pydicom.dataset import Dataset
from pydicom.tag import Tag
from pydicom.uid import RTDoseStorage, RTPlanStorage, generate_uid
from scipy.interpolate import make_interp_spline

from slipwarp.data.dicom_objects import code, copied, decimals, in_dicom_order, item, new_object, write_object
from slipwarp.data.images import read_image
from slipwarp.errors import InputError
from slipwarp.geometry import Grid, Image
from slipwarp.headers import check_size
from slipwarp.radiotherapy.files import reading, required

_EVEN_MM = 0.02
_DERIVATIONS = {
    "summed": ("121370", "Composed from prior doses"),
    "scaled": ("121378", "Composed with weighting for fractions delivered"),
}


@dataclass(frozen=True, eq=False)
class Dose:
    """`image` is in the header's `DoseUnits`, with the file's scaling applied."""

    image: Image
    header: Dataset


def read_dose(path: Path) -> Dose:
    """Frames that are unevenly spaced are interpolated to the finest of their gaps."""
    with reading(path, "RTDOSE") as dataset:
        if "PixelData" not in dataset:
            raise ValueError("it holds no dose grid; it may have only dose-volume histograms")
        for keyword in ("DoseUnits", "DoseType", "DoseSummationType", "SOPInstanceUID"):
            required(dataset, keyword)
        scaling = float(required(dataset, "DoseGridScaling"))
        if not scaling > 0:
            raise ValueError(f"its DoseGridScaling is {scaling:g}")
        grid, offsets = _layout(dataset)
        frames = dataset.pixel_array.astype(np.float32) * np.float32(scaling)
        del dataset.PixelData
        even = np.linspace(0, offsets[-1], grid.shape[2])
        if len(even) != len(offsets) or np.abs(even - offsets).max() > _EVEN_MM:
            frames = make_interp_spline(offsets, frames, k=1)(even).astype(np.float32)
        return Dose(read_image(Image(torch.from_numpy(frames.T), grid, str(path))), dataset)


def check_summable(doses: Sequence[Dose]) -> None:
    for first, second in combinations(doses, 2):
        a, b = first.header, second.header
        cause = None
        if a.SOPInstanceUID == b.SOPInstanceUID:
            cause = "they are the same dose"
        elif a.DoseUnits != "GY" or b.DoseUnits != "GY":
            cause = f"their units are {a.DoseUnits} and {b.DoseUnits}, and both must be GY"
        elif a.DoseType != b.DoseType:
            cause = f"one is {a.DoseType} dose and the other {b.DoseType}"
        if cause:
            raise InputError(f"Cannot add {first.image.name} and {second.image.name}: {cause}.")


def check_distinct(doses: Sequence[Dose]) -> None:
    """Planning systems export a plan's dose beside the doses of its beams, which together would count twice.

    So would an earlier sum that was written into the folder of its parts.
    """
    for part, whole in permutations(doses, 2):
        sources = whole.header.get("ReferencedInstanceSequence", ())
        if any(source.get("ReferencedSOPInstanceUID") == part.header.SOPInstanceUID for source in sources):
            raise InputError(f"Cannot add {whole.image.name}: it was made from {part.image.name}. Give one of the two.")
    for first, second in combinations(doses, 2):
        kinds = first.header.DoseSummationType, second.header.DoseSummationType
        if kinds[0] != kinds[1] and _plans([first]).keys() & _plans([second]).keys():
            raise InputError(
                f"Cannot add {first.image.name} and {second.image.name}: they are the {kinds[0]} and the {kinds[1]} "
                "dose of one plan, so one holds the other. Give one kind only."
            )


def write_dose(image: Image, parts: Sequence[Dose], scale: float, scan: Dataset, path: Path) -> None:
    """The sum of `parts`, in the patient, study and frame of reference of `scan`."""
    values, grid = in_dicom_order(image.values, image.grid)
    dataset, first = new_object(RTDoseStorage, "RTDOSE", "Deformed dose", scan), parts[0].header
    # 16 bits resolve 0.001 Gy in 65, and every reader takes them; dciodvfy, for one, aborts on 32.
    signed = first.DoseType == "ERROR"
    scaling = f"{(np.abs(values).max() or 1) / (32000 if signed else 65000):.8e}"
    pixels = np.rint(values / np.float32(scaling)).clip(-np.inf if signed else 0).astype("<i2" if signed else "<u2")
    comment = f"Deformed{f', times {scale:g}' * (scale != 1)}{f', sum of {len(parts)}' * (len(parts) > 1)}"
    dataset.update(
        item(
            OperatorsName=None,
            ContentDate=dataset.InstanceCreationDate,
            ContentTime=dataset.InstanceCreationTime,
            ImagePositionPatient=decimals(grid.origin_mm),
            ImageOrientationPatient=decimals(grid.direction.T[:2].ravel()),
            PixelSpacing=decimals(grid.spacing_mm[[1, 0]]),
            SliceThickness=decimals(grid.spacing_mm[2:])[0],
            GridFrameOffsetVector=decimals(np.arange(len(pixels)) * grid.spacing_mm[2]),
            FrameIncrementPointer=Tag("GridFrameOffsetVector"),
            NumberOfFrames=grid.shape[2],
            Rows=grid.shape[1],
            Columns=grid.shape[0],
            SamplesPerPixel=1,
            PhotometricInterpretation="MONOCHROME2",
            BitsAllocated=16,
            BitsStored=16,
            HighBit=15,
            PixelRepresentation=int(signed),
            DoseUnits=first.DoseUnits,
            DoseType=first.DoseType,
            DoseGridScaling=scaling,
            DoseComment=comment,
            SpatialTransformOfDose="NON_RIGID",
            ReferencedSpatialRegistrationSequence=[],
        )
    )
    dataset.add_new("PixelData", "OW", pixels.tobytes())
    _describe_origin(dataset, parts, scale)
    write_object(dataset, path)


def _layout(dataset: Dataset) -> tuple[Grid, np.ndarray]:
    """An even grid, and how far each stored frame lies along its third axis."""
    offsets = np.array(dataset.get("GridFrameOffsetVector") or (), np.float64).ravel()
    count = int(dataset.get("NumberOfFrames") or 1)
    if count < 2:
        raise ValueError("it holds one dose plane, and a 3D dose is needed")
    gaps = np.diff(offsets)
    if len(offsets) != count or not ((gaps > 0).all() or (gaps < 0).all()):
        raise ValueError(f"its GridFrameOffsetVector does not give {count} frames in order")
    row, column = np.array(required(dataset, "ImageOrientationPatient"), np.float64).reshape(2, 3)
    origin, normal = np.array(required(dataset, "ImagePositionPatient"), np.float64), np.cross(row, column)
    if abs(offsets[0]) > _EVEN_MM:  # Then DICOM takes them as z coordinates.
        if abs(offsets[0] - origin[2]) > _EVEN_MM or abs(normal[2]) < 0.9999:
            raise ValueError("its GridFrameOffsetVector starts neither at 0 nor at the first frame's z")
        normal = np.array([0, 0, 1.0])
    offsets = np.abs(offsets - offsets[0])
    if np.abs(offsets - np.linspace(0, offsets[-1], count)).max() > _EVEN_MM:
        count = int(np.ceil(offsets[-1] / np.abs(gaps).min() - 0.01)) + 1
    shape = required(dataset, "Columns"), required(dataset, "Rows"), count
    check_size(shape)
    spacing = [*map(float, required(dataset, "PixelSpacing"))][::-1]
    direction = np.column_stack([row, column, normal * np.sign(gaps[0])])
    return Grid.regular(shape, [*spacing, offsets[-1] / (count - 1)], origin, direction), offsets


def _plans(doses: Sequence[Dose]) -> dict[str, list[Dataset]]:
    """The doses' references to each plan."""
    plans: dict[str, list[Dataset]] = {}
    for dose in doses:
        for plan in dose.header.get("ReferencedRTPlanSequence", ()):
            if uid := plan.get("ReferencedSOPInstanceUID"):
                plans.setdefault(uid, []).append(plan)
    return plans


def _describe_origin(dataset: Dataset, parts: Sequence[Dose], scale: float) -> None:
    """What the dose is the sum of: DICOM ties its summation type to the plans, and beams, that it names."""
    plans, kinds = _plans(parts), {part.header.DoseSummationType for part in parts}
    named = [same[0] for same in plans.values()]
    if len(kinds) > 1 or len(plans) > 1 or any(plan != same[0] for same in plans.values() for plan in same):
        named = [item(**copied(plan, "ReferencedSOPClassUID", "ReferencedSOPInstanceUID")) for plan in named]
        groups = [g for same in plans.values() for p in same for g in p.get("ReferencedFractionGroupSequence", ())]
        numbers = {group.get("ReferencedFractionGroupNumber") for group in groups}
        if kinds == {"BEAM"} and len(plans) == len(numbers) == 1:
            beams = {b.get("ReferencedBeamNumber"): b for g in groups for b in g.get("ReferencedBeamSequence", ())}
            group = item(ReferencedFractionGroupNumber=numbers.pop(), ReferencedBeamSequence=list(beams.values()))
            named[0].ReferencedFractionGroupSequence = [group]
        else:
            kinds = {"MULTI_PLAN" if len(plans) > 1 else "PLAN"}
    if not named:  # Converters leave the plan out, but DICOM demands one, so a UID stands in for it.
        stand_in = generate_uid(entropy_srcs=[parts[0].header.SOPInstanceUID])
        kinds, named = {"PLAN"}, [item(ReferencedSOPClassUID=RTPlanStorage, ReferencedSOPInstanceUID=stand_in)]
    dataset.DoseSummationType, dataset.ReferencedRTPlanSequence = kinds.pop(), named
    done = {"summed": len(parts) > 1, "scaled": scale != 1}
    if steps := [code(*meaning) for step, meaning in _DERIVATIONS.items() if done[step]]:
        dataset.DerivationCodeSequence = steps
    dataset.ReferencedInstanceSequence = [
        item(
            ReferencedSOPClassUID=RTDoseStorage,
            ReferencedSOPInstanceUID=part.header.SOPInstanceUID,
            PurposeOfReferenceCodeSequence=[code("121372", "Source dose for composing current dose")],
        )
        for part in parts
    ]
