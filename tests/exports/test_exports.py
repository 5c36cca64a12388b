import json
import os
import shutil
import sys
from importlib.util import find_spec

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from scipy.ndimage import map_coordinates
from tests.dicom_objects import needs, run, validator_errors, write_ct, write_result
from tests.grids import (
    assert_same,
    centred,
    field_of,
    from_sitk,
    image_of,
    rotation,
    sitk_transform,
    texture,
    to_sitk,
    waves,
)

from slipwarp.commands.export import export as command
from slipwarp.data import read_field, read_image, read_transform, write_image
from slipwarp.errors import InputError
from slipwarp.exports import export, spatial_registration
from slipwarp.geometry import Image

TURNED = rotation(10, -20, 30)
GRIDS = {
    "oblique": centred((26, 22, 16), (1.1, 1.4, 2.5), direction=TURNED),
    "left-handed": centred((16, 26, 22), (2.5, 1.1, 1.4), direction=np.eye(3)[:, [2, 0, 1]] * [1, -1, 1]),
}
MOVING = centred((24, 26, 20), (1.5, 1.3, 2.0), (14, 17, 35), rotation(0, 0, 180))
ANTS_PYTHON = os.environ.get("SLIPWARP_ANTS_PYTHON", sys.executable if find_spec("ants") else None)


def sliding(points):
    return waves(points) + np.array([3, -2, 4]) + np.where(points[..., :1] > 10, [0, 0, 3], 0)


def scan_on(grid):
    return Image(image_of(texture, grid).values.round(), grid)


@pytest.fixture(scope="module", params=GRIDS)
def result(request, tmp_path_factory):
    """Part of the fixed grid pulls from beyond the moving scan."""
    folder, grid = tmp_path_factory.mktemp("a study"), GRIDS[request.param]
    paths = folder / "Task_0007_0000.nii.gz", folder / "Task_0007_0001.nii.gz"
    for path, own in zip(paths, (grid, MOVING), strict=True):
        write_image(scan_on(own), path)
    return write_result(folder / "out", field_of(sliding, grid), *paths)


@pytest.fixture(scope="module")
def dicom_result(tmp_path_factory):
    folder, grid = (
        tmp_path_factory.mktemp("dicom"),
        centred((26, 22, 16), (1.1, 1.4, 2.5), direction=rotation(8, 180, 0)),
    )
    fixed, moving = write_ct(folder / "f", scan_on(grid), 1), write_ct(folder / "m", scan_on(MOVING), 2)
    return write_result(folder / "out", field_of(sliding, read_image(fixed).grid), fixed, moving)


def scan(result, side):
    return json.loads((result / "result.json").read_text())[side]


def assert_reproduces(result, found, where=...):
    warped = read_image(result / "warped.nii.gz")
    assert (warped.values == -1024).any() and warped.values.std() > 300
    np.testing.assert_allclose(found.grid.affine, warped.grid.affine, atol=1e-3)
    assert (found.values - warped.values)[where].abs().mean() < 0.1


def through_itk(result, transform):
    moving, warped = (to_sitk(read_image(path)) for path in (scan(result, "moving"), result / "warped.nii.gz"))
    return from_sitk(sitk.Resample(moving, warped, transform, sitk.sitkLinear, -1024, sitk.sitkFloat32))


@pytest.mark.parametrize("name", ["t.h5", "t.nii.gz", "t.nrrd", "t.mha"])
def test_itk_reproduces_the_warped_scan(result, tmp_path, name):
    [path] = export(result, tmp_path / name)
    assert_reproduces(result, through_itk(result, sitk.ReadTransform(path) if name == "t.h5" else sitk_transform(path)))


def test_an_exported_transform_is_read_back(result, tmp_path):
    assert_same(read_transform(export(result, tmp_path / "t.h5")[0]), read_field(result / "field.nii.gz"))


@pytest.mark.parametrize("name", ["t.nii.gz", "t.nrrd", "t.mha"])
def test_slicer_finds_nothing_to_warn_of(result, tmp_path, name):
    """It reads through ITK, and warns if there is an intent code other than 1006."""
    image = sitk.ReadImage(export(result, tmp_path / name, "slicer")[0])
    assert not image.HasMetaDataKey("intent_code") or image.GetMetaData("intent_code") == "1006"
    assert (image.GetDimension(), image.GetNumberOfComponentsPerPixel()) == (3, 3)


@pytest.mark.skipif(not ANTS_PYTHON, reason="install antspyx, or set SLIPWARP_ANTS_PYTHON to a Python that has it")
def test_ants_reproduces_the_warped_scan(result, tmp_path):
    script = """import ants, sys
fixed, moving = map(ants.image_read, sys.argv[1:3])
for n, transform in enumerate(sys.argv[3:]):
    ants.apply_transforms(fixed, moving, [transform], defaultvalue=-1024).to_file(f"{n}.nii")"""
    transforms = *export(result, tmp_path / "t.h5"), *export(result, tmp_path / "t.nii.gz"), result / "field.nii.gz"
    run(ANTS_PYTHON, "-c", script, scan(result, "fixed"), scan(result, "moving"), *transforms, cwd=tmp_path)
    for n in range(3):
        assert_reproduces(result, read_image(tmp_path / f"{n}.nii"))


