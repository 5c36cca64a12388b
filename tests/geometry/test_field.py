import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.networks.blocks import Warp
from numpy.testing import assert_allclose
from tests.grids import (
    OBLIQUE,
    SHIFT,
    WIDE,
    assert_same,
    centred,
    constant_field,
    field_of,
    from_sitk,
    grids,
    image_of,
    restored,
    rotation,
    storages,
    texture,
    to_sitk,
    triples,
    waves,
)

from slipwarp.data import read_field, write_field
from slipwarp.geometry import RAS_TO_LPS, Field, Grid, Image

LINE = Grid.regular((41, 3, 3), 2.0)


def test_landmarks_go_from_fixed_to_moving_and_back():
    field, fixed, moving = constant_field(SHIFT, OBLIQUE), [10, 20, 30], [13, 15, 37]
    assert_allclose(field.map_points(fixed), moving, atol=1e-4)
    assert_allclose(field.map_points(moving, inverse=True), fixed, atol=1e-2)
    assert_allclose(field.map_points(RAS_TO_LPS[:3, :3] @ [-10, -20, 30]), moving, atol=1e-4)


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("shape", [(0, 3), (512, 3), (2, 5, 3)])
def test_points_keep_their_shape_and_the_border_repeats_beyond_the_grid(shape, inverse):
    found = constant_field(SHIFT, OBLIQUE).map_points(np.full(shape, 500), inverse)
    assert found.shape == shape
    assert_allclose(found, np.full(shape, 500) + np.multiply(SHIFT, -1 if inverse else 1), atol=1e-2)


def test_the_inverse_is_not_the_negated_field():
    field = field_of(lambda p: 0.25 * p, LINE)
    assert_allclose(field.map_points([40, 0, 0]), [50, 0, 0], atol=1e-4)
    assert_allclose(field.map_points([50, 0, 0], inverse=True), [40, 0, 0], atol=1e-2)
    assert_allclose(field.invert().map_points([50, 0, 0]), [40, 0, 0], atol=1e-2)


def test_composition_is_not_the_sum():
    both = constant_field((4, 0, 0), LINE).compose(field_of(lambda p: 0.25 * p, LINE.respaced(1)))
    assert_allclose(both.map_points([40, 0, 0]), [55, 0, 0], atol=1e-4)


@pytest.mark.parametrize("direction", [np.eye(3), rotation(10, -20, 30)])
@pytest.mark.parametrize("offset", [0, 6])
def test_sliding_halves_return_from_a_round_trip(direction, offset):
    grid = Grid.regular((16, 6, 24), 1.5, direction=direction)
    slide = lambda p: np.sign(grid.to_index(p)[..., :1] - 7.5) * 4 * direction[:, 2] + offset  # noqa: E731
    field, points = field_of(slide, grid), grid.points_mm()[np.r_[:6, 10:16]]
    moved = field.map_points(points)
    assert_allclose(field.map_points(moved, inverse=True), points, atol=0.05)
    assert_allclose(field.invert(grid.reindexed((32, 22, 40), -8)).map_points(moved), points, atol=0.05)


def test_a_field_composed_with_its_inverse_is_the_identity():
    field = field_of(waves, centred((28, 26, 24), 1.0, direction=rotation(5, 10, 15)))
    assert_same(
        field.invert(OBLIQUE.resized((7, 6, 5))).compose(field), constant_field(0.0, OBLIQUE.resized((7, 6, 5))), 0.01
    )
    there_and_back = field.compose(field.invert(centred((34, 34, 34), 1.0)))
    assert there_and_back.vectors_mm[:, 5:-5, 5:-5, 5:-5].abs().max() < 0.05


@given(triples(-170, 170), triples(0.7, 1.4), triples(-300, 300))
def test_an_affine_field_maps_and_inverts_as_its_matrix(angles, scales, shift):
    matrix = Grid.regular((1, 1, 1), scales, shift, rotation(*angles)).affine
    field, points = Field.from_affine(matrix, OBLIQUE), OBLIQUE.points_mm()[1:-1:3, 1:-1:3, 1:-1:3] + 0.2
    moved = points @ matrix[:3, :3].T + shift
    assert_allclose(field.map_points(points), moved, atol=1e-3)
    assert_allclose(field.map_points(moved, inverse=True), points, atol=0.01)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64, torch.float32])
