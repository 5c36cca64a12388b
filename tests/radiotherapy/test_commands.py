"""From DICOM scans through `register` to `apply` and `export`."""

import shutil

import numpy as np
import pydicom
import pytest
from tests.dicom_objects import (
    contours_in,
    needs,
    validator_errors,
    write_ct,
    write_result,
    write_rtdose,
    write_rtstruct,
)
from tests.grids import constant_field, image_of

import slipwarp
from slipwarp.commands.apply import apply
from slipwarp.data import read_image, write_image
from slipwarp.errors import InputError
from slipwarp.exports import export
from slipwarp.geometry import Image
from slipwarp.radiotherapy import read_dose


def as_scanned(image):
    image = image.axial()
    return Image(image.values.permute(2, 1, 0), image.grid.permuted((2, 1, 0)))


def target(centre, grid):
    """A ball of 20 mm radius on the grid's slices, and its centre."""
    angles, heights = np.arange(60) * np.pi / 30, grid.points_mm()[0, 0, :, 2] - centre[2]
    ring = np.c_[np.cos(angles), np.sin(angles), 0 * angles]
    contours = [centre + np.sqrt(400 - z**2) * ring + [0, 0, z] for z in heights if abs(z) < 20]
    return {"GTV": contours, "iso": [("POINT", centre[None])]}


def blob(centre, grid):
    return image_of(lambda points: 50 * np.exp(-np.square((points - centre) / 30).sum(-1)), grid)


def centroid(image):
    weights = image.values.double().numpy()
    return np.tensordot(weights, image.grid.points_mm(), 3) / weights.sum()


@pytest.fixture(scope="module")
def study(breath, tmp_path_factory):
    """As planning systems export it, with the structures and the dose among the slices."""
    folder = tmp_path_factory.mktemp("study")
    fixed, moving = as_scanned(breath.fixed), as_scanned(breath.moving)
    write_ct(folder / "today", fixed, 2)
    write_ct(folder / "planning", moving, 1)
    lungs = breath.fixed.grid.points_mm()[(breath.lungs.values > 0.5).numpy()]
    start = lungs[lungs[:, 0] < np.median(lungs[:, 0])].mean(0)
    centre = breath.truth.map_points(start)
    assert np.linalg.norm(centre - start) > 4
    write_rtstruct(folder / "planning" / "RS.1.2.3", target(centre, moving.grid), 1)
    write_rtdose(folder / "planning" / "RD.1.2.3", blob(centre, moving.grid), 1)
    slipwarp.register(folder / "today", folder / "planning", "lung", "fast").save(folder / "out")
    return folder, start, centre


def test_structures_and_dose_follow_the_true_motion_there_and_back(study, monkeypatch, capsys):
    folder, start, centre = study
    monkeypatch.chdir(folder)
    apply("out", "planning/RS.1.2.3", "RS.dcm")
    apply("out", "planning/RS.1.2.3", "masks")
    apply("out", "planning/RD.1.2.3", "RD.dcm")
    assert "The dose peaks at" in capsys.readouterr().out
    dose, mask = read_dose(folder / "RD.dcm").image, read_image("masks/1_GTV.nii.gz")
    for found in (contours_in("RS.dcm")["iso"][0][1][0], centroid(mask), centroid(dose)):
        assert np.linalg.norm(found - start) < 1.5
    apply("out", "RS.dcm", "RS.back.dcm", inverse=True)
    apply("out", "RD.dcm", "RD.back.nii.gz", inverse=True)
    back, dose = contours_in("RS.back.dcm"), read_image("RD.back.nii.gz")
    np.testing.assert_allclose(back["iso"][0][1][0], centre, atol=0.02)
    radii = np.linalg.norm(np.concatenate([points for _, points in back["GTV"]]) - centre, axis=1)
    assert np.abs(radii - 20).mean() < 0.4
    assert (dose.values - blob(centre, dose.grid).values).abs().quantile(0.999) < 1
    assert pydicom.dcmread("RS.back.dcm").FrameOfReferenceUID == "1.2.3.1.2"


def test_doses_accumulate_along_a_chain(study, tmp_path):
    folder, _, centre = study
    out, dose, total = map(str, (folder / "out", folder / "planning/RD.1.2.3", tmp_path / "sum.dcm"))
    apply(
        out,
        "then",
        f"inverse:{out}",
        dose,
        total,
        add=write_rtdose(tmp_path / "b", read_dose(folder / dose).image, 1),
        scale=2,
    )
    found = read_dose(tmp_path / "sum.dcm").image
    assert (found.values - 3 * blob(centre, found.grid).values).abs().quantile(0.999) < 0.05


@pytest.mark.parametrize("name", ["RS.1.2.3", "RD.1.2.3"])
def test_the_wrong_direction_is_refused(study, tmp_path, name):
    with pytest.raises(InputError, match="add or drop --inverse"):
        apply(str(study[0] / "out"), str(study[0] / "planning" / name), str(tmp_path / "x.dcm"), inverse=True)


