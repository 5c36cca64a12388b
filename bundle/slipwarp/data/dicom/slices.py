"""Where each slice of a DICOM file lies and what it belongs to, from the header alone."""

import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, dcmread
from pydicom.uid import UID

PHASE_TAGS = {
    "NominalPercentageOfRespiratoryPhase": "phase",
    "NominalPercentageOfCardiacPhase": "phase",
    "TemporalPositionIndex": "time point",
    "TemporalPositionIdentifier": "time point",
}
ACQUISITION_TAGS = {
    "AcquisitionNumber": "acquisition",
    "FrameAcquisitionNumber": "acquisition",
    "AcquisitionTime": "time",
}
OTHER_TAGS = {
    "ImageComments": "comment",
    "SeriesDescription": "description",
    "EchoNumbers": "echo",
    "EffectiveEchoTime": "echo time",
    "ImageType": "type",
    "StackID": "stack",
    "TriggerTime": "trigger time",
    "FrameReferenceTime": "time",
    "ConvolutionKernel": "kernel",
}
"""With the two above: what may tell the volumes of one series apart, and what messages call it."""

_KEPT = (
    *PHASE_TAGS,
    *ACQUISITION_TAGS,
    *OTHER_TAGS,
    *("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID", "SeriesNumber", "InstanceNumber"),
    *("Modality", "StudyDate", "SeriesTime", "RescaleSlope", "RescaleIntercept"),
)
_PLACE = "ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"
_FIRST_ELEMENT = re.compile(rb"[\x02\x08]\x00[\x00-\x18]\x00(UL|CS|DA|UI|[\x04-\x40]\x00\x00\x00)")
_NOT_SCANS = "RTDOSE", "RTIMAGE", "SEG"
_FILTERS_LOCK = threading.RLock()  # The warning filters are global, and two threads would restore each other's.


@dataclass(frozen=True, eq=False)
class Slice:
    """A file, or one frame of it. `tags` holds text, which is empty for what the header lacks.

    Attributes:
        axes: (2, 3), the directions in which the column and the row index grow.
        pixel_mm, size: along those axes.
    """

    path: Path
    frame: int
    origin_mm: np.ndarray
    axes: np.ndarray
    pixel_mm: np.ndarray
    size: tuple[int, int]
    tags: dict[str, str]


class DamagedFileError(ValueError):
    """`series_uid` is as much of the UID as is left, which may be nothing."""

    def __init__(self, path: Path, series_uid: str = "") -> None:
        super().__init__(f"its slice {path.name} is cut short or damaged")
        self.series_uid = series_uid


def is_dicom(path: Path) -> bool:
    """Some planning systems leave out the preamble, and start with the first element."""
    with path.open("rb") as stream:
        start = stream.read(132)
    return start[128:] == b"DICM" or _FIRST_ELEMENT.match(start) is not None


def read_slices(path: Path) -> list[Slice]:
    """None for a file that is no part of a scan, such as a note, a localiser, a dose or a structure set."""
    if not is_dicom(path):
        if path.suffix.lower() in (".dcm", ".ima") and path.stat().st_size < 132:
            raise DamagedFileError(path)
        return []
    series_uid = ""
    try:
        with leniently():
            header = dcmread(path, stop_before_pixels=True, force=True)
            series_uid = str(header.get("SeriesInstanceUID") or "")
            return list(_slices(path, header))
    except PermissionError:
        raise
    except Exception as error:
        raise DamagedFileError(path, series_uid) from error


@contextmanager
def leniently() -> Iterator[None]:
    """pydicom warns of each value that breaks the standard, as many that anonymisers write do."""
    with _FILTERS_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom")
        yield


def _slices(path: Path, header: Dataset) -> Iterator[Slice]:
    if "BitsAllocated" not in header:  # It follows all that places a slice.
        kind = header.file_meta.get("MediaStorageSOPClassUID") or header.get("SOPClassUID") or ""
        if "Image Storage" in UID(kind).name or len(header) == 0:
            raise EOFError
        return
    if header.get("Modality") in _NOT_SCANS or header.get("SamplesPerPixel", 1) != 1:
        return
    frames = header.get("PerFrameFunctionalGroupsSequence") or [Dataset()]
    if len(frames) != int(header.get("NumberOfFrames") or 1) or "LOCALIZER" in (header.get("ImageType") or ""):
        return
    shared = _values(header)
    for groups in header.get("SharedFunctionalGroupsSequence") or []:
        shared |= _values_in_groups(groups)
    for frame, groups in enumerate(frames):
        values = shared | _values_in_groups(groups)
        if _PLACE[0] in values and _PLACE[1] in values:
            origin, axes, (row_mm, column_mm) = (np.array(values[key], np.float64) for key in _PLACE)
            tags = {key: str(values.get(key, "")).strip() for key in _KEPT}
            size = int(header.Columns), int(header.Rows)
            yield Slice(path, frame, origin.reshape(3), axes.reshape(2, 3), np.array([column_mm, row_mm]), size, tags)


def _values(item: Dataset) -> dict[str, Any]:
    found = {key: item[key].value for key in (*_KEPT, *_PLACE) if key in item}
    return {key: value for key, value in found.items() if value not in (None, "")}


def _values_in_groups(groups: Dataset) -> dict[str, Any]:
    """Enhanced files keep each value in the one item of some sequence. Private sequences may hold stale copies."""
    items = (group.value[0] for group in groups if group.VR == "SQ" and group.value and not group.is_private)
    return {key: value for item in items for key, value in _values(item).items()}
