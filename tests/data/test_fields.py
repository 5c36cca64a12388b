import itk
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from tests.grids import (
    OBLIQUE,
    SHIFT,
    WIDE,
    assert_refused,
    assert_same,
    constant_field,
    field_of,
    from_sitk,
    grids,
    image_of,
    restored,
    rotation,
    sitk_transform,
    storages,
    texture,
    to_sitk,
    waves,
)

from slipwarp.data import read_field, read_transform, write_field
from slipwarp.errors import InputError
from slipwarp.geometry import RAS_TO_LPS, Field, Grid, Image

FIELD = field_of(waves, OBLIQUE)
RIGID = sitk.Euler3DTransform((1, 2, 3), 0.1, 0.2, 0.3, (4, 5, 6))
AFFINE = sitk.AffineTransform((1.1, 0.1, 0, 0, 0.9, 0.2, 0.1, 0, 1), (4, 5, 6), (7, 8, 9))


def test_itk_applies_an_exported_constant_field(tmp_path):
    write_field(constant_field(SHIFT, OBLIQUE), path := tmp_path / "field.nii.gz")
    assert nib.load(path).shape == (*OBLIQUE.shape, 1, 3)
    assert nib.load(path).header["intent_code"] == 1007
    assert_allclose(sitk_transform(path).TransformPoint((10, 20, 30)), (13, 15, 37), atol=1e-5)


@pytest.mark.parametrize("kind", ["ct", "labels"])
def test_warping_equals_itks_resampling_through_the_written_field(tmp_path, kind):
    turn = Grid.regular((1, 1, 1), 1.1, (44, -2, 9), rotation(5, -8, 12)).affine
    field, scan = FIELD.compose(Field.from_affine(turn, WIDE)), image_of(texture, WIDE)
    scan = scan if kind == "ct" else Image((scan.values / 200).short() + 10, WIDE)
    write_field(field, path := tmp_path / "field.nii")
    interpolation, fill = (sitk.sitkLinear, -1024) if kind == "ct" else (sitk.sitkNearestNeighbor, 0)
    fixed = to_sitk(image_of(texture, OBLIQUE))
    expected = from_sitk(sitk.Resample(to_sitk(scan), fixed, sitk_transform(path), interpolation, fill))
    assert 0 < (expected.values == fill).float().mean() < 0.5
    assert_same(field.warp(scan, kind), expected, 0.02)


@pytest.mark.parametrize("suffix", [".nii", ".mha", ".mhd", ".nrrd"])
def test_itk_moves_points_by_a_field_in_any_format(tmp_path, suffix):
    write_field(FIELD, path := tmp_path / f"field{suffix}")
    point = OBLIQUE.to_world([3, 5, 7])
    assert_allclose(sitk_transform(path).TransformPoint(point), point + waves(point), atol=1e-4)


@given(grids, storages, st.sampled_from([".nii.gz", ".mha", ".nrrd"]))
def test_a_field_survives_writing_and_reading(tmp_path_factory, grid, storage, suffix):
    field = restored(field_of(waves, grid), storage)
    write_field(field, path := tmp_path_factory.getbasetemp() / f"round_trip{suffix}")
    assert_same(read_field(path), field, 0)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
@pytest.mark.parametrize("kind", [sitk.sitkVectorFloat32, sitk.sitkVectorFloat64])
def test_fields_written_by_itk_load(tmp_path, suffix, kind):
    sitk.WriteImage(sitk.Cast(to_sitk(FIELD), kind), path := tmp_path / f"field{suffix}")
    assert_same(read_field(path), FIELD)
    assert_same(read_transform(str(path)), FIELD)


def test_the_displacement_intent_holds_ras_vectors(tmp_path):
    sitk.WriteImage(sitk.Cast(to_sitk(FIELD), sitk.sitkVectorFloat32), source := tmp_path / "field.mha")
    image = itk.imread(source, imageio=itk.MetaImageIO.New())
    image["intent_code"] = "1006"
    itk.imwrite(image, path := tmp_path / "field.nii", imageio=itk.NiftiImageIO.New())
    assert nib.load(path).header["intent_code"] == 1006
    assert_allclose(nib.load(path).dataobj[0, 0, 0, 0], FIELD.vectors_mm[:, 0, 0, 0].numpy() * [-1, -1, 1])
    assert_same(read_field(path), FIELD)


