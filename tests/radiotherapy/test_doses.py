import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom.data import get_testdata_file
from tests.dicom_objects import PLAN, needs, run, text, validator_errors, write_rtdose, write_rtstruct
from tests.grids import assert_same, centred, from_sitk, image_of, rotation, waves

from slipwarp.data import read_image, write_field, write_image
from slipwarp.errors import InputError
from slipwarp.geometry import Grid, Image
from slipwarp.radiotherapy import carry_files, involves_radiotherapy, read_dose

GRID = centred((20, 16, 14), (2.5, 3, 3), (1, 2, 3))


def ramp(points):
    return 40 + points @ [0.3, -0.2, 0.5]


def peak(points):
    return 60 * np.exp(-np.square(points / 9).sum(-1))


def dose_file(path, function=ramp, grid=GRID, scan=1, **options):
    return write_rtdose(path, image_of(function, grid), scan, **options)


def decoded(path):
    """As PS3.3 C.8.8.3 describes it, for frames along z."""
    dose = pydicom.dcmread(path)
    assert dose.ImageOrientationPatient == [1, 0, 0, 0, 1, 0]
    spacing = *dose.PixelSpacing[::-1], dose.GridFrameOffsetVector[1]
    grid = Grid.regular(dose.pixel_array.shape[::-1], np.array(spacing, float), np.array(dose.ImagePositionPatient))
    return grid.points_mm(), dose.pixel_array.T * float(dose.DoseGridScaling)


def within(points, grid=GRID, margin=0):
    indices = grid.to_index(points)
    return ((indices >= margin) & (indices <= np.array(grid.shape) - 1 - margin)).all(-1)


@pytest.mark.parametrize(
    "grid, options",
    [
        (GRID, {}),
        (GRID, {"scaling": 0.001, "kind": "<u2"}),
        (GRID, {"scaling": 1.5e-8}),
        (GRID, {"GridFrameOffsetVector": text(GRID.origin_mm[2] + 3 * np.arange(14))}),
        (centred(GRID.shape, GRID.spacing_mm, (1, 2, 3), np.diag([1, 1, -1])), {}),
        (centred(GRID.shape, GRID.spacing_mm, (1, 2, 3), rotation(0, 180, 0)), {}),
        (centred(GRID.shape, (1, 1, 1), (1, 2, 3), rotation(20, 30, 40)), {}),
    ],
    ids=["plain", "16 bits", "top bit", "absolute offsets", "descending", "feet first", "oblique and fine"],
)
def test_each_voxel_gets_the_dose_of_the_point_that_it_pulls_from(route, tmp_path, grid, options):
    carry_files(route(waves), [dose_file(tmp_path / "RD", grid=grid, **options)], tmp_path / "out.dcm")
    points, values = decoded(tmp_path / "out.dcm")
    pulled = points + waves(points)
    inside, steps = within(pulled, grid, 0.01), points[1, 1, 1] - points[0, 0, 0]
    np.testing.assert_allclose(values[inside], ramp(pulled)[inside], atol=0.01)
    assert not values[~within(pulled, grid, -0.55)].any() and (steps < grid.spacing_mm + 1e-3).all()
    assert np.count_nonzero(values) == np.count_nonzero(values[1:-1, 1:-1, 1:-1]) > 2000  # Nothing is cut off.


def test_uneven_frames_are_read_at_their_heights(tmp_path):
    frames = [0, 1, 2, 4, 6, 9, 13]
    values = image_of(ramp, GRID).values[:, :, frames]
    image = Image(values, Grid(values.shape, GRID.affine))
    path = write_rtdose(tmp_path / "RD", image, 1, GridFrameOffsetVector=text(3 * np.array(frames)))
    assert_same(read_dose(path).image, image_of(ramp, GRID))


@pytest.mark.parametrize("name", ["rtdose.dcm", "rtdose_rle.dcm"])
def test_pydicoms_samples_are_read_as_itk_reads_them(name):
    expected = from_sitk(sitk.ReadImage(get_testdata_file("rtdose.dcm")))
    scaled = Image(expected.values.double() * 1e-6, expected.grid)  # ITK leaves DoseGridScaling out.
    assert_same(read_dose(Path(get_testdata_file(name))).image, scaled, 1e-6)


@pytest.mark.filterwarnings("error")
def test_a_file_that_bends_the_standard_is_carried_quietly(route, tmp_path):
    """pydicom's sample has an invalid UID."""
    source = Path(get_testdata_file("rtdose.dcm"))
    write_image(dose := read_dose(source).image, scan := tmp_path / "scan.nii")
    assert carry_files(route(start=scan, end=scan), [source], tmp_path / "out.dcm")[1].endswith("1.254 (relative).")
    assert_same(read_dose(tmp_path / "out.dcm").image, dose)


def test_a_dose_difference_keeps_its_sign(route, tmp_path):
    source = dose_file(tmp_path / "RD", lambda p: ramp(p) - 40, kind="<i4", DoseType="ERROR")
    carry_files(route(), [source], tmp_path / "out.dcm")
    points, values = decoded(tmp_path / "out.dcm")
    np.testing.assert_allclose(values[within(points)], ramp(points[within(points)]) - 40, atol=1e-3)


@pytest.fixture(scope="module")
def sums(route, tmp_path_factory):
    """Two beams from a folder; then half of another plan, by another way, on top."""
    folder = tmp_path_factory.mktemp("sums")
    (folder / "beams").mkdir()
    write_rtstruct(folder / "beams" / "RS", {}, 1)
    dose_file(folder / "beams" / "1", beam=1)
    dose_file(folder / "beams" / "2", lambda p: 2 * ramp(p), GRID.resized((25, 20, 20)), beam=2, scaling=1e-4)
    assert involves_radiotherapy([folder / "beams"], folder / "out.nii.gz")
    carry_files(route((1, 2, 3)), [folder / "beams"], folder / "first.dcm")
    boost = dose_file(folder / "boost", plan="1.2.3.78")
    notes = carry_files(route((-2, 0, 1)), [boost], folder / "total.dcm", [folder / "first.dcm"], 0.5)
    assert notes == [f"The sum of 2 doses peaks at {decoded(folder / 'total.dcm')[1].max():.4g} Gy."]
    return folder


