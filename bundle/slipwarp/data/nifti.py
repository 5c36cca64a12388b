"""NIfTI, through nibabel."""

from pathlib import Path

import nibabel as nib
import numpy as np
from isal import igzip

from slipwarp.geometry import RAS_TO_LPS, Grid

SUFFIXES = (".nii", ".nii.gz")
_MILLIMETRES = {"meter": 1e3, "micron": 1e-3}


def load(path: Path) -> nib.Nifti1Image:
    """The header now, the voxels on request."""
    return nib.load(path, mmap=False)  # type: ignore[return-value]


def affine_lps_mm(image: nib.Nifti1Image) -> np.ndarray:
    header = image.header
    if not isinstance(header, nib.Nifti1Header):
        return RAS_TO_LPS @ image.affine
    if not header["sform_code"] and not header["qform_code"]:
        raise ValueError("its header gives no orientation (qform and sform are both unset); convert it again")
    unit = _MILLIMETRES.get(header.get_xyzt_units()[0], 1.0)
    return np.diag([unit, unit, unit, 1]) @ RAS_TO_LPS @ image.affine


def voxels(image: nib.Nifti1Image) -> np.ndarray:
    name = image.get_filename()
    if name is None or not nib.is_proxy(image.dataobj) or not name.lower().endswith(".gz"):
        return np.asanyarray(image.dataobj)
    with igzip.open(name) as stream:  # Twice as fast as zlib.
        values = np.asanyarray(type(image).from_stream(stream).dataobj)
        stream.read()  # The checksum is only tested at the end of the stream.
    return values


def write(values: np.ndarray, grid: Grid, path: Path, intent: str = "none") -> None:
    image = nib.Nifti1Image(values, RAS_TO_LPS @ grid.affine, dtype=values.dtype)
    image.set_qform(image.affine, "scanner")
    image.set_sform(image.affine, "scanner")
    image.header.set_xyzt_units("mm")
    image.header.set_intent(intent)
    with igzip.open(path, "wb", compresslevel=1) if path.name.lower().endswith(".gz") else path.open("wb") as stream:
        image.to_stream(stream)