@needs("transformix")
@pytest.mark.parametrize("name, cwd", [("with space/t.txt", "."), ("R&D (1)/t, 2.txt", "R&D (1)")])
def test_transformix_reproduces_the_warped_scan(result, tmp_path, name, cwd):
    parameters, _ = export(result, tmp_path / name)
    run("transformix", "-in", scan(result, "moving"), "-tp", parameters, "-out", tmp_path, cwd=tmp_path / cwd)
    # In the moving scan's outer half voxel, which is much of so small a scan, elastix mirrors where ITK repeats.
    field = read_field(result / "field.nii.gz")
    offsets = np.abs(MOVING.to_index(field.map_points(field.grid.points_mm())) - MOVING.to_index(MOVING.centre_mm))
    rim = np.abs((offsets - np.array(MOVING.shape) / 2).max(-1) + 0.25) < 0.25
    assert_reproduces(result, read_image(tmp_path / "result.nii.gz"), ~rim)


@needs("plastimatch")
@pytest.mark.parametrize("name", ["t.mha", "t.nrrd", None])
def test_plastimatch_reproduces_the_warped_scan(result, tmp_path, name):
    field = export(result, tmp_path / name)[0] if name else result / "field.nii.gz"
    options = "--xf", field, "--default-value", "-1024", "--algorithm", "itk", "--output-img", tmp_path / "w.mha"
    run("plastimatch", "warp", "--input", scan(result, "moving"), *options)
    assert_reproduces(result, read_image(tmp_path / "w.mha"))


@pytest.mark.parametrize("name", ["", "disp_0007_0007.npz"])
def test_learn2reg_vectors_lead_to_the_moving_array_index(result, tmp_path, name):
    [path] = export(result, tmp_path / name, None if name else "learn2reg")
    assert path == tmp_path / (name or "disp_0007_0007.nii.gz")
    voxels = np.load(path)["arr_0"] if name else nib.load(path).get_fdata()
    moving, warped = (nib.load(file).get_fdata() for file in (scan(result, "moving"), result / "warped.nii.gz"))
    found = map_coordinates(moving, np.indices(warped.shape) + voxels.transpose(3, 0, 1, 2), order=1, cval=np.nan)
    assert np.isfinite(found).mean() > 0.4 and np.nanmax(np.abs(found - warped)) < 0.1


@pytest.mark.parametrize(
    "fixed, moving, name",
    [("0001_0000", "0002_0000", "0001_0002"), ("0001_0001", "0001_0000", "0001_0001_0001_0000")],
)
def test_learn2reg_names_spell_out_modalities_only_where_the_challenge_does(result, tmp_path, fixed, moving, name):
    given = {
        side: shutil.copy(scan(result, side), tmp_path / f"My_Task_{case}.nii.gz")
        for side, case in {"fixed": fixed, "moving": moving}.items()
    }
    assert export(result, tmp_path / "submission", "learn2reg", **given)[0].name == f"disp_{name}.nii.gz"


def test_the_inverse_takes_moving_points_back(result, tmp_path):
    [path] = export(result, tmp_path / "back.mha", inverse=True)
    point = np.array([4.0, 20, 28])
    assert read_field(path).grid.matches(MOVING)
    np.testing.assert_allclose(sitk_transform(path).TransformPoint(point + sliding(point)), point, atol=0.1)


def registration_as_transform(path):
    """Read as PS3.3 C.20.3 describes it."""
    [lattice] = pydicom.dcmread(path).DeformableRegistrationSequence[-1].DeformableRegistrationGridSequence
    vectors = np.frombuffer(lattice.VectorGridData, "<f4").reshape(*lattice.GridDimensions[::-1], 3)
    row, column = np.array(lattice.ImageOrientationPatient, float).reshape(2, 3)
    image = sitk.GetImageFromArray(vectors.astype(float), isVector=True)
    image.SetOrigin(list(map(float, lattice.ImagePositionPatient)))
    image.SetSpacing(list(lattice.GridResolution))
    image.SetDirection(np.c_[row, column, np.cross(row, column)].ravel())
    return sitk.DisplacementFieldTransform(image)


