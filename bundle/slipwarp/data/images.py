"""Images and fields from whatever users pass, checked in one place."""

import logging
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

from slipwarp.data import dicom, itk_formats, nifti, writing
from slipwarp.data.dicom import pixels
from slipwarp.data.straightening import Straightening, squared_up, straightened
from slipwarp.errors import InputError
from slipwarp.geometry import Field, Grid, Image
from slipwarp.geometry.image import grid_of
from slipwarp.headers import check_size, has_suffix
from slipwarp.kernels import plain

ImageSource = Any
"""A path, an `Image`, a nibabel or ITK image, or a MetaTensor."""

_FIELD_INTENTS_IN_RAS = (1006,)
_SERIES_OPTIONS = {"fixed scan": "--fixed_series", "moving scan": "--moving_series", "image to carry": "--series"}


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
    """A 3D image with finite values. `role` names it in errors when it has no path.

    `series` picks one volume of a DICOM folder or a 4D file, by a name that the error lists when it is left out.
    """
    name = str(source) if is_path(source) else source.name if isinstance(source, Image) else f"the {role}"
    option = _SERIES_OPTIONS.get(role)
    with naming(name):
        if _is_dicom(source):
            return _from_stack(dicom.find_stack(_existing(source), series, option), source, name)
        if series is not None and not isinstance(source, Image):
            return _one_of_many(source, name, str(series))

        def check(shape: tuple[int, ...]) -> None:
            if (count := _count_volumes(shape)) > 1:
                way = f"; choose one with {option}, from 0 to {count - 1}" if option else ""
                raise ValueError(f"its shape is {shape}, and one 3D volume is needed{way}")

        (array,), affine = _load(source, check)
        return _from_array(array, affine, name, _origin(source))


def read_volumes(source: ImageSource) -> Iterator[Image]:
    """Each volume of a 4D file or each phase of a DICOM folder, in order, read when it is asked for.

    `read_image(source, series=image.source["series"])` gives one of them again.
    """
    name = str(source) if is_path(source) else "the 4D scan"
    with naming(name):
        if _is_dicom(source):
            for stack in dicom.find_phases(_existing(source)):
                yield _from_stack(stack, source, f"{name} (series {stack.name})")
            return
        arrays, affine = _load(source, _count_volumes)
        for index, array in enumerate(arrays):
            yield _from_array(array, affine, f"{name} (volume {index})", _origin(source) | {"series": str(index)})


def volume_names(source: ImageSource) -> list[str]:
    """The `series` of each image that `read_volumes` gives. For NIfTI and DICOM, only headers are read."""
    with naming(str(source) if is_path(source) else "the 4D scan"):
        if _is_dicom(source):
            return [stack.name for stack in dicom.find_phases(_existing(source))]
        counts = []
        _load(source, lambda shape: counts.append(_count_volumes(shape)))
        return [str(index) for index in range(counts[0])]


def read_field(path: str | os.PathLike[str]) -> Field:
    """An ITK displacement field, as NIfTI, MetaImage or NRRD."""
    with naming(str(path)):
        in_ras = False
        if has_suffix(Path(path), nifti.SUFFIXES):
            header = nifti.load(_existing(path)).header
            _check_field(shape := header.get_data_shape())
            if len(shape) != 5 or header["intent_name"] == b"NREG_TRANS":
                raise ValueError("it is not in ITK's form, (X, Y, Z, 1, 3) vectors in LPS millimetres")
            in_ras = header["intent_code"] in _FIELD_INTENTS_IN_RAS
        (array,), affine = _load(path, _check_field, components=(3,))
        vectors = _finite_tensor(array).float().movedim(-1, 0)
        if in_ras:
            vectors[:2].neg_()
        return Field(vectors, squared_up(Grid(array.shape[:3], affine)))


def read_transform(source: Any) -> np.ndarray | Field:
    """A `Field`, a 4x4 matrix in LPS mm, or a file with either: always from fixed points to moving points."""
    if isinstance(source, Field):
        return source
    if is_path(source) and not has_suffix(Path(source), itk_formats.TRANSFORM_SUFFIXES):
        return read_field(source)
    with naming(str(source) if is_path(source) else "the initial transform"):
        matrix, displacements = (
            itk_formats.read_transform(_existing(source)) if is_path(source) else (np.array(source, np.float64), None)
        )
        if matrix.shape != (4, 4) or not np.isfinite(matrix).all() or not np.allclose(matrix[3], [0, 0, 0, 1]):
            raise ValueError("it is not a 4x4 matrix whose last row is 0, 0, 0, 1")
        if np.linalg.matrix_rank(matrix) < 4:
            raise ValueError("it flattens space, and cannot be inverted")
        if displacements is None:
            return matrix
        vectors = _finite_tensor(itk_formats.voxels(displacements)).movedim(-1, 0)
        grid = squared_up(Grid(vectors.shape[1:], itk_formats.affine_lps_mm(displacements)))
        return Field(vectors, grid).then_linear(matrix)


def write_image(image: Image, path: str | os.PathLike[str]) -> None:
    """In the values' own type: as MetaImage or NRRD if the name ends so, else as NIfTI."""
    writing.write(image.values[None], image.grid, Path(path).expanduser())


