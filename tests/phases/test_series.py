import json

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tests.dicom_objects import write_ct, write_rtstruct
from tests.grids import constant_field, rotation
from torch.testing import assert_close

import slipwarp
from slipwarp import InputError
from slipwarp.applying import apply
from slipwarp.commands.series import series
from slipwarp.data import read_field, read_image, write_image
from slipwarp.data.points import read_points
from slipwarp.data.stored import StoredResult
from slipwarp.geometry import RAS_TO_LPS, Field, Grid, Image
from slipwarp.inferers.motion import Motion
from slipwarp.metrics import landmark_errors_mm
from slipwarp.phases import Series, register_series
from slipwarp.phases.contours import read_contours
from slipwarp.phases.reading import choose_reference, read_phases
from slipwarp.phases.starts import weighted_sum
from slipwarp.radiotherapy import read_structures

GRID = Grid.regular((40, 40, 40), 2.0, -39.0)
QUICK = {"model": "lung", "preset": "refine", "stop_after": "translation"}


def moved(phantom, spacing_mm, shift_mm):
    grid = phantom.grid(spacing_mm)
    return phantom.scan(grid, constant_field(-np.array(shift_mm, float), grid))


def ball(grid, centre_mm, radius_mm):
    return torch.from_numpy(np.linalg.norm(grid.points_mm() - centre_mm, axis=-1) < radius_mm)


def dice(first, second):
    return 2 * int((first & second).sum()) / int(first.sum() + second.sum())


def record(folder):
    return json.loads((folder / "series.json").read_text())


def known(phases, affines, lungs=None, contours=None):
    """A series whose motion is given."""
    names = list(map(str, range(len(phases))))
    motions = {name: Motion.from_affine(a, phases[0].axial()) for name, a in zip(names, affines, strict=True)}
    return Series(dict(zip(names, phases, strict=True)), "0", motions, lungs, contours or {}, {}, [])


def translation(*shift_mm):
    return np.eye(4) + np.pad(np.array(shift_mm, float)[:, None], [(0, 1), (3, 0)])


@pytest.fixture(scope="module")
def scans(phantom):
    return [moved(phantom, 7.0, (0, 0, shift)) for shift in (0, 7, 14)]


def test_phases_shifted_0_2_and_4_mm_give_those_three_fields_in_order(phantom, tmp_path):
    phases = [moved(phantom, 4.0, (0, 0, shift)) for shift in (0, 2, 4)]
    volumes = np.stack([phase.values.numpy() for phase in phases], axis=-1)
    nib.save(nib.Nifti1Image(volumes, RAS_TO_LPS @ phases[0].grid.affine), tmp_path / "4d.nii")
    series(str(tmp_path / "4d.nii"), str(tmp_path / "out"), preset="fast", save_blocks="False")
    assert record(tmp_path / "out")["phases"] == ["0", "1", "2"]
    for name, shift in zip("012", (0, 2, 4), strict=True):
        stored = StoredResult.open(tmp_path / "out" / name)
        vectors = stored.field.vectors_mm[:, phantom.labels(4.0).values > 0]
        assert (vectors - torch.tensor([[0], [0], [shift]])).norm(dim=0).mean() < 0.5
        assert stored.source("moving")["series"] == name and (stored.folder / "report.html").is_file()
    errors = [(read_image(tmp_path / "out/mid_position.nii.gz").values - p.values).abs().mean() for p in phases]
    assert errors[1] < 0.6 * min(errors[0], errors[2])


def test_a_breath_is_followed_from_neighbour_to_neighbour_as_well_as_by_a_separate_run(phantom, breath):
    def phase(share):
        field = Field(share * breath.truth.vectors_mm, breath.truth.grid)
        return phantom.scan(field.grid, field), field

    phases, fields = zip(*map(phase, (1.0, 0.7, 0.3, 0.0, 0.5)), strict=True)
    starts = {}
    found = register_series(phases, on_phase=lambda name, result: starts.update({name: result.settings}))
    assert {name: s.get("started_from") for name, s in starts.items()} == {
        "3": None, "0": None, "2": "3", "1": "2", "4": "3"
    }  # fmt: skip
    points, exhaled = breath.landmarks()
    targets = [field.map_points(exhaled, inverse=True) for field in fields]
    errors = [landmark_errors_mm(found.field(str(i)), points, targets[i]).mean() for i in range(5)]
    separate = landmark_errors_mm(slipwarp.register(phases[0], phases[2]).field, points, targets[2]).mean()
    assert max(errors) < 1 and errors[2] < separate + 0.1
    assert found.extremes == ("3", "0")
    lungs = breath.lungs.values > 0
    volume_ratio = int(lungs.sum()) / int((phantom.labels(4.0).values == 1).sum())
    assert 1 / (1 / (1 + found.ventilation.values[lungs])).mean() == pytest.approx(volume_ratio, abs=0.03)


