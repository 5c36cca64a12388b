"""Images and fields from whatever users pass, checked in one place."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from monai.data import MetaTensor
from scipy.linalg import polar

from slipwarp.data import itk_formats, nifti
from slipwarp.errors import InputError
from slipwarp.geometry import Field, Grid, Image
from slipwarp.geometry.image import grid_of
from slipwarp.kernels import plain

ImageSource = Any
"""A path, an `Image`, a nibabel or ITK image, or a MetaTensor."""

MOST_VOXELS = 2**30
_MOST_SHEAR = 2e-3
_FIELD_INTENTS_IN_RAS = (1006,)


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def path_of(source: ImageSource) -> Path | None:
    """The file that an image is, or was loaded from."""
    if isinstance(source, MetaTensor):
        source = source.meta.get("filename_or_obj")
    elif isinstance(source, nib.spatialimages.SpatialImage):
        source = source.get_filename()
    return Path(source).expanduser().absolute() if is_path(source) else None


def read_image(source: ImageSource, role: str = "image", series: str | int | None = None) -> Image:
    """A 3D image with finite values. `role` names it in errors when it has no path."""
    name = str(source) if is_path(source) else source.name if isinstance(source, Image) else f"the {role}"
    with naming(name):
        array, affine = _load(source, _check_volume)
        values = _finite_tensor(array.reshape(array.shape[:3], order="A"))
        known = {"path": str(path)} if (path := path_of(source)) else {}
        return Image(values, _upright_grid(array.shape[:3], affine), name, getattr(source, "source", known))


def read_field(path: str | os.PathLike[str]) -> Field:
    """An ITK displacement field, as NIfTI, MetaImage or NRRD."""
    with naming(str(path)):
        array, affine = _load(path, _check_field)
        signs = np.ones(3, np.float32)
        if _has_suffix(Path(path), nifti.SUFFIXES):
            header = nifti.load(_existing(path)).header
            if array.ndim != 5 or header["intent_name"] == b"NREG_TRANS":
                raise ValueError("it is not in ITK's form, (X, Y, Z, 1, 3) vectors in LPS millimetres")
            signs[:2] = -1 if header["intent_code"] in _FIELD_INTENTS_IN_RAS else 1
        vectors = _finite_tensor(array.reshape(*array.shape[:3], 3, order="A")).float() * torch.from_numpy(signs)
        return Field(vectors.movedim(-1, 0), _upright_grid(array.shape[:3], affine))


def read_transform(source: Any) -> np.ndarray | Field:
    """A `Field`, a 4x4 matrix in LPS mm, or a file with either: always from fixed points to moving points."""
    if isinstance(source, Field):
        return source
    if is_path(source) and not _has_suffix(Path(source), itk_formats.TRANSFORM_SUFFIXES):
        return read_field(source)
    with naming(str(source) if is_path(source) else "the initial transform"):
        matrix = itk_formats.read_affine(_existing(source)) if is_path(source) else np.array(source, np.float64)
        if matrix.shape != (4, 4) or not np.isfinite(matrix).all() or not np.allclose(matrix[3], [0, 0, 0, 1]):
            raise ValueError("it is not a 4x4 matrix whose last row is 0, 0, 0, 1")
        if np.linalg.matrix_rank(matrix) < 4:
            raise ValueError("it flattens space, and cannot be inverted")
        return matrix


def write_image(image: Image, path: str | os.PathLike[str]) -> None:
    """As NIfTI, in the values' own type."""
    values = _as_array(image.values)
    nifti.write(values.view(np.uint8) if values.dtype == bool else values, image.grid, _nifti_path(path))


def write_field(field: Field, path: str | os.PathLike[str]) -> None:
    """As ITK writes it to NIfTI: (X, Y, Z, 1, 3) float32 in LPS mm, with the vector intent."""
    vectors = field.vectors_mm.detach().cpu().float().movedim(0, -1).unsqueeze(3)
    nifti.write(vectors.numpy(), field.grid, _nifti_path(path), "vector")


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Turn any failure to read into one line that names the file. The libraries raise many kinds."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".?") or type(error).__name__
        raise InputError(f"Cannot use {name}: {cause}.") from error


def _has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes)