def test_a_destination_that_has_moved_or_was_converted_can_be_given(study, tmp_path):
    folder = study[0]
    scan, structures = read_image(folder / "today"), str(folder / "planning/RS.1.2.3")
    write_image(scan.axial(), tmp_path / "today.nii")
    field, copy = constant_field((0, 0, 0), scan.grid), shutil.copytree(folder / "today", tmp_path / "copy")
    for name in ("copy", "today.nii"):
        write_result(tmp_path / f"{name} out", field, tmp_path / name, folder / "planning")
    shutil.rmtree(copy)
    with pytest.raises(InputError, match=r"no longer there.*--fixed"):
        apply(str(tmp_path / "copy out"), structures, str(tmp_path / "x.dcm"))
    for name in ("copy", "today.nii"):
        apply(str(tmp_path / f"{name} out"), structures, str(tmp_path / "x.dcm"), fixed=str(folder / "today"))
        assert pydicom.dcmread(tmp_path / "x.dcm").FrameOfReferenceUID == "1.2.3.2.2"


@needs("dciodvfy")
@pytest.mark.parametrize("name", ["jpeg2000", "two_acquisitions/1-040.dcm"], ids=["blanked UIDs", "one acquisition"])
def test_objects_on_real_scanners_series_are_valid(real_data, tmp_path, name):
    folder = real_data / "dicom" / name
    scan = read_image(folder)
    out = write_result(tmp_path / "out", constant_field((1, 2, 3), scan.grid), folder, folder)
    frame = scan.source["frame_of_reference_uid"]
    write_image(Image(scan.values > 700, scan.grid), tmp_path / "bone.nii")
    write_rtdose(tmp_path / "RD", blob(scan.grid.centre_mm, scan.grid.coarsened(4)), 1, FrameOfReferenceUID=frame)
    for source in ("bone.nii", "RD"):
        apply(str(out), str(tmp_path / source), str(tmp_path / "x.dcm"))
        assert validator_errors(tmp_path / "x.dcm") == []
    assert validator_errors(export(out, tmp_path / "x.dcm", spacing_mm=5)[0]) == []


@pytest.fixture
def still(scans, tmp_path, monkeypatch):
    """The working folder holds `out`, a result without motion from scan 1 to scan 2."""
    monkeypatch.chdir(tmp_path)
    start, end = (read_image(scan).grid for scan in scans)
    write_result(tmp_path / "out", constant_field((0, 0, 0), end), scans[1], scans[0])
    return start, end


def test_a_forgotten_output_does_not_cost_the_last_dose(still, tmp_path):
    first, last = (write_rtdose(tmp_path / f"RD{n}.dcm", blob(0, still[0]), 1, beam=n) for n in (1, 2))
    before = last.read_bytes()
    with pytest.raises(InputError, match="RTDOSE file that slipwarp did not write"):
        apply("out", str(first), str(last))
    with pytest.raises(InputError, match="RTDOSE file that slipwarp did not write"):
        export("out", last)
    assert last.read_bytes() == before
    for scale in (1, 2):
        apply("out", str(first), "ours.dcm", scale=scale)
    assert read_dose(tmp_path / "ours.dcm").image.values.max() == pytest.approx(100, abs=1)


def test_an_earlier_sum_in_the_folder_of_its_parts_does_not_count_twice(still, scans, tmp_path):
    write_result(tmp_path / "phase", constant_field((0, 0, 0), still[0]), scans[0], scans[0])
    (tmp_path / "beams").mkdir()
    for n in (1, 2):
        write_rtdose(tmp_path / "beams" / f"RD{n}.dcm", blob(0, still[0]), 1, beam=n)
    apply("phase", "beams", "beams/sum.dcm")
    with pytest.raises(InputError, match=r"sum\.dcm: it was made from"):
        apply("phase", "beams", "again.dcm")


def test_a_label_map_of_the_destination_does_not_become_its_structures(still):
    write_image(Image(blob(0, still[1]).values > 40, still[1]), "mask.nii")
    with pytest.raises(InputError, match=r"matches the fixed scan.*--inverse"):
        apply("out", "mask.nii", "RS.dcm")
    apply("out", "mask.nii", "RS.dcm", inverse=True)
    assert list(contours_in("RS.dcm")) == ["Label 1"]


def test_another_phase_on_the_same_grid_is_not_taken_as_the_destination(still, tmp_path):
    phase = write_ct(tmp_path / "phase", blob(0, still[1]), 3)
    with pytest.raises(InputError, match="not the fixed DICOM series"):
        apply("out", str(write_rtdose(tmp_path / "RD", blob(0, still[0]), 1)), "RD.dcm", fixed=str(phase))


def test_the_grid_of_a_saved_field_does_not_cut_a_dicom_output(still, tmp_path):
    dose = str(write_rtdose(tmp_path / "RD", blob(0, still[0]), 1))
    write_image(blob(0, still[1].reindexed((4, 4, 4))), "corner.nii")
    apply("out", dose, "RD.dcm", grid="corner.nii", save_field="field.nii")
    assert read_dose(tmp_path / "RD.dcm").image.values.max() == pytest.approx(50, abs=0.5)