def test_a_phase_that_its_neighbour_does_not_lead_to_gets_the_whole_method(phantom):
    shifts = (0, 0, 0), (30, 0, 0), (0, 45, 0)
    phases, settings = [moved(phantom, 5.0, shift) for shift in shifts], []
    found = register_series(phases, preset="fast", on_phase=lambda _, result: settings.extend(result.settings))
    assert "started_from" not in settings
    for name, shift in zip("012", shifts, strict=True):
        assert found.field(name).map_points([-60, 0, 40]) - [-60, 0, 40] == pytest.approx(shift, abs=1.5)


def test_popi_has_its_published_extremes_and_a_quarter_voxel_of_error(real_data):
    folder = real_data / "lung/popi"
    found = register_series(folder)
    assert len(found.phases) == 10 and "phase00_fine" in found.notes[0] and found.extremes == ("phase60", "phase10")
    points = {name: read_points(folder / f"{name}.csv") for name in found.phases}
    errors = [landmark_errors_mm(found.field(name), points["phase00"], points[name]) for name in list(points)[1:]]
    assert np.mean(errors) < 1.35


def test_ventilation_is_the_gain_from_exhale_to_inhale_whichever_phase_is_the_reference():
    lungs = ball(GRID, 0, 25)
    scan = Image(torch.where(lungs, -800.0, 0.0), GRID)
    scales = [np.diag([1, 1, scale, 1]) for scale in (1, 1.2, 0.8, 0.9)]
    found = known([scan] * 4, scales, Image(lungs.float(), GRID).axial())
    assert found.extremes == ("2", "1")
    assert found.lung_volumes_ml["1"] == pytest.approx(1.2 * 4 / 3 * np.pi * 2.5**3, rel=0.02)
    assert_close(found.ventilation.values, 0.5 * lungs, atol=1e-3, rtol=0)


def test_slip_at_the_pleura_is_not_taken_for_ventilation():
    lungs = Image(ball(GRID, 0, 25).float(), GRID).axial()
    found = known([Image(-800 * ball(GRID, 0, 25), GRID)] * 2, [np.eye(4)] * 2, lungs)
    slip = torch.tensor([[0.0, 0, 0], [6, 0, 0]]).view(2, 3, 1, 1, 1)
    found.motions["1"] = Motion(np.eye(4), slip, found.motions["0"].lattice)
    assert (found.field("1").jacobian_determinant() - 1).abs().max() > 1 and found.ventilation.values.abs().max() < 1e-4


def test_the_mid_position_is_the_mean_place_and_takes_no_air_from_beyond_a_phase():
    def ramp(shift):
        return Image(10 * (GRID.coordinates_mm()[2] - shift), GRID)

    found = known([ramp(shift) for shift in (0, 4, 14)], [translation(0, 0, shift) for shift in (0, 4, 14)])
    assert_close(found.mean_field.vectors_mm, constant_field((0, 0, 6), GRID).vectors_mm, atol=1e-4, rtol=0)
    assert_close(found.mid_position.values, ramp(6).values, atol=0.05, rtol=0)


def test_each_labels_union_covers_its_place_in_every_phase_and_nothing_else():
    other = Grid.regular((70, 70, 70), 1.5, (-40, -60, -50), rotation(0, 0, 10))
    labels = 3 * ball(other, (0, 0, -10), 9) + 300 * ball(other, (0, 0, 10), 7)
    scan, shifts = Image(torch.zeros(GRID.shape), GRID), [(0, 0, 0), (4, 0, 8), (0, 0, 16)]
    contours = read_contours(Image(labels.short(), other), {"0": scan}, "0")
    found = known([scan] * 3, [translation(*shift) for shift in shifts], contours=contours)
    large, small = (
        torch.stack([ball(GRID, np.add((0, 0, z), shift), radius) for shift in shifts]).any(0)
        for z, radius in ((-10, 9), (10, 7))
    )
    assert dice(found.union.values == 300, small) > 0.94 and dice(found.union.values == 3, large & ~small) > 0.94
    assert int(found.unions["3"].values.sum()) == pytest.approx(int(large.sum()), rel=0.05)


@given(st.integers(0, 999), st.floats(-1.2, 1.2))
def test_a_weighted_sum_of_motions_is_that_sum_of_their_fields(seed, weight):
    random = np.random.default_rng(seed)
    scan = Image(torch.zeros(5, 6, 7), Grid.regular((5, 6, 7), (3, 4, 5), 50, rotation(10, 20, 5))).axial()

    def motion():
        affine = np.eye(4) + np.pad(random.normal(0, 0.05, (3, 4)), [(0, 1), (0, 0)])
        return Motion(affine, torch.from_numpy(random.normal(0, 5, (1, 3, *scan.grid.shape))).float(), scan.grid)

    motions = motion(), motion()
    first, second, both = (m.field(scan, None).vectors_mm for m in (*motions, weighted_sum(motions, [1, weight])))
    assert_close(both, first + weight * second, atol=1e-3, rtol=0)


