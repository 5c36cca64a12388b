"""NIfTI, through nibabel."""

import logging
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.arrayproxy import ArrayProxy

from slipwarp.geometry import RAS_TO_LPS
from slipwarp.headers import NIFTI_SUFFIXES, has_suffix, nifti_kind

SUFFIXES = NIFTI_SUFFIXES
_CHUNK_BYTES = 2**20
_MILLIMETRES = {1: 1e3, 3: 1e-3}  # The codes of metres and microns.
_LOG_LOCK = threading.Lock()


def load(path: Path) -> nib.Nifti1Image:
    """The header now, the voxels on request."""
    with _reading(path) as stream:
        kind = nifti_kind(stream.read(nib.Nifti2Header.sizeof_hdr))
    log = logging.getLogger("nibabel.global")  # It prints each fault of a header, also those that it then raises.
    with _LOG_LOCK:
        was_disabled, log.disabled = log.disabled, True
        try:
            return kind.from_file_map(kind.make_file_map({"image": str(path)}), mmap=False)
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


def volumes(image: nib.Nifti1Image, shape: tuple[int, ...], first: int = 0) -> Iterator[np.ndarray]:
    """The voxels in consecutive blocks of this shape, from block `first` on. A file is read as they are asked for."""
    proxy: Any = image.dataobj
    count = math.prod(image.shape) // math.prod(shape)
    named = type(proxy) is ArrayProxy and isinstance(proxy.file_like, str | os.PathLike)
    if not named or not has_suffix(Path(proxy.file_like), SUFFIXES):
        yield from np.moveaxis(np.asanyarray(proxy).reshape(*shape, count, order="F"), -1, 0)[first:]
        return
    with _reading(Path(proxy.file_like)) as stream:
        stream.seek(proxy.offset + first * math.prod(shape) * proxy.dtype.itemsize)
        for index in range(first, count):
            values = _read(stream, shape, proxy.dtype)
            if index == count - 1:
                stream.read()  # The checksum is only tested at the end of the stream.
            if (proxy.slope, proxy.inter) != (1, 0):
                values = values.astype(np.float32, copy=False)
                values *= proxy.slope
                values += proxy.inter
            yield values


def _read(stream: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """nibabel would hold a second copy of compressed voxels, and claim all the memory before it finds a file short."""
    raw = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    for start in range(0, len(raw), _CHUNK_BYTES):
        chunk = raw[start : start + _CHUNK_BYTES]
        if stream.readinto(chunk) < len(chunk):
            raise EOFError
    return raw.view(dtype).reshape(shape, order="F")


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    with igzip.open(path) if has_suffix(path, (".gz",)) else path.open("rb") as stream:  # Twice as fast as zlib.
        try:
            yield stream
        except (EOFError, OSError, isal_zlib.error) as error:  # type: ignore[misc]
            raise ValueError("it is cut short or damaged") from error
