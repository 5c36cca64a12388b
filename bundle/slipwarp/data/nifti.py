"""NIfTI, through nibabel."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.arrayproxy import ArrayProxy

from slipwarp.geometry import RAS_TO_LPS, Grid

SUFFIXES = (".nii", ".nii.gz")
_MILLIMETRES = {1: 1e3, 3: 1e-3}  # The codes of metres and microns.


def load(path: Path) -> nib.Nifti1Image:
    """The header now, the voxels on request."""
    with _reading(path) as stream:
        start = stream.read(nib.Nifti2Header.sizeof_hdr)
    kinds = [kind for kind in (nib.Nifti1Image, nib.Nifti2Image) if kind.header_class.may_contain_header(start)]
    if not kinds:
        raise ValueError("it does not start with a NIfTI header" if start else "it is empty")
    log = logging.getLogger("nibabel.global")  # It prints each fault of a header, also those that it then raises.
    was_disabled, log.disabled = log.disabled, True
    try:
        return kinds[0].from_file_map(kinds[0].make_file_map({"image": str(path)}), mmap=False)
    finally:
        log.disabled = was_disabled


def affine_lps_mm(image: nib.Nifti1Image) -> np.ndarray:
    header = image.header
    if not isinstance(header, nib.Nifti1Header):
        return RAS_TO_LPS @ image.affine
    if not header["sform_code"] and not header["qform_code"]:
        raise ValueError("its header gives no orientation (qform and sform are both unset); convert it again")
    unit = _MILLIMETRES.get(int(header["xyzt_units"]) % 8, 1.0)
    return np.diag([unit, unit, unit, 1]) @ RAS_TO_LPS @ image.affine


def voxels(image: nib.Nifti1Image) -> np.ndarray:
    proxy: Any = image.dataobj
    if type(proxy) is not ArrayProxy or not isinstance(proxy.file_like, str | os.PathLike):
        return np.asanyarray(proxy)
    path, layout = Path(proxy.file_like), (proxy.shape, proxy.dtype, proxy.offset, proxy.slope, proxy.inter)
    kind = None if (proxy.slope, proxy.inter) == (1, 0) else np.float32  # nibabel would scale to float64.
    if path.suffix.lower() not in (".nii", ".gz"):
        return np.asarray(proxy, kind)
    with _reading(path) as stream:
        values = np.asarray(ArrayProxy(stream, layout, mmap=False, order=proxy.order), kind)
        stream.read()  # The checksum is only tested at the end of the stream.
    return values


def write(values: np.ndarray, grid: Grid, path: Path, intent: str = "none") -> None:
    image = nib.Nifti1Image(values, RAS_TO_LPS @ grid.affine, dtype=values.dtype)
    image.set_qform(image.affine, "scanner")
    image.set_sform(image.affine, "scanner")
    image.header.set_xyzt_units("mm")
    image.header.set_intent(intent)
    with igzip.open(path, "wb", compresslevel=1) if _is_compressed(path) else path.open("wb") as stream:
        image.to_stream(stream)


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    with igzip.open(path) if _is_compressed(path) else path.open("rb") as stream:  # Twice as fast as zlib.
        try:
            yield stream
        except (EOFError, OSError, isal_zlib.error) as error:  # type: ignore[misc]
            raise ValueError("it is cut short or damaged") from error


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"
