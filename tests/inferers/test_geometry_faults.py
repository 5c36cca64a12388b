"""Whole registrations with known answers, with the shipped defaults."""

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from tests.grids import centred, restored, rotation, sitk_transform

import slipwarp
from slipwarp.geometry import Field, Grid, Image

SHIFT = np.array([6.0, -4, 9])
MODELS = pytest.mark.parametrize("model", ["lung", "body"])


def moved(scan, shift):
    transform = np.eye(4)
    transform[:3, 3] = shift
    return Image(scan.values, scan.grid.moved(transform))


def inner_body(phantom, grid):
    """Tissue and lung, clear of the scan's ends."""
    left, back, up = grid.coordinates_mm()
    return ((left / 135) ** 2 + (back / 95) ** 2 < 1) & ((up - grid.centre_mm[2]).abs() < 0.38 * np.ptp(up.numpy()))


def errors_mm(field, expected, where):
    return (field.vectors_mm.movedim(0, -1)[where] - torch.as_tensor(expected)).norm(dim=-1)


@pytest.fixture(scope="module")
def tilted(phantom):
    fixed = phantom.scan(centred((470, 340, 40), (0.7, 0.7, 2.5), (0, 0, 20)))
    moving = moved(phantom.scan(centred((230, 180, 130), 1.5, (0, 0, 20), rotation(15, 0, 0))), SHIFT)
    return fixed, moving, slipwarp.register(fixed, moving, "lung")


def test_a_shift_between_an_anisotropic_and_a_tilted_grid_is_found_on_the_fixed_grid(phantom, tilted):
    fixed, _, result = tilted
    assert result.field.grid.matches(fixed.grid)
    assert errors_mm(result.field, SHIFT, inner_body(phantom, fixed.grid)).max() < 0.5


@pytest.mark.parametrize("side", [0, 1])
def test_storage_order_does_not_change_the_field(tilted, side):
    *scans, result = tilted
    scans[side] = restored(scans[side], ((2, 0, 1), (True, False, True), True))
    field = slipwarp.register(*scans, "lung").field.resampled(result.field.grid)
    assert (field.vectors_mm - result.field.vectors_mm).norm(dim=0).max() < 0.1


def test_itk_reproduces_the_warped_image_through_the_exported_field(phantom, tmp_path):
    grid = centred((90, 70, 60), (3.5, 3.3, 4.5), (0, 0, 0), rotation(8, -5, 20))
    pose = np.eye(4)
    pose[:3] = np.c_[rotation(3, 0, -4) * 1.03, SHIFT]
    other = phantom.scan(4.0)
    moving = Image(other.values.round().short(), other.grid.moved(pose))
    slipwarp.data.write_image(moving, tmp_path / "moving.nii")
    slipwarp.register(phantom.pair(grid).fixed, tmp_path / "moving.nii").save(tmp_path)
    ours, transform = sitk.ReadImage(tmp_path / "warped.nii.gz"), sitk_transform(tmp_path / "field.nii.gz")
    theirs = sitk.Resample(
        sitk.ReadImage(tmp_path / "moving.nii"), ours, transform, sitk.sitkLinear, np.nan, sitk.sitkFloat32
    )
    ours, theirs = sitk.GetArrayFromImage(ours), sitk.GetArrayFromImage(theirs)
    assert np.percentile(np.abs(ours - theirs)[np.isfinite(theirs)], 99.99) < 1
    assert np.isnan(theirs).any() and np.median(ours[np.isnan(theirs)]) <= -1000


@MODELS
def test_scans_that_share_only_some_slices_are_neither_lost_nor_stretched(phantom, model):
    scan = phantom.scan(3.0)
    fixed, moving = (scan.cropped((slices, slice(None), slice(None))) for slices in (slice(0, 70), slice(30, 100)))
    field = slipwarp.register(fixed, moved(moving, (0, 0, 300)), model).field
    shared = fixed.values > -900
    shared[:30] = False
    assert errors_mm(field, (0, 0, 300), shared).max() < 1
    assert (field.jacobian_determinant()[shared] - 1).abs().max() < 0.1


@MODELS
def test_identical_scans_do_not_move(breath, model):
    field = slipwarp.register(breath.fixed, breath.fixed, model).field
    assert errors_mm(field, 0, breath.fixed.values > -900).max() < 0.1


@pytest.mark.parametrize(("stage", "stretch"), [("rigid", 1.0), ("affine", 1.05)])
def test_a_linear_stage_alone_finds_a_linear_transform(phantom, stage, stretch):
    pose, scan = np.eye(4), phantom.scan(3.0)
    pose[:3] = np.c_[rotation(6, -4, 8) * [stretch, 1, 1 / stretch], (30, -20, 50)]
    grid = Grid.regular((120, 100, 130), 3.0, (-165, -170, -130), scan.grid.direction)
    moving = phantom.scan(grid, Field.from_affine(np.linalg.inv(pose), grid))
    result = slipwarp.register(scan, moving, "lung", stop_after=stage)
    true = Field.from_affine(pose, scan.grid).vectors_mm
    assert (result.field.vectors_mm - true).norm(dim=0)[inner_body(phantom, scan.grid)].max() < 0.5
    singular_values = np.linalg.svd(result.estimate.affine[:3, :3], compute_uv=False)
    assert singular_values == pytest.approx([stretch, 1, 1 / stretch], abs=1e-6 if stage == "rigid" else 5e-3)
