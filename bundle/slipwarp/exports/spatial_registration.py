"""A DICOM Deformable Spatial Registration object (PS3.3 A.39.2)."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset
from pydicom.uid import DeformableSpatialRegistrationStorage

from slipwarp.data.dicom.slices import leniently
from slipwarp.data.dicom_objects import (
    DicomScan,
    code,
    decimals,
    in_dicom_order,
    item,
    new_object,
    write_object,
)
from slipwarp.errors import InputError
from slipwarp.geometry import Field

MOST_VECTORS = (2**32 - 2**20) // 12  # A DICOM sequence's length has 32 bits.


@leniently()
def write_registration(field: Field, fixed: DicomScan, moving: DicomScan, path: Path) -> None:
    """The object lies in the fixed scan's frame; DICOM's "source" is moving."""
    if np.prod(field.grid.shape) > MOST_VECTORS:
        raise InputError(f"A DICOM registration holds at most {MOST_VECTORS:,} vectors; try --spacing_mm 2.")
    vectors, grid = in_dicom_order(field.vectors_mm, field.grid)
    lattice = item(
        ImagePositionPatient=decimals(grid.origin_mm),
        ImageOrientationPatient=decimals(grid.direction.T[:2].ravel()),
        GridDimensions=list(grid.shape),
        GridResolution=grid.spacing_mm.tolist(),
        VectorGridData=np.moveaxis(vectors, 0, -1).astype("<f4", copy=False).tobytes(),
    )
    deformed = _registration(moving, code("125024", "Image Content-based Alignment"))
    deformed.DeformableRegistrationGridSequence = [lattice]
    dataset = new_object(DeformableSpatialRegistrationStorage, "REG", "Deformable registration", fixed.header)
    dataset.Laterality = fixed.header.get("Laterality")
    dataset.DeviceSerialNumber = "0"
    dataset.ContentDate, dataset.ContentTime = dataset.InstanceCreationDate, dataset.InstanceCreationTime
    dataset.ContentLabel, dataset.ContentDescription, dataset.ContentCreatorName = "REGISTRATION", None, None
    # An item without a grid names the fixed images, which their frame alone does not in a 4D-CT.
    dataset.DeformableRegistrationSequence = [
        _registration(fixed, code("125021", "Frame of Reference Identity")),
        deformed,
    ]
    _list_instances(dataset, [fixed, moving])
    write_object(dataset, path)


def _registration(scan: DicomScan, method: Dataset) -> Dataset:
    entry = item(SourceFrameOfReferenceUID=scan.header.FrameOfReferenceUID, RegistrationTypeCodeSequence=[method])
    if images := scan.references():
        entry.ReferencedImageSequence = images
    return entry


def _list_instances(dataset: Dataset, scans: Sequence[DicomScan]) -> None:
    """The Common Instance Reference module, which lists them by study and series."""
    studies: dict[str, dict[str, dict[str, Dataset]]] = {}
    for scan in filter(DicomScan.references, scans):
        series = studies.setdefault(scan.header.StudyInstanceUID, {}).setdefault(scan.header.SeriesInstanceUID, {})
        series |= {image.ReferencedSOPInstanceUID: image for image in scan.references()}
    for study, own in studies.items():
        listed = [item(SeriesInstanceUID=uid, ReferencedInstanceSequence=list(own[uid].values())) for uid in own]
        if study == dataset.StudyInstanceUID:
            dataset.ReferencedSeriesSequence = listed
        else:
            other = item(StudyInstanceUID=study, ReferencedSeriesSequence=listed)
            dataset.StudiesContainingOtherReferencedInstancesSequence = [other]