def test_dicom_phases_take_a_structure_set_only_on_the_phase_that_it_was_drawn_on(scans, tmp_path):
    grid = Grid.regular(scans[0].grid.shape[::-1], scans[0].grid.spacing_mm[::-1], scans[0].grid.origin_mm)
    for number, (scan, percent) in enumerate(zip(scans, (0, 30, 60), strict=True), start=1):
        tags = {"FrameOfReferenceUID": "1.2.3.1.2", "SeriesNumber": 9 - number, "SeriesDescription": f"{percent}%"}
        write_ct(tmp_path / "ct" / str(number), scan.resampled(grid), number, **tags)
    square = np.array([[-20, -20], [20, -20], [20, 20], [-20, 20]])
    heights = grid.to_world([[0, 0, k] for k in (20, 21, 22)])[:, 2]
    contours = [np.c_[square, np.full(4, z)] for z in heights]
    drawn = write_rtstruct(tmp_path / "rs.dcm", {"GTV": contours, "../node": contours[:1]}, 1, "1.2.3.3.3")
    with pytest.raises(InputError, match="drawn on phase 6, not 8; add --reference 6"):
        register_series(tmp_path / "ct", contour=drawn, **QUICK)
    register_series(tmp_path / "ct", tmp_path / "out", reference=6, contour=drawn, **QUICK | {"stop_after": "rigid"})
    slices = read_image(tmp_path / "out/union_1_GTV.nii.gz").values.any(0).any(0).nonzero().flatten()
    assert slices.tolist() == [18, 19, 20, 21, 22] and (tmp_path / "out/union_2_.._node.nii.gz").is_file()
    apply(tmp_path / "out/6", tmp_path / "out/union_1_GTV.nii.gz", tmp_path / "itv.dcm")
    (itv,) = read_structures(tmp_path / "itv.dcm").structures
    assert sorted(round(grid.to_index(c.points_mm[0])[2]) for c in itv.contours) == slices.tolist()


def test_a_published_datasets_phases_get_its_own_conversion(scans, tmp_path):
    for phase, scan in zip(("50", "00"), scans, strict=False):
        write_image(Image(scan.values.clamp(min=-1000) + 1024, scan.grid), tmp_path / f"{phase}-P.mhd")
    phases, _ = read_phases(tmp_path)
    assert list(phases) == ["00", "50"] and phases["50"].values.min() == -1000


def test_a_folders_averages_masks_and_other_scans_are_no_phases(scans, phantom, tmp_path):
    files = {"T10.nii": scans[1], "T5.mha": scans[0], "T20.nii.gz": scans[2], "T5_fine.nii": phantom.scan(6.0)}
    for name, scan in (files | dict.fromkeys(["CT_MIP.nii", "lung_mask.nii", "gtv.nii"], scans[0])).items():
        write_image(scan, tmp_path / name)
    phases, notes = read_phases(tmp_path, [tmp_path / "gtv.nii"])
    assert list(phases) == ["T5", "T10", "T20"]
    assert sorted(note.split()[2] for note in notes) == ["CT_MIP.nii:", "T5_fine.nii:", "lung_mask.nii:"]
    assert [choose_reference(list(phases), word) for word in (None, "t20", 10, "05", "20%")] == [
        "T5", "T20", "T10", "T5", "T20"
    ]  # fmt: skip


def test_a_failed_phase_ends_the_command_and_leaves_no_maps_of_an_earlier_run(scans, tmp_path):
    paths = [str(tmp_path / f"{index}.nii") for index in range(3)]
    for scan, path in zip(scans, paths, strict=True):
        write_image(scan, path)
    series(*paths, str(out := tmp_path / "out"), report="false", **QUICK)
    assert read_field(out / "mean_field.nii.gz").vectors_mm[2].mean() == pytest.approx(7, abs=0.5)
    write_image(Image(-1000 * ~ball(scans[0].grid, 0, 40), scans[0].grid), paths[1])
    with pytest.raises(InputError, match="no maps were written: in phase 1, "):
        series(*paths, str(out), report="false", model="lung", preset="refine", levels="[{spacing_mm: 14, steps: 3}]")
    assert record(out)["failure"] and not list(out.glob("*.nii.gz"))


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("in/a.nii", {}, "two or more phases are needed, and it holds 1"),
        ("in", {"reference": "c"}, "choose one of the phases a, b"),
        ("in", {"contour": "ct.nii"}, "ct.nii: it is neither a mask nor"),
        ("in", {"contour": "elsewhere.nii"}, "elsewhere.nii: it marks nothing within"),
        ("in", {"fixed_mask": "ct.nii"}, "no option fixed_mask"),
        ("in", {"presett": "fast"}, "Did you mean 'preset'"),
        ("in", {"out_dir": "in"}, "the maps would pass for phases"),
        ("in", {"out_dir": "ct.nii"}, "is a file"),
    ],
)
def test_bad_input_is_refused_before_any_work(source, options, cause, scans, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    for name in ("in/a.nii", "in/b.nii", "ct.nii"):
        write_image(scans[0], name)
    write_image(Image(ball(GRID, 0, 9), GRID.moved(translation(0, 0, 900))), "elsewhere.nii")
    before = set(tmp_path.rglob("*"))
    with pytest.raises(InputError, match=cause):
        series(source, **{"out_dir": "out"} | options)
    assert set(tmp_path.rglob("*")) == before