def test_labels_are_never_blended(dtype):
    values = torch.tensor([0, 2, 117, 1000], dtype=dtype)[torch.arange(1680).view(OBLIQUE.shape) // 7 % 4]
    labels, edge = Image(values, OBLIQUE), OBLIQUE.voxel_edges_mm[:, 0]
    torch.testing.assert_close(
        constant_field(0.4 * edge, OBLIQUE).warp(labels, "labels").values, values, rtol=0, atol=0
    )
    assert torch.equal(constant_field(2 * edge, OBLIQUE).warp(labels, "labels").values[:-2], values[2:])


@pytest.mark.parametrize("label", [True, 2**24 + 1, -(2**31) + 1])
def test_masks_and_large_label_numbers_survive_warping(label):
    labels = Image(torch.full(WIDE.shape, label), WIDE)
    assert constant_field(SHIFT, OBLIQUE).warp(labels, "labels").values.unique().tolist() == [label]


@pytest.mark.parametrize("kind, outside", [("ct", -1024), ("labels", 0), ("other", 0)])
def test_uncovered_voxels_are_air_for_ct_and_zero_for_the_rest(kind, outside):
    image = Image(torch.full(LINE.shape, 40, dtype=torch.int16), LINE)
    assert constant_field((10, 0, 0), LINE).warp(image, kind).values[:, 1, 1].tolist() == [40] * 36 + [outside] * 5


def test_an_unknown_kind_is_refused():
    with pytest.raises(ValueError, match="not 'label'"):
        constant_field(SHIFT, LINE).warp(image_of(texture, LINE), "label")


def test_a_ramp_on_another_grid_gains_the_shift():
    warped = constant_field(SHIFT, OBLIQUE).warp(image_of(lambda p: p[..., 0], WIDE), "other")
    assert_same(warped, image_of(lambda p: p[..., 0] + 3, OBLIQUE))


def test_voxel_fields_follow_monais_convention():
    field, image = field_of(waves, OBLIQUE), image_of(texture, OBLIQUE)
    expected = Warp()(image.values[None, None], field.ddf_voxels()[None])[0, 0]
    assert_allclose(field.warp(image).values[4:-4, 3:-3, 2:-2], expected[4:-4, 3:-3, 2:-2], atol=0.01)
    assert_same(Field.from_ddf(field.ddf_voxels(), OBLIQUE), field)


def test_autocast_costs_a_field_no_precision():
    field, image = field_of(waves, OBLIQUE), image_of(texture, WIDE)
    with torch.autocast("cpu", torch.bfloat16):
        found = Field.from_ddf(field.ddf_voxels(), OBLIQUE).warp(image)
        shifted = Field.from_affine(np.eye(4) + np.eye(4, k=3) * 300.3, OBLIQUE)
    assert_same(found, field.warp(image), 0.01)
    assert_same(shifted, constant_field((300.3, 0, 0), OBLIQUE))


@pytest.mark.parametrize("scales, expected", [((1.1,) * 3, 1.331), ((0.9,) * 3, 0.729), ((1, -1, 1), -1)])
@given(grid=grids)
def test_the_jacobian_is_moving_volume_over_fixed_on_any_grid(scales, expected, grid):
    assert_allclose(Field.from_affine(np.diag([*scales, 1]), grid).jacobian_determinant(), expected, atol=1e-3)


def test_half_the_cells_of_a_checkerboard_fold():
    field = field_of(lambda p: (-1) ** p[..., :1] * [1, 0, 0], Grid.regular((9, 2, 2)))
    assert field.jacobian_determinant()[:-1, 0, 0].tolist() == [-1, 3] * 4


@given(storages, storages)
def test_storage_order_changes_no_physical_result(first, second):
    field, then, image = field_of(waves, OBLIQUE), field_of(waves, WIDE), image_of(texture, WIDE)
    stored = restored(field, first)
    assert_same(stored.warp(restored(image, second)), restored(field.warp(image), first), 0.02)
    assert_same(stored.compose(restored(then, second)), restored(field.compose(then), first))
    assert_same(stored.invert(), restored(field.invert(), first), 0.02)
    assert_same(restored(then, second).resampled(stored.grid), restored(then.resampled(OBLIQUE), first))


@given(storages)
def test_the_jacobian_of_a_curved_field_is_the_same_in_any_storage_order(storage):
    field = field_of(waves, OBLIQUE.reindexed((17, 33, 18)))
    found, expected = restored(field, storage), restored(Image(field.jacobian_determinant(), field.grid), storage)
    assert_same(Image(found.jacobian_determinant(), found.grid), expected)


@given(grids, storages, st.integers(0, 999))
def test_composing_any_gentle_field_with_its_inverse_gives_the_identity(grid, storage, seed):
    noise = np.random.default_rng(seed).uniform(-0.12, 0.12, (*grid.shape, 3)) @ grid.voxel_edges_mm.T
    field = restored(field_of(lambda _: noise + SHIFT, grid), storage)
    assert_same(field.compose(field, inverse=True), constant_field(0.0, field.grid), 0.02)
    assert_same(field.invert(WIDE).compose(field), constant_field(0.0, WIDE), 0.01)


@pytest.mark.parametrize("slip_mm", [8, 25])
def test_the_inverse_finds_the_right_side_of_a_slanted_sliding_surface(slip_mm):
    grid, (normal, along, _) = centred((40, 36, 44), (1, 1.2, 2), 0), rotation(20, 30, 40).T
    field = field_of(lambda p: np.sign(p @ normal)[..., None] * along * slip_mm / 2, grid)
    clear = np.abs(grid.points_mm() @ normal) > 2
    assert field.compose(field, inverse=True).vectors_mm[:, clear].abs().max() < 0.01
    points = grid.points_mm()[clear]
    assert_allclose(field.map_points(field.map_points(points), inverse=True), points, atol=0.01)


def test_a_gap_is_bridged():
    field = field_of(lambda p: 10 * (p[..., :1] > 41) * [1, 0, 0], LINE)
    found = field.map_points([[x, 2, 2] for x in (38, 43, 46, 49, 54)], inverse=True)
    assert_allclose(found[:, 0], [38, 40.5, 41, 41.5, 44], atol=0.01)


@given(grids, storages, st.sampled_from([".nii", ".nii.gz", ".mha", ".mhd", ".nrrd"]))
def test_a_field_survives_writing_and_reading(tmp_path_factory, grid, storage, suffix):
    field, path = restored(field_of(waves, grid), storage), tmp_path_factory.mktemp("field") / f"field{suffix}"
    write_field(field, path)
    assert_same(read_field(path), field, 0)


def test_smooth_labels_are_itks_and_nearer_the_true_shape_than_the_nearest_voxels():
    def shells(points):
        return np.digitize(np.linalg.norm(points - (10, 20, 30), axis=-1), [9, 17, 25]) * 7.0

    fine, labels = centred((40, 40, 40), 0.9), image_of(shells, WIDE)
    field = field_of(waves, fine)
    truth, smooth = shells(field.map_points(fine.points_mm())), field.warp_labels(labels).values.numpy()
    assert np.mean(smooth != truth) < 0.75 * np.mean(field.warp(labels, "labels").values.numpy() != truth)
    transform = sitk.DisplacementFieldTransform(to_sitk(field))
    expected = sitk.Resample(to_sitk(labels), to_sitk(image_of(shells, fine)), transform, sitk.sitkLabelLinear)
    assert np.mean(smooth != from_sitk(expected).values.numpy()) < 0.002


@pytest.mark.parametrize("part", [np.s_[5, 5, 5], np.s_[5, 5, 2:8], np.s_[3:7, 3:7, 3:7]])
def test_smooth_labels_keep_a_point_and_a_line_and_do_not_grow_on_a_tie(part):
    mask = torch.zeros(OBLIQUE.shape, dtype=torch.bool)
    mask[part] = True
    shift = (0.5, 0, 0) if mask.sum() > 10 else (0.4, 0.4, 0.4)
    warped = constant_field(OBLIQUE.voxel_edges_mm @ shift, OBLIQUE).warp_labels(Image(mask, OBLIQUE)).values
    assert warped.dtype == torch.bool and warped.sum() == mask.sum()
