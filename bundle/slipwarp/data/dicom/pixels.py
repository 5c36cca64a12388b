"""The voxels of a stack of DICOM slices."""

from pathlib import Path

import numpy as np
from pydicom import dcmread, uid

from slipwarp.data import itk_formats
from slipwarp.data.dicom.slices import DamagedFileError, Slice, leniently

_UNPACKED = (*uid.UncompressedTransferSyntaxes, uid.RLELossless)
_JPEG_2000 = uid.JPEG2000Lossless, uid.JPEG2000
_SHORT = np.iinfo(np.int16)


def voxels(slices: list[Slice]) -> np.ndarray:
    """(X, Y, Z), each slice scaled by its own slope and intercept: int16 if that holds the values, else float32."""
    scales = np.array(
        [[float(one.tags["RescaleSlope"] or 1), float(one.tags["RescaleIntercept"] or 0)] for one in slices], np.float32
    )
    volume = np.empty((len(slices), *slices[0].size[::-1]), np.float32 if (scales % 1).any() else np.int16)
    path, frames = None, volume[:0]
    for index in sorted(range(len(slices)), key=lambda index: slices[index].path):
        one, (slope, intercept) = slices[index], scales[index]
        if one.path != path:
            path, frames = one.path, _stored(one.path).reshape(-1, *volume.shape[1:])
        plane = frames[one.frame].astype(np.float32) * slope + intercept
        if volume.dtype == np.int16 and (
            frames.dtype.kind == "f" or plane.min() < _SHORT.min or plane.max() > _SHORT.max
        ):
            volume = volume.astype(np.float32)
        volume[index] = plane
    return volume.T


def _stored(path: Path) -> np.ndarray:
    try:
        with leniently():
            file = dcmread(path, force=True)
            if "TransferSyntaxUID" not in file.file_meta:
                file.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian  # The standard's default.
            syntax = file.file_meta.TransferSyntaxUID
            # For lossless JPEG pydicom needs a plug-in, and its version 2 fails on signed JPEG 2000 under NumPy 2.
            if syntax in _UNPACKED or (syntax in _JPEG_2000 and not file.PixelRepresentation) or not file.PixelData:
                return file.pixel_array
            return itk_formats.stored_dicom_values(path)
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        raise DamagedFileError(path) from error