def _existing(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if not path.exists():
        raise ValueError("there is no such file or folder")
    return path


def _nifti_path(path: str | os.PathLike[str]) -> Path:
    if _has_suffix(Path(path), itk_formats.IMAGE_SUFFIXES):
        raise InputError(f"Cannot write {path}: only NIfTI is written; end the name in .nii or .nii.gz.")
    return Path(path).expanduser()


def _as_array(values: torch.Tensor) -> np.ndarray:
    """Half precision is widened: NumPy lacks one kind of it, and NIfTI both."""
    values = plain(values).detach().cpu()
    return (values.float() if values.dtype in (torch.float16, torch.bfloat16) else values).numpy()


def _check_size(shape: tuple[int, ...]) -> None:
    if math.prod(map(int, shape[:3])) > MOST_VOXELS:
        raise ValueError(f"its shape is {shape}, beyond the limit of {MOST_VOXELS:,} voxels")


def _check_volume(shape: tuple[int, ...]) -> None:
    if len(shape) < 3 or min(shape[:3]) < 2 or math.prod(shape[3:]) != 1:
        raise ValueError(f"its shape is {shape}, and one 3D volume is needed")
    _check_size(shape)


def _check_field(shape: tuple[int, ...]) -> None:
    if shape[3:] not in ((3,), (1, 3)):
        raise ValueError(f"its shape is {shape}, and a field has three components for each voxel")
    _check_size(shape)


def _load(source: ImageSource, check: itk_formats.ShapeCheck) -> tuple[np.ndarray, np.ndarray]:
    """The voxels, and the affine to LPS mm. A file's shape is checked before its voxels load."""
    if is_path(source):
        path = _existing(source)
        if path.is_dir():
            return itk_formats.load_dicom(path, check)
        if _has_suffix(path, itk_formats.IMAGE_SUFFIXES):
            return itk_formats.load(path, check)
        if not _has_suffix(path, nifti.SUFFIXES):
            raise ValueError("it is not NIfTI, MetaImage or NRRD; for DICOM, give the folder")
        source = nifti.load(path)
    if isinstance(source, Image):
        check(source.grid.shape)
        return _as_array(source.values), source.grid.affine
    if isinstance(source, MetaTensor):
        values = source.as_tensor()
        while values.ndim > 3 and len(values) == 1:
            values = values[0]
        if values.ndim > 3:
            raise ValueError(f"its shape is {tuple(source.shape)}, and one 3D volume is needed")
        check(tuple(values.shape))
        return _as_array(values), grid_of(source).affine
    if isinstance(source, nib.spatialimages.SpatialImage):
        check(source.shape)
        return nifti.voxels(source), nifti.affine_lps_mm(source)  # type: ignore[arg-type]
    if hasattr(source, "GetLargestPossibleRegion"):
        array, affine = itk_formats.voxels(source), itk_formats.affine_lps_mm(source)
        check(array.shape)
        return array, affine
    raise ValueError(f"it is a {type(source).__name__}; give a path, a nibabel or ITK image, or a MetaTensor")


def _finite_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype.kind not in "biuf":
        raise ValueError(f"its voxels are of type {array.dtype}, not single real numbers")
    # PyTorch takes no foreign byte order, negative stride or read-only memory, and few wide unsigned types.
    kind = {"u2": "i4", "u4": "i8", "u8": "i8", "f2": "f4", "f8": "f4"}.get(array.dtype.str[1:], array.dtype.str[1:])
    with np.errstate(over="ignore"):
        array = array.astype(kind, copy=min(array.strides) < 0 or not array.flags.writeable)
    if array.dtype.kind == "f" and not np.isfinite([array.min(), array.max()]).all():
        count = np.count_nonzero(~np.isfinite(array))
        raise ValueError(f"{count:,} of its values are NaN or infinite; replace them, for CT with -1024")
    return torch.from_numpy(array)


def _upright_grid(shape: tuple[int, ...], affine: np.ndarray) -> Grid:
    """ITK only takes perpendicular axes, so rounding in the header is squared up and real shear refused."""
    grid = Grid(shape, affine)
    shear = np.abs(grid.direction.T @ grid.direction - np.eye(3)).max()
    if shear > _MOST_SHEAR:
        angle = np.degrees(np.arcsin(min(shear, 1)))
        raise ValueError(f"its axes are sheared by {angle:.1f} degrees, as by a gantry tilt; resample it first")
    return Grid.regular(shape, grid.spacing_mm, grid.origin_mm, polar(grid.direction)[0]) if shear > 1e-6 else grid
