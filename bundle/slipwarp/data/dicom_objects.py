"""What every DICOM object that we write has in common."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import dcmread
from pydicom.dataset import Dataset, FileMetaDataset, validate_file_meta
from pydicom.uid import UID, ImplicitVRLittleEndian, generate_uid
from torch import Tensor

import slipwarp
from slipwarp.data.dicom import Slice, find_stack, is_dicom
from slipwarp.data.dicom.slices import leniently
from slipwarp.data.images import naming
from slipwarp.errors import InputError
from slipwarp.geometry import Grid
from slipwarp.geometry.resampling import permute_space

_MAKER = "slipwarp"
_ALWAYS_PRESENT = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "PositionReferenceIndicator"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
_PRESENT_IF_KNOWN = (
    *("IssuerOfPatientID", "StudyDescription"),
    *("PatientIdentityRemoved", "DeidentificationMethod", "DeidentificationMethodCodeSequence"),
)


@dataclass(frozen=True, eq=False)
class DicomScan:
    """What a new object refers to. `header` gives the patient, study and frame of reference."""

    header: Dataset
    slices: Sequence[Slice] = ()

    @classmethod
    def find(cls, source: Mapping[str, Any], way_out: str) -> "DicomScan":
        """The scan that an `Image.source` describes."""
        path = Path(source["path"])
        with naming(str(path)), leniently():
            if not path.exists():
                raise ValueError(f"the DICOM scan that was registered is no longer there; {way_out}")
            stack = find_stack(path, source.get("series"))
            uids = stack.tags["SeriesInstanceUID"], stack.tags["FrameOfReferenceUID"]
            if uids != (source["series_uid"], source["frame_of_reference_uid"]):
                raise ValueError(f"it now holds another scan than the one that was registered; {way_out}")
            header = dcmread(stack.slices[0].path, stop_before_pixels=True, force=True)
            header.StudyInstanceUID = header.get("StudyInstanceUID") or generate_uid(entropy_srcs=[uids[1]])
            header.decode()  # Text leaves this file's character set.
        return cls(header, stack.slices)

    def references(self) -> list[Dataset]:
        """To each file, whole."""
        return [_instance(one) for one in {one.path: one for one in self.slices}.values() if has_uids(one)]


def has_uids(one: Slice) -> bool:
    """Some anonymisers blank them. Then only the frame of reference ties a new object to the scan."""
    return all(one.tags[keyword] for keyword in ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID"))


def _instance(one: Slice) -> Dataset:
    return item(ReferencedSOPClassUID=one.tags["SOPClassUID"], ReferencedSOPInstanceUID=one.tags["SOPInstanceUID"])


def slice_reference(one: Slice) -> Dataset:
    image = _instance(one)
    if "Enhanced" in UID(one.tags["SOPClassUID"]).name:
        image.ReferencedFrameNumber = one.frame + 1
    return image


def item(**attributes: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def copied(source: Dataset, *keywords: str) -> dict[str, Any]:
    """Those of the attributes that have a value."""
    return {keyword: source.get(keyword) for keyword in keywords if source.get(keyword)}


def code(value: str, meaning: str) -> Dataset:
    return item(CodeValue=value, CodingSchemeDesignator="DCM", CodeMeaning=meaning)


def decimals(values: Iterable[float]) -> list[str]:
    """Within the 16 characters of a decimal string."""
    return [f"{round(value, 12) + 0.0:.9g}" for value in values]


def new_object(sop_class: str, modality: str, description: str, scan: Dataset) -> Dataset:
    """The only instance of a new series, in the patient, study and frame of reference of `scan`."""
    now = datetime.now()
    return item(
        **{keyword: scan.get(keyword) for keyword in _ALWAYS_PRESENT},
        **copied(scan, *_PRESENT_IF_KNOWN),
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=sop_class,
        SOPInstanceUID=generate_uid(None),
        InstanceCreationDate=f"{now:%Y%m%d}",
        InstanceCreationTime=f"{now:%H%M%S}",
        InstanceNumber=1,
        StudyInstanceUID=scan.StudyInstanceUID,
        FrameOfReferenceUID=scan.FrameOfReferenceUID,
        Modality=modality,
        SeriesInstanceUID=generate_uid(None),
        SeriesNumber=900,
        SeriesDescription=description,
        Manufacturer=_MAKER,
        ManufacturerModelName=_MAKER,
        SoftwareVersions=slipwarp.__version__,
    )


def check_replaceable(path: Path) -> None:
    """Refuse to replace another program's DICOM file, such as the last of `RD*.dcm` when the output is forgotten."""
    with naming(str(path)), leniently():
        if path.is_file() and is_dicom(path):
            header = dcmread(path, force=True, specific_tags=["Modality", "Manufacturer"])
            if header.get("Manufacturer") != _MAKER:
                kind = f"a DICOM {header.get('Modality', 'image')} file that slipwarp did not write"
                raise InputError(f"Cannot write {path}: it is {kind}. Choose another name.")


def write_object(dataset: Dataset, path: Path) -> None:
    """With implicit VR, which every system reads, and in which a contour may pass 64 kB."""
    meta = FileMetaDataset()
    meta.FileMetaInformationGroupLength = 0  # pydicom fills it in.
    meta.MediaStorageSOPClassUID, meta.MediaStorageSOPInstanceUID = dataset.SOPClassUID, dataset.SOPInstanceUID
    meta.TransferSyntaxUID = ImplicitVRLittleEndian
    validate_file_meta(meta)
    dataset.file_meta, dataset.preamble = meta, bytes(128)
    dataset.save_as(path)


def in_dicom_order(values: Tensor, grid: Grid) -> tuple[np.ndarray, Grid]:
    """(..., frames, rows, columns) from (..., X, Y, Z), and the grid whose axes run to left, posterior and superior.

    Several readers assume that order, whatever the header says.
    """
    order, flips = grid.axial_order()
    array = permute_space(values.cpu(), order).numpy()
    return np.flip(array, tuple(axis - 3 for axis in flips)), grid.axial().permuted((2, 1, 0))