def test_a_field_is_found_under_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_field(FIELD, tmp_path / "field.nii")
    assert_same(read_field("~/field.nii"), FIELD)


@pytest.mark.parametrize(
    "tail, value, name, cause",
    [
        ((), 0, "", "three components"),
        ((1, 2), 0, "", "three components"),
        ((3,), 0, "", "not in ITK's form"),
        ((1, 3), 0, "NREG_TRANS", "not in ITK's form"),
        ((1, 3), np.nan, "", "NaN"),
    ],
)
def test_fields_in_other_conventions_are_refused(tmp_path, capfd, tail, value, name, cause):
    image = nib.Nifti1Image(np.full((4, 5, 6, *tail), value, np.float32), RAS_TO_LPS)
    image.header.set_intent("vector", name=name)
    nib.save(image, path := tmp_path / "field.nii")
    assert_refused(read_field, path, cause, capfd)


@pytest.mark.parametrize("suffix", [".tfm", ".txt", ".mat", ".h5"])
@pytest.mark.parametrize("transform", [RIGID, AFFINE, sitk.TranslationTransform(3, SHIFT)], ids=sitk.Transform.GetName)
def test_a_linear_transform_file_maps_points_as_in_itk(tmp_path, suffix, transform):
    sitk.WriteTransform(transform, path := tmp_path / f"start{suffix}")
    assert_allclose(read_transform(path) @ [10, 20, 30, 1], [*transform.TransformPoint((10, 20, 30)), 1])


@pytest.mark.parametrize("suffix", [".tfm", ".h5"])
def test_a_composite_of_linear_transforms_is_one_matrix(tmp_path, suffix):
    transform = sitk.CompositeTransform([RIGID, AFFINE])
    sitk.WriteTransform(transform, path := tmp_path / f"start{suffix}")
    assert_allclose(read_transform(path) @ [10, 20, 30, 1], [*transform.TransformPoint((10, 20, 30)), 1])


@pytest.mark.parametrize("linear", [[], [RIGID, AFFINE]], ids=["as exported", "as from ANTs"])
def test_a_composite_that_starts_with_a_field_moves_points_as_in_itk(tmp_path, capfd, linear):
    write_field(FIELD, tmp_path / "warp.nii")
    warp, path = sitk_transform(tmp_path / "warp.nii"), tmp_path / "Composite.h5"
    sitk.WriteTransform(transform := sitk.CompositeTransform([*linear, warp]), path)
    points = FIELD.grid.resized((3, 4, 2)).points_mm().reshape(-1, 3)
    assert_allclose(read_transform(path).map_points(points), list(map(transform.TransformPoint, points)), atol=1e-3)
    sitk.WriteTransform(sitk.CompositeTransform([warp, RIGID]), path)
    assert_refused(read_transform, path, "a field with linear ones after it", capfd)


@pytest.mark.parametrize(
    "transform",
    [sitk.BSplineTransform(3), sitk.Euler2DTransform(), sitk.CompositeTransform([RIGID, sitk.BSplineTransform(3)])],
    ids=sitk.Transform.GetName,
)
def test_curved_and_2d_transform_files_are_refused(tmp_path, capfd, transform):
    sitk.WriteTransform(transform, path := tmp_path / "start.tfm")
    assert_refused(read_transform, path, "one linear 3D transform", capfd)


@pytest.mark.parametrize("suffix", [".tfm", ".txt", ".mat", ".h5"])
@pytest.mark.parametrize("text", ["", "1 0 0 0\n0 1 0 0\n0 0 1 0\n0 0 0 1\n"], ids=["empty", "bare matrix"])
def test_a_file_that_is_no_itk_transform_is_refused(tmp_path, capfd, suffix, text):
    (path := tmp_path / f"start{suffix}").write_text(text)
    assert_refused(read_transform, path, "not an ITK transform", capfd)


@pytest.mark.parametrize(
    "matrix, cause", [(np.eye(3), "4x4"), (OBLIQUE.affine.T, "last row"), (np.diag([1, 0, 1, 1]), "flattens")]
)
def test_an_unusable_matrix_is_refused(matrix, cause):
    with pytest.raises(InputError, match=f"the initial transform: .*{cause}"):
        read_transform(matrix)
