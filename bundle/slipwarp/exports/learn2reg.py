"""Submission files for the Learn2Reg challenge."""

import re
from pathlib import Path

import numpy as np
import torch

from slipwarp.errors import InputError
from slipwarp.exports.itk_files import write_nifti
from slipwarp.geometry import Field, Grid
from slipwarp.geometry.field import transform_vectors
from slipwarp.geometry.grid import linear_in_index


def file_name(fixed: str, moving: str) -> str:
    """From scans named <task>_<case>_<modality>. The challenge's evaluation looks for the short form where it fits."""
    found = [re.search(r"_(\d{4})_(\d{4})\.nii(\.gz)?$", name) for name in (fixed, moving)]
    if not found[0] or not found[1]:
        raise InputError(
            f"Cannot name the submission: {moving if found[0] else fixed} is not called <task>_<case>_<modality>"
            ".nii.gz. Give the file's name, such as disp_0101_0101.nii.gz."
        )
    (case, kind, _), (other_case, other_kind, _) = found[0].groups(), found[1].groups()
    if kind == other_kind or (kind, other_kind) == ("0000", "0001"):
        return f"disp_{case}_{other_case}.nii.gz"
    return f"disp_{case}_{kind}_{other_case}_{other_kind}.nii.gz"


def write(field: Field, moving: Grid, path: Path) -> None:
    """(X, Y, Z, 3) voxels: fixed index + vector = moving index, whatever the two grids are."""
    to_moving = np.linalg.inv(moving.affine)
    voxels = transform_vectors(to_moving[:3, :3], field.vectors_mm)
    voxels += linear_in_index(torch.from_numpy(to_moving @ field.grid.affine - np.eye(4)), field.grid.shape)
    array = voxels.movedim(0, -1).numpy()
    if path.suffix.lower() == ".npz":
        with path.open("wb") as stream:
            np.savez_compressed(stream, array)
    else:
        write_nifti(array, field.grid, path)
