"""The faults that users meet in other tools, through the command, the Python call and the bundle, from file to file."""

import gzip
import sys

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.bundle import run
from tests.grids import centred, restored, rotation, sitk_transform, storages
from tests.workflows import configs, python

import slipwarp
from slipwarp import InputError
from slipwarp.cli import main
from slipwarp.data import read_field, read_image, write_image
from slipwarp.errors import root_cause
from slipwarp.geometry import Field, Image
from slipwarp.metrics import compare_slip, landmark_errors_mm

SHIFT = np.array([6.0, -4, 9])
pytestmark = pytest.mark.filterwarnings("ignore:parsing config_file")


@pytest.fixture(params=["command", "python", "bundle"])
def register(request, tmp_path, monkeypatch):
    """Saves each image, registers with the shipped lung defaults, and reads the field that is written to `out`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)

    def call(fixed, moving, **options):
        given = {"fixed": fixed, "moving": moving} | options
        for name, value in given.items():
            if isinstance(value, Image):
                write_image(value, f"{name} é.nii")
                given[name] = f"{name} é.nii"
        if request.param == "command":
            flags = [f"--{name}={value}" for name, value in given.items()]
            monkeypatch.setattr(
                sys, "argv", ["slipwarp", "register", "--out_dir=out", "--model=lung", "--noreport", *flags]
            )
            main()
        elif request.param == "python":
            result = slipwarp.register(model="lung", **given)
            result.save("out", report=False)
            if result.failure:
                raise InputError(f"It failed: {result.failure}")
        else:
            try:
                run(config_file=configs("lung", "inference"), logging_file=False, output_dir="out", **given)
            except RuntimeError as error:
                raise root_cause(error) from None
        return read_field("out/field.nii.gz")

    return call


def moved(scan, shift):
    transform = np.eye(4)
    transform[:3, 3] = shift
    return Image(scan.values, scan.grid.moved(transform))


def errors_mm(field, expected, where):
    return (field.vectors_mm.movedim(0, -1)[where] - torch.as_tensor(expected)).norm(dim=-1)


def huge(path):
    header = nib.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    path.write_bytes(gzip.compress(header.binaryblock + bytes(4)))
    return str(path)


@pytest.fixture(scope="module")
def tilted(phantom):
    fixed = phantom.scan(centred((470, 340, 32), (0.7, 0.7, 2.5), (0, 0, 20)))
    return fixed, moved(phantom.scan(centred((230, 180, 70), 1.5, (0, 0, 20), rotation(15, 0, 0))), SHIFT)


def test_a_shift_between_oblique_grids_is_found_and_itk_applies_the_file_as_we_do(register, tilted):
    fixed, moving = tilted
    field = register(fixed, restored(moving, ((2, 0, 1), (True, False, True), True)))
    left, back, up = fixed.grid.coordinates_mm()
    assert field.grid.matches(fixed.grid) and nib.load("out/field.nii.gz").shape == (470, 340, 32, 1, 3)
    assert errors_mm(field, SHIFT, ((left / 135) ** 2 + (back / 95) ** 2 < 1) & ((up - 20).abs() < 20)).max() < 0.5
    ours, transform = sitk.ReadImage("out/warped.nii.gz"), sitk_transform("out/field.nii.gz")
    theirs = sitk.Resample(sitk.ReadImage("moving é.nii"), ours, transform, sitk.sitkLinear, np.nan)
    ours, theirs = sitk.GetArrayFromImage(ours), sitk.GetArrayFromImage(theirs)
    assert np.percentile(np.abs(ours - theirs)[np.isfinite(theirs)], 99.99) < 1
    assert np.isnan(theirs).any() and np.median(ours[np.isnan(theirs)]) <= -1000


def test_partial_overlap_is_not_stretched_and_none_at_all_fails(register, phantom):
    scan = phantom.scan(4.0)
    field = register(scan.cropped(np.s_[:52, :, :]), moved(scan.cropped(np.s_[22:, :, :]), (0, 0, 300)))
    shared = scan.values[:52] > -900
    shared[:22] = False
    assert errors_mm(field, (0, 0, 300), shared).max() < 1
    assert (field.jacobian_determinant()[shared] - 1).abs().max() < 0.1
    with pytest.raises(InputError, match="failed"):
        register(scan.cropped(np.s_[:12, :, :]), scan.cropped(np.s_[45:70, :, :]))


def test_a_smooth_deformation_of_8_mm_is_found_and_identical_scans_stay(register, phantom, breath):
    grid = breath.moving.grid
    truth = Field(8 / 3**0.5 * torch.sin(grid.coordinates_mm().roll(1, 0) / 60), grid)
    fixed = phantom.scan(grid, truth)
    body = fixed.values > -900
    assert (register(fixed, breath.moving).vectors_mm - truth.vectors_mm).norm(dim=0)[body].mean() < 1
    assert errors_mm(register(fixed, fixed), 0, body).max() < 0.1


def test_a_breath_keeps_its_slip_and_a_masked_lesion_changes_nothing(register, breath):
    grid = breath.fixed.grid
    distance = (grid.coordinates_mm() - torch.tensor([-70.0, 10, 20]).view(3, 1, 1, 1)).norm(dim=0)
    lesion, mask = Image(breath.fixed.values.masked_fill(distance < 20, 300), grid), Image(distance > 30, grid)
    clean, masked = (register(fixed, breath.moving, fixed_mask=mask) for fixed in (breath.fixed, lesion))
    assert torch.equal(clean.vectors_mm, masked.vectors_mm)
    assert landmark_errors_mm(clean, *breath.landmarks()).mean() < 1
    assert compare_slip(clean, breath.truth, breath.lungs).kept > 7 / 8


def test_an_initial_transform_with_no_iterations_is_exported_as_it_is(register, breath):
    start = sitk.Euler3DTransform((1, 2, 3), 0.02, 0.01, 0.03, (1, -2, 3))
    sitk.WriteTransform(start, "start.tfm")
    moving = Image(breath.fixed.values, breath.fixed.grid.moved(slipwarp.data.read_transform("start.tfm")))
    register(breath.fixed, moving, initial="start.tfm", coarse=None, prediction=None, refinement=None)
    found = sitk_transform("out/field.nii.gz").TransformPoint((10, 20, 30))
    assert found == pytest.approx(start.TransformPoint((10, 20, 30)), abs=1e-3)


def test_bad_input_is_named_and_nothing_is_written(register, breath, tmp_path):
    values, grid = breath.moving.values, breath.moving.grid
    write_image(breath.moving, cut := tmp_path / "cut.nii.gz")
    cut.write_bytes(cut.read_bytes()[:-2000])
    for moving, options, cause in [
        (Image((values + 1024) / 2048, grid), {}, "moving é.nii.*only span.*--preset refine"),
        (Image(values.masked_fill(values > 500, torch.nan), grid), {}, "moving é.nii.*NaN"),
        (huge(tmp_path / "huge.nii.gz"), {}, "huge.nii.gz.*beyond the limit"),
        (str(cut), {}, "cut.nii.gz.*cut short"),
        (breath.moving, {"weights": "nowhere.pt"}, "nowhere.pt"),
    ]:
        with pytest.raises(InputError, match=cause):
            register(breath.fixed, moving, **options)
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def in_plain_order(breath):
    return slipwarp.register(breath.fixed, breath.moving, preset="fast").field


@settings(max_examples=5)
@given(storages, storages, st.sampled_from([".nii.gz", ".mha", ".nrrd"]))
def test_storage_order_never_changes_the_physical_result(
    breath, in_plain_order, tmp_path_factory, first, second, suffix
):
    paths = [tmp_path_factory.getbasetemp() / f"{name}{suffix}" for name in ("fixed", "moving")]
    for scan, storage, path in zip((breath.fixed, breath.moving), (first, second), paths, strict=True):
        write_image(restored(scan, storage), path)
    field = slipwarp.register(*paths, preset="fast").field
    assert field.grid.matches(read_image(paths[0]).grid)
    assert (field.resampled(in_plain_order.grid).vectors_mm - in_plain_order.vectors_mm).norm(dim=0).max() < 0.1


def test_a_ct_offset_by_1024_gives_the_clean_field_and_keeps_its_own_units(register, breath):
    clean = register(breath.fixed, breath.moving)
    warped = read_image("out/warped.nii.gz").values
    field = register(breath.fixed, Image(breath.moving.values + 1024, breath.moving.grid))
    assert (field.vectors_mm - clean.vectors_mm).norm(dim=0).mean() < 0.03
    assert (read_image("out/warped.nii.gz").values - warped - 1024).abs().median() < 1


@pytest.mark.parametrize("signs", [(-1, -1, 1), (-1, 1, -1), (1, -1, -1)], ids=["prone", "feet first", "both"])
def test_a_header_that_turns_the_patient_over_is_seen_through(breath, signs):
    turned = Image(breath.moving.values, breath.moving.grid.moved(np.diag([*signs, 1.0])))
    fixed_points, moving_points = breath.landmarks()
    field = slipwarp.register(breath.fixed, turned, "lung", "fast").field
    assert landmark_errors_mm(field, fixed_points, moving_points * signs).mean() < 1


def test_the_command_refuses_an_oversized_header_before_it_loads_torch(breath_files, tmp_path):
    done = python(
        "-X", "importtime", "-m", "slipwarp", "register", breath_files[0], huge(tmp_path / "a.nii.gz"), tmp_path
    )
    assert done.returncode == 1 and "beyond the limit" in done.stderr.splitlines()[-1]
    assert " torch\n" not in done.stderr