def test_a_dicom_registration_reproduces_the_warped_scan_and_names_both_scans(dicom_result, tmp_path):
    [path] = export(dicom_result, tmp_path / "reg.dcm")
    assert_reproduces(dicom_result, through_itk(dicom_result, registration_as_transform(path)))
    dataset = pydicom.dcmread(path)
    own, source = dataset.DeformableRegistrationSequence
    assert (dataset.PatientName, dataset.StudyInstanceUID) == ("Müller^Jörg", "1.2.3.1.1")
    assert dataset.FrameOfReferenceUID == own.SourceFrameOfReferenceUID == "1.2.3.1.2"
    assert source.SourceFrameOfReferenceUID == "1.2.3.2.2"
    assert {i.ReferencedSOPInstanceUID for i in source.ReferencedImageSequence} == {f"1.2.3.2.4.{k}" for k in range(20)}


@needs("dciodvfy")
@pytest.mark.parametrize("inverse", [False, True])
def test_dciodvfy_finds_no_error_in_a_registration(dicom_result, tmp_path, inverse):
    assert validator_errors(export(dicom_result, tmp_path / "reg.dcm", inverse=inverse)[0]) == []


def test_a_coarser_registration_is_smaller_and_close(dicom_result, tmp_path):
    [fine], [coarse] = export(dicom_result, tmp_path / "a.dcm"), export(dicom_result, tmp_path / "b.dcm", spacing_mm=3)
    assert coarse.stat().st_size < fine.stat().st_size / 3
    point = np.array([4.0, 20, 28])
    np.testing.assert_allclose(
        registration_as_transform(coarse).TransformPoint(point), point + sliding(point), atol=0.2
    )


def test_a_registration_beyond_dicoms_limit_is_refused(dicom_result, tmp_path, monkeypatch):
    monkeypatch.setattr(spatial_registration, "MOST_VECTORS", 26 * 22 * 16 - 1)
    with pytest.raises(InputError, match="--spacing_mm"):
        export(dicom_result, tmp_path / "reg.dcm")
    assert not list(tmp_path.iterdir())


def test_scans_that_have_moved_or_were_never_recorded_can_be_given(dicom_result, tmp_path):
    fixed, moving = (shutil.copytree(scan(dicom_result, side), tmp_path / side) for side in ("fixed", "moving"))
    field = read_field(dicom_result / "field.nii.gz")
    old, new = (write_result(tmp_path / name, field, fixed, moving) for name in ("old", "new"))
    (old / "result.json").write_text('{"format_version": 1, "fixed": "f", "moving": "m", "failure": null}')
    moving = moving.rename(tmp_path / "archive")
    for result, name, options, cause in [
        (new, "reg.dcm", {}, "no longer there; give its new place with --moving"),
        (new, "reg.dcm", {"moving": fixed}, "not the moving scan"),
        (old, "reg.dcm", {}, "records none for the fixed scan"),
        (old, "reg.dcm", {"fixed": moving, "moving": fixed}, "not the fixed scan"),
        (old, "disp_1_1.npz", {}, "--moving"),
    ]:
        with pytest.raises(InputError, match=cause):
            export(result, tmp_path / name, **options)
    assert export(old, tmp_path / "t.mha")
    for result, options in [(new, {}), (old, {"fixed": fixed})]:
        [path] = export(result, tmp_path / "reg.dcm", moving=moving, **options)
        assert_reproduces(dicom_result, through_itk(dicom_result, registration_as_transform(path)))


@pytest.mark.parametrize(
    "words, options, cause",
    [
        (["t.png"], {}, r"\.h5 for itk"),
        (["t.h5"], {"format": "elastix"}, r"\.txt for elastix"),
        (["t.h5"], {"format": "ants2"}, "no format"),
        (["t.h5", "more"], {}, "also got more"),
        (["t.h5"], {"invers": True}, "also got --invers"),
        (["t.h5"], {"spacing_mm": "fine"}, "positive number"),
        (["submission"], {"format": "learn2reg"}, "Give the file's name"),
        (["field.nii.gz"], {}, "one of the inputs"),
        (["../f/CT0.dcm"], {}, "DICOM CT file that slipwarp did not write"),
    ],
)
def test_a_wrong_command_changes_nothing(dicom_result, words, options, cause):
    before = {path: path.stat().st_mtime_ns for path in dicom_result.parent.rglob("*")}
    with pytest.raises(InputError, match=cause):
        command(str(dicom_result), str(dicom_result / words[0]), *words[1:], **options)
    assert {path: path.stat().st_mtime_ns for path in dicom_result.parent.rglob("*")} == before


def test_a_failed_registration_is_only_exported_by_force(result, tmp_path, capsys):
    scans = scan(result, "fixed"), scan(result, "moving")
    failed = write_result(tmp_path / "out", read_field(result / "field.nii.gz"), *scans, failure="they barely overlap")
    with pytest.raises(InputError, match="barely overlap"):
        command(str(failed), str(tmp_path / "t.mha"))
    command(str(failed), str(tmp_path / "t.mha"), force=True)
    assert capsys.readouterr().out == f"Wrote {tmp_path / 't.mha'}.\n"
