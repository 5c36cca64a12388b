"""MetaImage, NRRD, JPEG in DICOM and transforms, through ITK, which is slow to import and so loaded on first use."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from slipwarp.geometry import Grid
from slipwarp.headers import ITK_SUFFIXES, text_header, voxel_file

IMAGE_SUFFIXES = ITK_SUFFIXES
TRANSFORM_SUFFIXES = (".tfm", ".txt", ".mat", ".h5")
_STDERR_LOCK = threading.Lock()

ShapeCheck = Callable[[tuple[int, ...]], object]
"""Is given the shape that a header promises, and raises to keep the voxels from loading."""


def affine_lps_mm(image: Any) -> np.ndarray:
    import itk

    if image.GetImageDimension() < 3:
        raise ValueError("it is a 2D image, and a 3D scan is needed")
    direction = itk.array_from_matrix(image.GetDirection())[:3, :3]
    return Grid.regular((1, 1, 1), list(image.GetSpacing())[:3], list(image.GetOrigin())[:3], direction).affine


def voxels(image: Any) -> np.ndarray:
    """(X, Y, Z), then any further axes, then the components of a vector. It shares the image's memory."""
    import itk

    array = np.asarray(memoryview(itk.array_view_from_image(image)))  # The memoryview keeps the image alive.
    return np.moveaxis(array.T, 0, -1) if array.ndim > image.GetImageDimension() else array.T


def load(path: Path, check: ShapeCheck) -> tuple[np.ndarray, np.ndarray]:
    """The voxels, and the affine to LPS mm."""
    import itk

    # Naming the reader spares loading every other one, and accepts suffixes in upper case.
    is_meta = path.suffix.lower() in (".mha", ".mhd")
    header = (itk.MetaImageIO if is_meta else itk.NrrdImageIO).New()
    with _quietly(f"it does not start with a valid {'MetaImage' if is_meta else 'NRRD'} header"):
        header.SetFileName(str(path))
        header.ReadImageInformation()
    sizes, components = _sizes(header)
    check(sizes + components)
    # ITK's Python package lacks most pixel types, so the reader converts to one that holds the file's values.
    stored = header.GetComponentTypeAsString(header.GetComponentType())
    exact = {"unsigned_char": itk.UC, "char": itk.SS, "short": itk.SS, "unsigned_short": itk.US, "float": itk.F}
    kind = itk.VectorImage[itk.F, len(sizes)] if components else itk.Image[exact.get(stored, itk.D), len(sizes)]
    reader = itk.ImageFileReader[kind].New(FileName=str(path), ImageIO=header)
    with _quietly("its voxels are cut short, damaged, or in a data file that is missing"):
        _verify_checksum(path)
        reader.Update()
    values = voxels(reader.GetOutput())
    if not components and stored not in (*exact, "double"):
        values = values.astype(np.int32 if stored == "int" else np.int64)
    return values, affine_lps_mm(reader.GetOutput())


def stored_dicom_values(path: Path) -> np.ndarray:
    """(frames, rows, columns) before their slope and intercept, which ITK applies and this takes out again."""
    import itk

    header = itk.GDCMImageIO.New()
    reader = itk.ImageFileReader[itk.Image[itk.D, 3]].New(FileName=str(path), ImageIO=header)
    with _quietly("it cannot be decoded"):
        reader.Update()
    values = itk.array_view_from_image(reader.GetOutput())
    return np.rint((values - header.GetRescaleIntercept()) / header.GetRescaleSlope()).astype(np.int32)


@contextmanager
def _quietly(cause: str) -> Iterator[None]:
    """Hold back what ITK's C++ libraries print, and raise `cause` in place of their errors."""
    with _STDERR_LOCK, Path(os.devnull).open("wb") as nowhere:
        sys.stderr.flush()
        stderr = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        except (RuntimeError, isal_zlib.error) as error:  # type: ignore[misc]
            raise ValueError(cause) from error
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def _verify_checksum(path: Path) -> None:
    """ITK unpacks MetaImage and NRRD without testing their checksum, and would return damaged voxels."""
    header, start = text_header(path)
    packed = header.get("compresseddata", header.get("encoding", "")).lower() in ("true", "gz", "gzip")
    if (detached := voxel_file(path)) != path:
        path, start = detached, 0
    if not packed or not path.is_file() or any(header.get(key, "0") != "0" for key in ("lineskip", "headersize")):
        return
    with path.open("rb") as stream:
        stream.seek(start)
        unpacker = isal_zlib.decompressobj(31 if stream.peek(1)[:1] == b"\x1f" else 15)  # gzip or zlib
        while not unpacker.eof and (chunk := stream.read(1 << 16)):
            unpacker.decompress(chunk)
    if not unpacker.eof:
        raise RuntimeError("the stream has no end")


def _sizes(header: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The sizes of the axes, and of the vectors if there are any."""
    components = header.GetNumberOfComponents()
    return tuple(map(header.GetDimensions, range(header.GetNumberOfDimensions()))), (components,) * (components > 1)


def read_transform(path: Path) -> tuple[np.ndarray, Any]:
    """An ITK transform as a 4x4 matrix, and the image of any displacements that move points before it does.

    That is the order in ANTs' composite transform.
    """
    import itk

    with _quietly("it is damaged or not an ITK transform file"):
        parts = itk.transformread(str(path))
    is_single, displacements = len(parts) == 1 and parts[0].GetInputSpaceDimension() == 3, None
    if is_single and (whole := parts[0]).GetNameOfClass() == "CompositeTransform":
        parts = [whole.GetNthTransform(n) for n in range(whole.GetNumberOfTransforms())]
    if is_single and parts and parts[-1].GetNameOfClass() == "DisplacementFieldTransform":
        displacements = itk.down_cast(parts.pop()).GetDisplacementField()
    if not is_single or not all(part.IsLinear() for part in parts):
        raise ValueError(
            "it is neither one linear 3D transform, nor a field with linear ones after it; give it as a field's image"
        )
    points = np.eye(4, 3, k=-1)
    for part in reversed(parts):
        points = np.array([part.TransformPoint(point.tolist()) for point in points])
    return np.vstack([np.c_[(points[1:] - points[0]).T, points[0]], [0, 0, 0, 1]]), displacements
