import numpy as np
import pytest
import torch
from hypothesis import given
from monai.data import MetaTensor
from monai.transforms import Orientation
from numpy.testing import assert_allclose
from tests.grids import OBLIQUE, WIDE, assert_same, grids, image_of, restored, storages, texture, to_sitk, triples

from slipwarp.geometry import Field, Grid, Image
from slipwarp.geometry.image import grid_of


def ramp(points):
    return points @ [1.0, -2.0, 0.5]


@given(grids, triples(-3, 9))
def test_indices_and_points_convert_as_in_itk(grid, index):
    point = to_sitk(image_of(ramp, grid)).TransformContinuousIndexToPhysicalPoint(index)
    assert_allclose(grid.to_world(index), point, atol=1e-9)
    assert_allclose(grid.to_index(point), index, atol=1e-9)
    assert_allclose(grid.coordinates_mm().movedim(0, -1), grid.points_mm(), atol=1e-4)


@given(grids, triples(0.4, 30))
def test_respacing_keeps_the_box_and_coarsening_never_refines(grid, spacing):
    other = grid.respaced(spacing)
    for corner in (0, 1):
        assert_allclose(*(g.to_world(corner * np.array(g.shape) - 0.5) for g in (other, grid)), atol=1e-9)
    assert (np.abs(other.shape - np.maximum(grid.extent_mm / spacing, 1)) <= 0.502).all()
    assert (np.array(grid.coarsened(spacing[0]).shape) <= grid.shape).all()


@pytest.mark.parametrize("shape, spacing", [((4, 4), 1), ((4, 0, 4), 1), ((4, 4, 4), (1, 0, 1)), ((4, 4, 4), np.nan)])
def test_a_degenerate_grid_is_refused(shape, spacing):
    with pytest.raises(ValueError, match=r"three sizes|zero or not a number"):
        Grid.regular(shape, spacing)


@pytest.mark.parametrize("kind", [Image, Field])
def test_values_must_fit_their_grid(kind):
    with pytest.raises(ValueError, match="do not fit"):
        kind(torch.zeros(3, 3, 3), OBLIQUE)


@given(storages)
def test_axial_order_is_monais_superior_posterior_left_for_any_storage(storage):
    image = image_of(texture, OBLIQUE)
    expected = Orientation("SPL", labels=("LR", "PA", "IS"))(image.to_meta_tensor())
    assert_same(restored(image, storage).axial(), Image(expected.as_tensor()[0], grid_of(expected)))


def test_a_meta_tensor_is_ras_unless_it_says_lps():
    values, affine = torch.zeros(1, *OBLIQUE.shape), torch.from_numpy(OBLIQUE.affine)
    assert_allclose(grid_of(MetaTensor(values, affine)).origin_mm, OBLIQUE.origin_mm * [-1, -1, 1])
    assert grid_of(MetaTensor(values, affine, meta={"space": "LPS"})).matches(OBLIQUE)


@pytest.mark.parametrize("box", [np.s_[2:9, :5, -4:], np.s_[1::2, ::3, 2:8]])
def test_cropped_voxels_stay_in_place(box):
    cropped = image_of(texture, OBLIQUE).cropped(box)
    assert_same(cropped, image_of(texture, cropped.grid), 1e-3)


def test_resampling_is_exact_on_a_ramp():
    assert_same(image_of(ramp, WIDE).resampled(OBLIQUE), image_of(ramp, OBLIQUE))


@pytest.mark.parametrize("cubic", [False, True])
@pytest.mark.parametrize("shape", [(15, 14, 13), (60, 56, 52)])
def test_rescaling_keeps_a_ramp_away_from_the_border(shape, cubic):
    grid, inner = WIDE.resized(shape), np.s_[4:-4, 4:-4, 4:-4]
    assert_same(image_of(ramp, WIDE).rescaled(grid, cubic).cropped(inner), image_of(ramp, grid).cropped(inner), 1e-3)


def test_coarsening_averages_stripes_that_sampling_would_alias():
    stripes = image_of(lambda p: (-1) ** p[..., 0], Grid.regular((18, 3, 3)))
    assert_allclose(stripes.coarsened(3).values[1:-1].abs(), 1 / 9, atol=1e-6)


def test_rescaling_refuses_a_turned_grid():
    with pytest.raises(ValueError, match="parallel"):
        image_of(ramp, WIDE).rescaled(OBLIQUE)
