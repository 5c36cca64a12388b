"""Writes NIfTI, MetaImage and NRRD as a header and then the voxels, a few slices at a time.

The writers of nibabel and ITK first copy all of a field, or a third of it, and ITK's Python package lacks most
integer types.
"""

import io
import os
from collections.abc import Iterator
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from isal import igzip_threaded
from torch import Tensor

from slipwarp.errors import InputError
from slipwarp.geometry import RAS_TO_LPS, Grid
from slipwarp.headers import has_suffix
from slipwarp.kernels import plain

_SLAB_VOXELS = 2**20
_WIDENED = {torch.bool: torch.uint8, torch.float16: torch.float32, torch.bfloat16: torch.float32}
_META_TYPES = {"i1": "CHAR", "i2": "SHORT", "i4": "INT", "i8": "LONG_LONG", "f4": "FLOAT", "f8": "DOUBLE"}


def file_names(path: str | os.PathLike[str]) -> list[str]:
    """The names of the files that writing to `path` makes: with a detached header, the voxels' file comes first."""
    path = Path(path)
    return [path.with_suffix(".raw").name, path.name] if has_suffix(path, (".mhd",)) else [path.name]


def write(values: Tensor, grid: Grid, path: Path) -> None:
    """(1, X, Y, Z) as an image, or (3, X, Y, Z) as a field, in the format that the name ends in."""
    values = plain(values).detach()
    dtype = _as_stored(values[:, :0]).dtype
    if has_suffix(path, (".nhdr",)):
        raise InputError(f"Cannot write {path}: end the name in .nii.gz, .nii, .mha, .mhd or .nrrd.")
    if has_suffix(path, (".mhd",)):
        raw = path.with_name(file_names(path)[0])
        _write_file(raw, b"", [values])
        _write_file(path, _meta_header(grid, len(values), dtype, raw.name), [])
    elif has_suffix(path, (".mha",)):
        _write_file(path, _meta_header(grid, len(values), dtype, "LOCAL"), [values])
    elif has_suffix(path, (".nrrd",)):
        _write_file(path, _nrrd_header(grid, len(values), dtype), [values])
    else:
        _write_file(path, _nifti_header(grid, len(values), dtype), list(values.split(1)))


def _write_file(path: Path, header: bytes, parts: list[Tensor]) -> None:
    packed, threads = has_suffix(path, (".gz",)), min(torch.get_num_threads(), 8)
    with igzip_threaded.open(path, "wb", compresslevel=1, threads=threads) if packed else path.open("wb") as stream:
        stream.write(header)
        for part in parts:
            for slab in _slabs(part):
                stream.write(slab.reshape(-1).view(np.uint8).data)


def _slabs(values: Tensor) -> Iterator[np.ndarray]:
    """The components run fastest, then X, Y and Z."""
    for slab in values.permute(3, 2, 1, 0).split(max(1, _SLAB_VOXELS // values[..., 0].numel())):
        yield _as_stored(slab.contiguous())


def _as_stored(values: Tensor) -> np.ndarray:
    return values.to("cpu", _WIDENED.get(values.dtype, values.dtype)).numpy()


def _nifti_header(grid: Grid, components: int, dtype: np.dtype) -> bytes:
    header, stream = nib.Nifti1Header(), io.BytesIO()
    header.set_data_shape(grid.shape if components == 1 else (*grid.shape, 1, components))
    header.set_data_dtype(dtype)
    header.set_qform(RAS_TO_LPS @ grid.affine, "scanner")
    header.set_sform(RAS_TO_LPS @ grid.affine, "scanner")
    header.set_xyzt_units("mm")
    header.set_intent("none" if components == 1 else "vector")
    header.write_to(stream)
    return stream.getvalue()


def _meta_header(grid: Grid, components: int, dtype: np.dtype, data_file: str) -> bytes:
    entries = {
        "ObjectType": "Image",
        "NDims": 3,
        "BinaryData": True,
        "BinaryDataByteOrderMSB": False,
        "TransformMatrix": _numbers(grid.direction.T),
        "Offset": _numbers(grid.origin_mm),
        "ElementSpacing": _numbers(grid.spacing_mm),
        "DimSize": _numbers(np.array(grid.shape)),
        "ElementNumberOfChannels": components,
        "ElementType": f"MET_{'U' * (dtype.kind == 'u')}{_META_TYPES[dtype.str[1:].replace('u', 'i')]}",
        "ElementDataFile": data_file,
    }
    return os.fsencode("".join(f"{key} = {value}\n" for key, value in entries.items()))


def _nrrd_header(grid: Grid, components: int, dtype: np.dtype) -> bytes:
    vectors = components > 1
    entries = {
        "type": {"float32": "float", "float64": "double"}.get(dtype.name, dtype.name),
        "dimension": 3 + vectors,
        "space": "left-posterior-superior",
        "sizes": f"{components} " * vectors + _numbers(np.array(grid.shape)),
        "space directions": "none " * vectors + " ".join(f"({_numbers(edge, ',')})" for edge in grid.voxel_edges_mm.T),
        "kinds": "vector " * vectors + "domain domain domain",
        "endian": "little",
        "encoding": "raw",
        "space origin": f"({_numbers(grid.origin_mm, ',')})",
    }
    return ("NRRD0004\n" + "".join(f"{key}: {value}\n" for key, value in entries.items()) + "\n").encode()


def _numbers(values: np.ndarray, separator: str = " ") -> str:
    return separator.join(map(str, values.ravel().tolist()))
