"""Grids, closed-form images and fields, and their SimpleITK twins."""

import re
from itertools import permutations

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from slipwarp.errors import InputError
from slipwarp.geometry import Field, Grid, Image

SHIFT = (3.0, -5.0, 7.0)


def rotation(*degrees):
    return Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()


def centred(shape, spacing_mm=1.0, centre_mm=(10, 20, 30), direction=None):
    grid = Grid.regular(shape, spacing_mm, 0, direction)
    return Grid.regular(shape, spacing_mm, np.asarray(centre_mm) - grid.centre_mm, direction)


OBLIQUE = centred((14, 12, 10), (0.7, 1.1, 2.5), direction=rotation(10, -20, 30))
# Left-handed, and wide enough to hold OBLIQUE moved by SHIFT.
WIDE = centred((30, 28, 26), (1.9, 2.0, 2.2), (11, 18, 33), rotation(15, 5, -40) * [1, -1, 1])


def triples(low, high):
    return st.tuples(*[st.floats(low, high)] * 3)


grids = st.builds(
    lambda shape, spacing, centre, angles, hand: centred(shape, spacing, centre, rotation(*angles) * [1, 1, hand]),
    st.tuples(*[st.integers(2, 7)] * 3),
    triples(0.5, 3),
    triples(-300, 300),
    triples(-180, 180),
    st.sampled_from([1, -1]),
)
storages = st.tuples(st.sampled_from(list(permutations(range(3)))), st.tuples(*[st.booleans()] * 3), st.booleans())
"""The order of the axes, which to flip, and whether to make the memory contiguous."""


def image_of(function, grid):
    """From a function of (..., 3) points."""
    return Image(torch.from_numpy(function(grid.points_mm())).float(), grid)


def field_of(function, grid):
    vectors = np.broadcast_to(function(grid.points_mm()), (*grid.shape, 3))
    return Field(torch.tensor(vectors).float().movedim(-1, 0).contiguous(), grid)


def constant_field(vector, grid):
    return field_of(lambda _: vector, grid)


def waves(points):
    """Smooth vectors of up to 2 mm on each axis, which fold nowhere."""
    return 2 * np.sin(points[..., [1, 2, 0]] / 7 + points / 11)


def texture(points):
    return 500 * np.sin(points / [3, 4, 5]).sum(-1)


def restored(item, storage):
    """The same image or field in another storage order."""
    order, flips, contiguous = storage
    values = item.values if isinstance(item, Image) else item.vectors_mm
    lead, affine = values.ndim - 3, item.grid.affine.copy()
    for axis in np.flatnonzero(flips).tolist():
        values = values.flip(lead + axis)
        affine[:, 3] += affine[:, axis] * (item.grid.shape[axis] - 1)
        affine[:, axis] *= -1
    values = values.permute(*range(lead), *(lead + axis for axis in order))
    return type(item)(values.contiguous() if contiguous else values, Grid(values.shape[lead:], affine[:, [*order, 3]]))


def to_sitk(item):
    is_field = isinstance(item, Field)
    array = item.vectors_mm.double().permute(3, 2, 1, 0).numpy() if is_field else item.values.numpy().T
    image = sitk.GetImageFromArray(array, isVector=is_field)
    image.SetSpacing(item.grid.spacing_mm.tolist())
    image.SetOrigin(item.grid.origin_mm.tolist())
    image.SetDirection(item.grid.direction.ravel().tolist())
    return image


def from_sitk(image):
    direction = np.reshape(image.GetDirection(), (3, 3))
    grid = Grid.regular(image.GetSize(), image.GetSpacing(), image.GetOrigin(), direction)
    return Image(torch.from_numpy(sitk.GetArrayFromImage(image).T), grid)


def sitk_transform(path):
    return sitk.DisplacementFieldTransform(sitk.ReadImage(path, sitk.sitkVectorFloat64))


def assert_same(found, expected, atol=1e-4):
    """Two images or two fields have the same grid and values."""
    assert found.grid.shape == expected.grid.shape
    np.testing.assert_allclose(found.grid.affine, expected.grid.affine, atol=1e-4)
    a, b = (item.values if isinstance(item, Image) else item.vectors_mm for item in (found, expected))
    np.testing.assert_allclose(a.double(), b.double(), rtol=0, atol=atol)


def assert_refused(read, path, cause, capfd):
    """Reading gives one line that names the file and the cause, and prints nothing."""
    capfd.readouterr()
    with pytest.raises(InputError, match=cause) as caught:
        read(path)
    message = str(caught.value)
    assert str(path) in message
    assert not re.search(r"\n|\.[ch]xx|\.py\b|0x[0-9a-f]{6}|ITK ERROR", message)
    assert capfd.readouterr() == ("", "")
