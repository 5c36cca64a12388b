"""MetaImage, NRRD, DICOM and transform files, through ITK, which is slow to import and so loaded on first use."""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from slipwarp.geometry import Grid

IMAGE_SUFFIXES = (".mha", ".mhd", ".nrrd", ".nhdr")
TRANSFORM_SUFFIXES = (".tfm", ".txt", ".mat", ".h5")
_STDERR_LOCK = threading.Lock()

ShapeCheck = Callable[[tuple[int, ...]], None]
"""Is given the shape that a header promises, and raises to keep the voxels from loading."""


def affine_lps_mm(image: Any) -> np.ndarray:
    import itk

    if image.GetImageDimension() < 3:
        raise ValueError("it is a 2D image, and a 3D scan is needed")
    direction = itk.array_from_matrix(image.GetDirection())[:3, :3]
    return Grid.regular((1, 1, 1), list(image.GetSpacing())[:3], list(image.GetOrigin())[:3], direction).affine


def voxels(image: Any) -> np.ndarray:
    """(X, Y, Z), then any further axes, then the components of a vector."""
    import itk

    array = itk.array_from_image(image)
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


def load_dicom(folder: Path, check: ShapeCheck) -> tuple[np.ndarray, np.ndarray]:
    """The folder's one series. ITK would stack anything, so the slices' positions are checked first."""
    import itk

    finder = itk.GDCMSeriesFileNames.New()
    with _quietly("one of its DICOM files is cut short or damaged"):
        finder.SetUseSeriesDetails(False)
        finder.SetDirectory(str(folder))
        groups = [finder.GetFileNames(uid) for uid in finder.GetSeriesUIDs()]
        found = {Path(name).name for names in groups for name in names}
        for path in sorted(folder.iterdir()):  # ITK leaves out what it cannot parse.
            if path.name not in found and path.is_file() and _is_ct_slice(path):
                raise ValueError(f"its slice {path.name} is cut short or damaged")
        series = [names for names in groups if len(names) > 1]
        if not series:
            raise ValueError("it holds no DICOM series of two or more slices")
        if len(series) > 1:
            sizes = ", ".join(str(len(names)) for names in series)
            raise ValueError(f"it holds {len(series)} DICOM series (of {sizes} slices); put the one to use in a folder")
        reader = itk.ImageSeriesReader[itk.Image[itk.F, 3]].New(ImageIO=itk.GDCMImageIO.New())
        reader.SetFileNames(_stacked(series[0], check))
        reader.Update()
    return voxels(reader.GetOutput()), affine_lps_mm(reader.GetOutput())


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
    header = {}
    with path.open("rb") as stream:
        for line in stream:
            key, value, *_ = *(part.strip() for part in re.split("[:=]", os.fsdecode(line), maxsplit=1)), ""
            header[key.lower().replace(" ", "")] = value
            if key == "ElementDataFile" or (not key and "encoding" in header):
                break
        start = stream.tell()
    packed = header.get("compresseddata", header.get("encoding", "")).lower() in ("true", "gz", "gzip")
    name = header.get("elementdatafile", header.get("datafile", "LOCAL"))
    if name.upper() != "LOCAL":
        path, start = path.parent / name, 0
    if not packed or not path.is_file() or any(header.get(key, "0") != "0" for key in ("lineskip", "headersize")):
        return
    with path.open("rb") as stream:
        stream.seek(start)
        unpacker = isal_zlib.decompressobj(31 if stream.peek(1)[:1] == b"\x1f" else 15)  # gzip or zlib
        while not unpacker.eof and (chunk := stream.read(1 << 16)):
            unpacker.decompress(chunk)
    if not unpacker.eof:
        raise RuntimeError("the stream has no end")


def _is_ct_slice(path: Path) -> bool:
    with path.open("rb") as stream:
        start = stream.read(256)
    return start[128:132] == b"DICM" and b"1.2.840.10008.5.1.4.1.1.2\0" in start


def _sizes(header: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The sizes of the axes, and of the vectors if there are any."""
    components = header.GetNumberOfComponents()
    return tuple(map(header.GetDimensions, range(header.GetNumberOfDimensions()))), (components,) * (components > 1)


def _stacked(names: tuple[str, ...], check: ShapeCheck) -> list[str]:
    """The files in slice order, if they form an even, upright stack."""
    import itk

    header, origins, normals, pixels, layouts = itk.GDCMImageIO.New(), [], [], [], set()
    for name in names:
        header.SetFileName(name)
        header.ReadImageInformation()
        origins.append([header.GetOrigin(axis) for axis in range(3)])
        normals.append(list(header.GetDirection(2)))
        pixels.append([header.GetSpacing(axis) for axis in range(2)])
        layouts.add(_sizes(header))
    if not np.allclose(normals, normals[0], atol=1e-3):
        raise ValueError("its slices are not parallel; remove any localiser image from the folder")
    if len(layouts) > 1 or not np.allclose(pixels, pixels[0], rtol=1e-3):
        raise ValueError("its slices differ in size")
    (columns, rows, frames), components = layouts.pop()
    check((columns, rows, len(names)) + (frames,) * (frames > 1) + components)
    order = np.argsort(np.array(origins) @ normals[0])
    steps = np.diff(np.array(origins)[order], axis=0)
    gaps = steps @ normals[0]
    if gaps.min() < 1e-3:
        raise ValueError("several slices share a position, as with two acquisitions or phases; put one in a folder")
    if np.abs(np.cumsum(gaps - gaps.mean())).max() > 0.1 * gaps.min():
        raise ValueError(f"its slices are {gaps.min():.3g} to {gaps.max():.3g} mm apart; one may be missing")
    if np.linalg.norm(np.cross(steps.cumsum(0), normals[0]), axis=1).max() > 2e-3 * gaps.sum():
        raise ValueError("its slices are sheared, as by a gantry tilt; resample it first, for example with dcm2niix")
    return [names[index] for index in order]


def read_affine(path: Path) -> np.ndarray:
    """A linear ITK transform as a 4x4 matrix."""
    import itk

    with _quietly("it is damaged or not an ITK transform file"):
        transforms = itk.transformread(str(path))
    if len(transforms) != 1 or not transforms[0].IsLinear() or transforms[0].GetInputSpaceDimension() != 3:
        raise ValueError("it does not hold exactly one linear 3D transform; give anything else as a displacement field")
    origin, *units = (np.array(transforms[0].TransformPoint(p.tolist())) for p in np.eye(4, 3, k=-1))
    return np.vstack([np.column_stack([*(unit - origin for unit in units), origin]), [0, 0, 0, 1]])