def test_doses_add_up_across_files_and_registrations(sums):
    points, values = decoded(sums / "total.dcm")
    inside = within(points, margin=2)
    expected = 3 * ramp(points + np.array([1, 2, 3])) + 0.5 * ramp(points + np.array([-2, 0, 1]))
    np.testing.assert_allclose(values[inside], expected[inside], atol=4e-3)


def test_a_sum_says_what_it_holds(sums):
    first, total = (pydicom.dcmread(sums / name) for name in ("first.dcm", "total.dcm"))
    beams = first.ReferencedRTPlanSequence[0].ReferencedFractionGroupSequence[0].ReferencedBeamSequence
    assert (first.DoseSummationType, [beam.ReferencedBeamNumber for beam in beams]) == ("BEAM", [1, 2])
    assert {plan.ReferencedSOPInstanceUID for plan in total.ReferencedRTPlanSequence} == {PLAN, "1.2.3.78"}
    assert (total.DoseSummationType, total.SpatialTransformOfDose) == ("MULTI_PLAN", "NON_RIGID")
    assert (total.FrameOfReferenceUID, total.StudyInstanceUID, total.DoseUnits) == ("1.2.3.2.2", "1.2.3.2.1", "GY")


@needs("dciodvfy")
def test_dciodvfy_finds_no_error_in_a_dose(route, sums, tmp_path):
    write_image(image_of(ramp, GRID), tmp_path / "scan.nii")
    carry_files(route(end=tmp_path / "scan.nii"), [dose_file(tmp_path / "RD", plan="")], tmp_path / "plain.dcm")
    for path in (sums / "first.dcm", sums / "total.dcm", tmp_path / "plain.dcm"):
        assert validator_errors(path) == []


@needs("plastimatch")
def test_plastimatch_reads_and_warps_the_same_dose(route, tmp_path):
    way, source = route(waves), dose_file(tmp_path / "RD.dcm", peak)
    write_field(way.field, tmp_path / "field.mha")
    for name in ("out.dcm", "out.nii.gz"):
        carry_files(way, [source], tmp_path / name)
    for name in ("RD", "out"):
        run("plastimatch", "convert", "--input", f"{name}.dcm", "--output-dose-img", f"{name}.mha", cwd=tmp_path)
    options = "--xf", "field.mha", "--algorithm", "itk", "--output-img", "warped.mha"
    run("plastimatch", "warp", "--input", "RD.mha", *options, cwd=tmp_path)
    theirs, ours = (read_image(tmp_path / name) for name in ("warped.mha", "out.mha"))
    assert theirs.values.max() > 55
    assert_same(read_image(tmp_path / "out.nii.gz"), theirs, 0.001)
    assert_same(ours, theirs.resampled(ours.grid), 0.001)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"scan": 3}, "its frame of reference is 1.2.3.3.2"),
        ({"scan": 2}, "already lies on .*--inverse"),
        ({"FrameOfReferenceUID": None}, "frame of reference is missing"),
        ({"DoseGridScaling": None}, "no DoseGridScaling"),
        ({"NumberOfFrames": 1}, "one dose plane"),
        ({"GridFrameOffsetVector": [0, 3]}, "14 frames in order"),
        ({"GridFrameOffsetVector": list(range(5, 19))}, "neither at 0"),
        ({"Rows": 60000, "Columns": 60000}, "beyond the limit"),
        ({"ImagePositionPatient": [0, 0, 700]}, "outside the registered scans"),
    ],
)
def test_a_dose_that_does_not_fit_is_refused(route, tmp_path, options, cause):
    source = dose_file(tmp_path / "RD", **options)
    with pytest.raises(InputError, match=f"{source}.*{cause}"):
        carry_files(route(), [source], tmp_path / "out.dcm")
    assert list(tmp_path.iterdir()) == [source]


def test_doses_that_do_not_add_up_are_refused(route, tmp_path):
    source, structures = dose_file(tmp_path / "RD"), write_rtstruct(tmp_path / "RS", {}, 1)
    (tmp_path / "short").write_bytes(source.read_bytes()[:-10])
    way = route()
    for inputs, options, cause in [
        ([shutil.copy(source, tmp_path / "copy")], {}, "the same dose"),
        ([dose_file(tmp_path / "a", DoseUnits="RELATIVE")], {}, "both must be GY"),
        ([dose_file(tmp_path / "b", DoseType="EFFECTIVE")], {}, "PHYSICAL dose and the other EFFECTIVE"),
        ([dose_file(tmp_path / "c", beam=1)], {}, "one holds the other"),
        ([structures], {}, "RTSTRUCT file, and not an RTDOSE"),
        ([tmp_path / "short"], {}, "cut short"),
        ([], {"add": [dose_file(tmp_path / "d")]}, "Carry it there first"),
        ([], {"scale": -1}, "positive number"),
    ]:
        with pytest.raises(InputError, match=cause):
            carry_files(way, [source, *inputs], tmp_path / "out.dcm", **options)


def test_a_scans_folder_with_a_dose_in_it_is_a_scan(scans, tmp_path):
    dose_file(shutil.copytree(scans[0], tmp_path / "export") / "A_dose.dcm")
    assert not involves_radiotherapy([tmp_path / "export"], tmp_path / "out.nii.gz")