def write_field(field: Field, path: str | os.PathLike[str]) -> None:
    """As ITK writes it: float32 vectors in LPS mm, in NIfTI as (X, Y, Z, 1, 3) with the vector intent."""
    writing.write(field.vectors_mm.float(), field.grid, Path(path).expanduser())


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


def _existing(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if not path.exists():
        raise ValueError("there is no such file or folder")
    return path


def _origin(source: ImageSource) -> dict[str, str]:
    return dict(source.source) if isinstance(source, Image) else {"path": str(p)} if (p := path_of(source)) else {}


def _is_dicom(source: ImageSource) -> bool:
    if not is_path(source):
        return False
    path = _existing(source)
    return path.is_dir() or (not has_suffix(path, nifti.SUFFIXES + itk_formats.IMAGE_SUFFIXES) and dicom.is_dicom(path))


def _from_stack(stack: dicom.Stack, source: ImageSource, name: str) -> Image:
    first, origins = stack.slices[0], np.array([one.origin_mm for one in stack.slices])
    check_size((*first.size, len(origins)))
    edges = first.axes * (first.pixel_mm / np.linalg.norm(first.axes, axis=1))[:, None]
    plan = Straightening.of(first.size, edges, origins)
    uids = {"series_uid": stack.tags["SeriesInstanceUID"], "frame_of_reference_uid": stack.tags["FrameOfReferenceUID"]}
    origin = _origin(source) | {"series": stack.name} | uids
    return Image(_finite_tensor(plan(pixels.voxels(stack.slices))), plan.grid, name, origin | _told(name, plan.reason))


def _from_array(array: np.ndarray, affine: np.ndarray, name: str, origin: dict[str, str]) -> Image:
    array, grid, reason = straightened(_finite_tensor(array).numpy(), Grid(array.shape, affine))
    return Image(torch.from_numpy(array), grid, name, origin | _told(name, reason))


def _told(name: str, reason: str) -> dict[str, str]:
    """The user should know that results lie on another grid than the file's."""
    if reason:
        logging.getLogger("slipwarp").warning("Resampled %s to an even, rectangular grid: %s.", name, reason)
    return {"resampled": reason} if reason else {}


def _one_of_many(source: ImageSource, name: str, series: str) -> Image:
    def check(shape: tuple[int, ...]) -> None:
        count = _count_volumes(shape)
        if not series.isdecimal() or int(series) >= count:
            held = "one volume" if count == 1 else f"the volumes 0 to {count - 1}"
            raise ValueError(f"it has no series {series}, but holds {held}")

    arrays, affine = _load(source, check, first=int(series) if series.isdecimal() else 0)
    array = next(arrays)
    for _ in arrays:  # A compressed file's checksum comes last.
        pass
    return _from_array(array, affine, name, _origin(source) | {"series": series})


def _as_array(values: torch.Tensor) -> np.ndarray:
    """Half precision is widened: NumPy lacks one kind of it."""
    values = plain(values).detach().cpu()
    return (values.float() if values.dtype in (torch.float16, torch.bfloat16) else values).numpy()


def _count_volumes(shape: tuple[int, ...]) -> int:
    if len(shape) < 3 or min(shape[:3]) < 2 or min(shape) < 1 or math.prod(shape[4:]) != 1:
        raise ValueError(f"its shape is {shape}, and one 3D volume is needed")
    check_size(shape)
    return math.prod(shape[3:])


def _check_field(shape: tuple[int, ...]) -> None:
    if shape[3:] not in ((3,), (1, 3)):
        raise ValueError(f"its shape is {shape}, and a field has three components for each voxel")
    check_size(shape)


def _load(
    source: ImageSource, check: itk_formats.ShapeCheck, components: tuple[int, ...] = (), first: int = 0
) -> tuple[Iterator[np.ndarray], np.ndarray]:
    """The (X, Y, Z, *components) volumes from `first` on, and the affine to LPS mm. `check` runs before they load."""
    if is_path(source) and has_suffix(Path(source), nifti.SUFFIXES):
        source = nifti.load(_existing(source))
    if isinstance(source, nib.spatialimages.SpatialImage):
        image: Any = source
        check(image.shape)
        return nifti.volumes(image, (*image.shape[:3], *components), first), nifti.affine_lps_mm(image)
    array, affine = _load_whole(source, check)
    return iter(np.moveaxis(array.reshape(*array.shape[:3], *components, -1), -1, 0)[first:]), affine


def _load_whole(source: ImageSource, check: itk_formats.ShapeCheck) -> tuple[np.ndarray, np.ndarray]:
    if is_path(source):
        if not has_suffix(path := _existing(source), itk_formats.IMAGE_SUFFIXES):
            raise ValueError("it is not NIfTI, MetaImage, NRRD or DICOM")
        return itk_formats.load(path, check)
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
    if hasattr(source, "GetLargestPossibleRegion"):
        array, affine = itk_formats.voxels(source).copy(order="K"), itk_formats.affine_lps_mm(source)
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
