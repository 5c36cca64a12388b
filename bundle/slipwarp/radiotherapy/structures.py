"""DICOM RT Structure Set files."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pydicom.dataset import Dataset
from pydicom.tag import Tag
from pydicom.uid import RTStructureSetStorage

from slipwarp.data.dicom import Slice
from slipwarp.data.dicom_objects import DicomScan, copied, has_uids, item, new_object, slice_reference, write_object
from slipwarp.radiotherapy.files import reading, required

CLOSED, CLOSED_XOR, POINT, OPEN = "CLOSED_PLANAR", "CLOSEDPLANAR_XOR", "POINT", "OPEN_NONPLANAR"
_CONTOUR_DATA = Tag("ContourData")
_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"
_MEANING = "RTROIInterpretedType", "RTROIIdentificationCodeSequence", "ROIPhysicalPropertiesSequence"
_FARTHEST_MM = 1e5


@dataclass(frozen=True, eq=False)
class Contour:
    """(N, 3) points in LPS mm, of a DICOM geometric type, and the slice that they lie on, if known."""

    kind: str
    points_mm: np.ndarray
    image: Slice | None = None

    @property
    def is_closed(self) -> bool:
        return self.kind in (CLOSED, CLOSED_XOR)


@dataclass(frozen=True, eq=False)
class Structure:
    """A region or point of interest. `meaning` holds DICOM attributes: its type, code and density override."""

    number: int
    name: str
    contours: Sequence[Contour]
    colour: Sequence[int] = ()
    meaning: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class StructureSet:
    """`frames` and `series` are the UIDs of the frames of reference and of the scans that it was drawn on."""

    structures: Sequence[Structure]
    frames: set[str]
    series: set[str]
    header: Dataset


def read_structures(path: Path) -> StructureSet:
    with reading(path, "RTSTRUCT") as dataset:
        drawn: dict[int, list[Dataset]] = {}
        for entry in required(dataset, "ROIContourSequence"):
            drawn.setdefault(int(required(entry, "ReferencedROINumber")), []).append(entry)
        observed = {entry.get("ReferencedROINumber"): entry for entry in dataset.get("RTROIObservationsSequence", ())}
        listed = dataset.get("ReferencedFrameOfReferenceSequence", ())
        structures, frames = [], set()
        for roi in required(dataset, "StructureSetROISequence"):
            number = int(required(roi, "ROINumber"))
            name, entries = str(roi.get("ROIName") or ""), drawn.pop(number, [])
            contours = [_contour(part, name) for entry in entries for part in entry.get("ContourSequence", ())]
            colour = copied(entries[0], "ROIDisplayColor").get("ROIDisplayColor", ()) if entries else ()
            observation = observed.get(number, Dataset())
            observation.decode()  # The text in its sequences leaves this file's character set.
            contours = [contour for contour in contours if len(contour.points_mm)]
            structures.append(Structure(number, name, contours, colour, copied(observation, *_MEANING)))
            if contours:
                frames.add(roi.get("ReferencedFrameOfReferenceUID"))
        if drawn:
            raise ValueError(f"it has contours for ROI number {min(drawn)}, which it does not define")
        if not any(structure.contours for structure in structures):
            raise ValueError("it holds no contours")
        frames = set(filter(None, frames)) or set(filter(None, (frame.get("FrameOfReferenceUID") for frame in listed)))
        studies = [study for frame in listed for study in frame.get("RTReferencedStudySequence", ())]
        series = {scan.get("SeriesInstanceUID") for s in studies for scan in s.get("RTReferencedSeriesSequence", ())}
        return StructureSet(structures, frames, set(filter(None, series)), dataset)


def write_structures(structures: Sequence[Structure], destination: DicomScan, label: str, path: Path) -> None:
    scan = destination.header
    dataset = new_object(RTStructureSetStorage, "RTSTRUCT", "Deformed structures", scan)
    frame = item(FrameOfReferenceUID=scan.FrameOfReferenceUID)
    if images := destination.references():
        series = item(SeriesInstanceUID=scan.SeriesInstanceUID, ContourImageSequence=images)
        study = item(ReferencedSOPClassUID=_STUDY_CLASS, ReferencedSOPInstanceUID=scan.StudyInstanceUID)
        study.RTReferencedSeriesSequence, frame.RTReferencedStudySequence = [series], [study]
    dataset.ReferencedFrameOfReferenceSequence = [frame]
    dataset.OperatorsName, dataset.ApprovalStatus = None, "UNAPPROVED"
    dataset.StructureSetLabel = f"DIR {label}".encode()[:16].decode(errors="ignore").strip()
    dataset.StructureSetDate, dataset.StructureSetTime = dataset.InstanceCreationDate, dataset.InstanceCreationTime
    dataset.StructureSetROISequence = [
        item(
            ROINumber=structure.number,
            ReferencedFrameOfReferenceUID=scan.FrameOfReferenceUID,
            ROIName=structure.name,
            ROIGenerationAlgorithm="AUTOMATIC",
        )
        for structure in structures
    ]
    dataset.ROIContourSequence = list(map(_drawing, structures))
    dataset.RTROIObservationsSequence = [
        item(
            **{"RTROIInterpretedType": None, **structure.meaning},
            ObservationNumber=structure.number,
            ReferencedROINumber=structure.number,
            ROIInterpreter=None,
        )
        for structure in structures
    ]
    write_object(dataset, path)


def _contour(entry: Dataset, name: str) -> Contour:
    # pydicom would make an object of each of a million numbers.
    text = getattr(entry.get_item(_CONTOUR_DATA), "value", None) or b""
    try:
        points = np.array(text.strip(b" \0").split(b"\\") if text else (), np.float64).reshape(-1, 3)
        whole = (np.abs(points) < _FARTHEST_MM).all() and len(points) == entry.get("NumberOfContourPoints", len(points))
    except ValueError:
        whole = False
    if not whole:
        raise ValueError(f"a contour of '{name}' is cut short or damaged")
    return Contour(required(entry, "ContourGeometricType"), points)


def _drawing(structure: Structure) -> Dataset:
    distinct = [round(255 * part) for part in colorsys.hsv_to_rgb(structure.number * 0.618 % 1, 0.8, 1)]
    drawing = item(ReferencedROINumber=structure.number, ROIDisplayColor=list(structure.colour) or distinct)
    if structure.contours:
        drawing.ContourSequence = list(map(_entry, structure.contours))
    return drawing


def _entry(contour: Contour) -> Dataset:
    entry = item(ContourGeometricType=contour.kind, NumberOfContourPoints=len(contour.points_mm))
    if contour.image and has_uids(contour.image):
        entry.ContourImageSequence = [slice_reference(contour.image)]
    text = "\\".join(map(str, contour.points_mm.round(4).ravel().tolist())).encode()
    # As bytes, which pydicom does not parse again. With implicit VR the file does not tell the difference.
    entry.add_new(_CONTOUR_DATA, "OB", text + b" " * (len(text) % 2))
    return entry
