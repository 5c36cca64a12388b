"""The size limit, and as much of each format's header as it takes to apply it. Nothing here imports PyTorch."""

import gzip
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import nibabel as nib

from slipwarp.errors import InputError

MOST_VOXELS = 2**30
NIFTI_SUFFIXES = (".nii", ".nii.gz")
ITK_SUFFIXES = (".mha", ".mhd", ".nrrd", ".nhdr")
_LONGEST_TEXT_HEADER = 2**20


def has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes)


def check_size(shape: Sequence[int]) -> None:
    if math.prod(map(int, shape[:3])) > MOST_VOXELS:
        raise ValueError(f"its shape is {tuple(shape)}, beyond the limit of {MOST_VOXELS:,} voxels")


def refuse_oversized(*sources: str | os.PathLike[str]) -> None:
    """For a command to call before its slow imports. Any other fault of a file is left for its reader to name."""
    for source in sources:
        shape: Sequence[int] = ()
        with suppress(Exception):
            shape = _promised_shape(Path(source).expanduser())
        try:
            check_size(shape)
        except ValueError as error:
            raise InputError(f"Cannot use {source}: {error}.") from error


def nifti_kind(start: bytes) -> type[nib.Nifti1Image]:
    """NIfTI-1 or NIfTI-2, from a file's first 540 bytes."""
    for kind in (nib.Nifti1Image, nib.Nifti2Image):
        if kind.header_class.may_contain_header(start):
            return kind
    raise ValueError("it does not start with a NIfTI header" if start else "it is empty")


def text_header(path: Path) -> tuple[dict[str, str], int]:
    """A MetaImage or NRRD header with its keys in lower case and without spaces, and its length in bytes."""
    header = {}
    with path.open("rb") as stream:
        while line := stream.readline(_LONGEST_TEXT_HEADER - stream.tell()):
            key, value, *_ = *(part.strip() for part in re.split("[:=]", os.fsdecode(line), maxsplit=1)), ""
            header[key.lower().replace(" ", "")] = value
            if key == "ElementDataFile" or (not key and "encoding" in header):
                break
        return header, stream.tell()


def voxel_file(path: Path) -> Path:
    """The file that holds an image's voxels, which a MetaImage or NRRD header may name."""
    header = (
        text_header(path)[0] if has_suffix(path, ITK_SUFFIXES) and path.is_file() and os.access(path, os.R_OK) else {}
    )
    name = header.get("elementdatafile", header.get("datafile", "LOCAL"))
    return path if name.upper() == "LOCAL" else path.parent / name


def _promised_shape(path: Path) -> Sequence[int]:
    if path.is_dir():
        path = max((file for file in path.iterdir() if file.is_file()), key=lambda file: file.suffix.lower() == ".dcm")
    elif has_suffix(path, NIFTI_SUFFIXES):
        with gzip.open(path) if has_suffix(path, (".gz",)) else path.open("rb") as stream:
            start = stream.read(nib.Nifti2Header.sizeof_hdr)
        kind = nifti_kind(start).header_class
        return kind(start[: kind.sizeof_hdr], check=False).get_data_shape()
    elif has_suffix(path, ITK_SUFFIXES):
        header, _ = text_header(path)
        return [int(size) for size in header.get("dimsize", header.get("sizes", "")).split()]
    from pydicom import dcmread

    first = dcmread(path, stop_before_pixels=True)
    return first.Columns, first.Rows, int(first.get("NumberOfFrames", 1))
