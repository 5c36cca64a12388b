"""Opens RTSTRUCT and RTDOSE files, whatever they are called."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pydicom
from pydicom.dataset import Dataset
from pydicom.uid import ImplicitVRLittleEndian

from slipwarp.data.dicom.slices import is_dicom, leniently
from slipwarp.data.images import naming


def modality(path: Path) -> str | None:
    """That of a DICOM file, or None for anything else."""
    with naming(str(path)):
        if not path.is_file() or not is_dicom(path):
            return None
        with path.open("rb") as stream, leniently():
            header = pydicom.filereader.read_partial(stream, lambda tag, *_: tag > 0x00080060, force=True)
            return header.get("Modality")


@contextmanager
def reading(path: Path, expected: str) -> Iterator[Dataset]:
    """Any fault within names the file."""
    with naming(str(path)), leniently():
        if not path.exists():
            raise ValueError("there is no such file")
        if (found := modality(path)) != expected:
            raise ValueError(f"it is {f'a DICOM {found} file' if found else 'no DICOM file'}, and not an {expected}")
        try:
            dataset = pydicom.dcmread(path, force=True)
            for element in dataset.values():  # pydicom takes a last element that is too short.
                if element.is_raw and len(element.value or b"") < element.length < 0xFFFFFFFF:  # type: ignore[union-attr]
                    raise EOFError
            dataset.file_meta.setdefault("TransferSyntaxUID", ImplicitVRLittleEndian)
            yield dataset
        except (EOFError, OSError) as error:
            raise ValueError("it is cut short or damaged") from error


def required(dataset: Dataset, keyword: str) -> Any:
    if (value := dataset.get(keyword)) in (None, ""):
        raise ValueError(f"it has no {keyword}")
    return value
