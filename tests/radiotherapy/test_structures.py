from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon
from pydicom.data import get_testdata_file
from tests.dicom_objects import contours_in, needs, run, validator_errors, write_ct, write_rtstruct
from tests.grids import centred, field_of, image_of, rotation, texture, waves

from slipwarp.data import read_image, write_field, write_image
from slipwarp.errors import InputError
from slipwarp.geometry import Image
from slipwarp.radiotherapy import Route, carry_files, involves_radiotherapy
from slipwarp.radiotherapy.distances import signed_distance
from slipwarp.radiotherapy.tracing import outlines


def circle(radius, z, x=0.0, y=0.0):
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
    return np.c_[x + radius * np.cos(angles), y + radius * np.sin(angles), np.full(90, z)]


def ball(radius):
    return [circle(np.sqrt(radius**2 - z**2), z) for z in range(-28, 30, 2) if abs(z) < radius]


def keyhole(outer, inner):
    return np.r_[outer, outer[:1], inner[:1], inner[::-1]]


def areas(contours):
    """On each plane."""
    found = {}
    for _, (x, y, z) in ((kind, points.T) for kind, points in contours):
        found[round(z[0], 3)] = found.get(round(z[0], 3), 0) + abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2
    return found


LEVELS = range(-10, 11, 2)
ANATOMY = {
    "Tumör": ball(15),
    "ring": [circle(radius, z) for z in LEVELS for radius in (8, 20, 3)],
    "keyhole": [keyhole(circle(20, z), circle(8, z)) for z in LEVELS],
    "lungs": [circle(9, z, x) for z in LEVELS for x in (-14, 14)],
    "iso": [("POINT", np.array([[3.0, 4, 5]]))],
    "needle": [("OPEN_PLANAR", np.array([[0.0, 0, 4], [5, 5, 4], [9, 5, 4]]))],
    "unused": [],
}


def carried(route, folder, structures, **options):
    notes = carry_files(route, [write_rtstruct(folder / "RS", structures, 1, **options)], folder / "out.dcm")
    return contours_in(folder / "out.dcm"), " ".join(notes)


@pytest.fixture(scope="module")
def deformed(route, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deformed")
    assert carried(route(waves), folder, ANATOMY)[1] == ""
    return folder


def test_a_deformed_ball_pulls_from_the_balls_surface(deformed):
    points = np.concatenate([points for _, points in contours_in(deformed / "out.dcm")["Tumör"]])
    pulled = points + waves(points)
    misses = np.abs(np.linalg.norm(pulled, axis=1) - 15)
    assert misses[np.abs(pulled[:, 2]) < 14].mean() < 0.06 and misses.max() < 1


def test_points_and_lines_move_and_empty_structures_stay(deformed):
    found = contours_in(deformed / "out.dcm")
    assert list(found) == list(ANATOMY) and found["unused"] == []
    for name, kind in {"iso": "POINT", "needle": "OPEN_NONPLANAR"}.items():
        assert found[name][0][0] == kind
        np.testing.assert_allclose(found[name][0][1] + waves(found[name][0][1]), ANATOMY[name][0][1], atol=0.05)


def test_the_new_set_belongs_to_the_destination_and_is_not_approved(deformed, scans):
    new, old = (pydicom.dcmread(deformed / name) for name in ("out.dcm", "RS"))
    assert (new.PatientName, new.StudyInstanceUID, new.ApprovalStatus) == ("Müller^Jörg", "1.2.3.2.1", "UNAPPROVED")
    assert new.SOPInstanceUID != old.SOPInstanceUID and new.SeriesInstanceUID != old.SeriesInstanceUID
    assert {roi.ReferencedFrameOfReferenceUID for roi in new.StructureSetROISequence} == {"1.2.3.2.2"}
    assert not any("ROIVolume" in roi for roi in new.StructureSetROISequence)
    assert new.RTROIObservationsSequence[0].RTROIInterpretedType == "ORGAN"
    assert new.ROIContourSequence[1].ROIDisplayColor == [2, 2, 3]
    heights = {ct.SOPInstanceUID: ct.ImagePositionPatient[2] for ct in map(pydicom.dcmread, scans[1].iterdir())}
    for contour in new.ROIContourSequence[0].ContourSequence:
        assert set(contour.ContourData[2::3]) == {heights[contour.ContourImageSequence[0].ReferencedSOPInstanceUID]}


@needs("dciodvfy")
def test_dciodvfy_finds_no_error_in_a_structure_set(deformed):
    assert validator_errors(deformed / "out.dcm") == []


@needs("plastimatch")
def test_plastimatch_fills_and_warps_the_same_voxels(deformed, route, scans):
    way = route(waves)
    write_field(way.field, deformed / "field.mha")
    carry_files(way, [deformed / "RS"], deformed / "masks")
    for name, files, scan, xor in [("theirs", "RS", 0, ["--xor-contours"]), ("ours", "out.dcm", 1, [])]:
        options = "--referenced-ct", scans[scan], "--output-prefix", deformed / name, "--prefix-format", "mha"
        run("plastimatch", "convert", "--input", deformed / files, *options, *xor)
    for number, name in enumerate(["ring", "keyhole", "lungs"], 2):
        options = "--xf", deformed / "field.mha", "--interpolation", "nn", "--output-img", deformed / "warped.mha"
        run("plastimatch", "warp", "--input", deformed / "theirs" / f"{name}.mha", *options)
        files = f"masks/{number}_{name}.nii.gz", f"ours/{name}.mha", "warped.mha"
        mask, refilled, warped = (read_image(deformed / file).values > 0 for file in files)
        dice = [2 * (refilled & other).sum() / (refilled.sum() + other.sum()) for other in (mask, warped)]
        assert dice[0] > 0.995 and dice[1] > 0.96


@pytest.mark.parametrize(
    "contours, area",
    [
        ([circle(20, 0), circle(8, 0)], 20**2 - 8**2),
        ([circle(3, 0), circle(20, 0), circle(8, 0)[::-1]], 20**2 - 8**2 + 3**2),
        ([keyhole(circle(20, 0), circle(8, 0))], 20**2 - 8**2),
        ([circle(20, 0), circle(4, 0, 9), circle(4, 0, -9), circle(3, 0, 0, 9)], 20**2 - 2 * 4**2 - 3**2),
        ([circle(9, 0), circle(9, 0)], 9**2),
        ([circle(9, 0), circle(9, 0, 9)], 2 * 81 - 81 * 0.391),
        ([("CLOSEDPLANAR_XOR", circle(9, 0, x)) for x in (0, 9)], 2 * 81 - 2 * 81 * 0.391),
        ([circle(0.8, 0), circle(5, 0)[:2]], 0.8**2),
    ],
    ids=["hole", "island", "keyhole", "holes", "repeated", "crossing", "xor", "tiny"],
)
def test_a_shift_keeps_a_slices_area(route, tmp_path, contours, area):
    found, _ = carried(route((1.3, -2.1, 4)), tmp_path, {"a": contours})
    assert areas(found["a"]) == {-4: pytest.approx(np.pi * area, rel=0.003, abs=0.1)}


@pytest.mark.parametrize("shift", [0, 0.6, 1, -1])
def test_gaps_and_volume_survive_a_shift_between_slices(route, tmp_path, shift):
    found, _ = carried(route((0, 0, shift)), tmp_path, {"a": [circle(6, z) for z in (-8, -6, -2, 2, 6, 8, 10)]})
    planes = areas(found["a"])
    assert np.diff(sorted(planes)).tolist() == [2, 4, 4, 4, 2, 2]
    assert sum(planes.values()) == pytest.approx(7 * np.pi * 36, rel=0.005)


def test_contours_from_a_scan_with_thicker_slices_stay_solid(route, tmp_path):
    found, notes = carried(route(), tmp_path, {"a": [circle(6, z) for z in (-5, 0, 5)]}, series="1.2.3.9")
    assert sorted(areas(found["a"])) == list(range(-6, 7, 2)) and notes == ""


def test_a_structure_across_a_sliding_surface_parts_there(route, tmp_path):
    slide = route(lambda points: np.where(points[..., :1] > 0, [0, 0, 8], [0, 0, -8]))
    found, _ = carried(slide, tmp_path, {"a": [circle(10, z) for z in (-2, 0, 2)]})
    halves = {z: pytest.approx(np.pi * 50, rel=0.15) for z in (-10, -8, -6, 6, 8, 10)}
    assert {z: area for z, area in areas(found["a"]).items() if area > 20} == halves


def test_a_structure_between_thick_slices_is_kept_and_one_beyond_the_scan_is_named(route, tmp_path):
    thick = write_ct(tmp_path / "ct", image_of(texture, centred((30, 30, 4), (1, 1, 6), (0, 0, 0))), 2)
    structures = {"clip": [circle(2, 6, 3)], "far": [circle(3, 26)], "wide": [circle(17, 4)]}
    found, notes = carried(route((0, 0, 0.5), end=thick), tmp_path, structures)
    assert areas(found["clip"]) == {3: pytest.approx(4 * np.pi, rel=0.02)} and found["far"] == []
    assert notes == "Partly beyond the destination scan: 'wide'. Empty on the destination scan: 'far'."


def test_oblique_contours_reach_the_true_planes_of_an_uneven_prone_scan(route, tmp_path):
    grid = centred((40, 40, 24), (1, 1, 2), (0, 0, 0), rotation(12, 0, 180))
    uneven = write_ct(tmp_path / "ct", image_of(texture, grid), 2, [*range(12), *range(13, 24, 2)])
    found, _ = carried(route((1, 2, 3), end=uneven), tmp_path, {"a": [c @ rotation(25, -15, 0) for c in ball(15)]})
    points = np.concatenate([points for _, points in found["a"]])
    assert np.median(np.abs(np.linalg.norm(points + np.array([1, 2, 3]), axis=1) - 15)) < 0.06
    assert set(grid.to_index(points)[:, 2].round(3)) - {2} == {*range(3, 12), 13, 15, 17}


def test_masks_and_label_maps_hold_the_voxels_within(route, tmp_path):
    source = write_rtstruct(tmp_path / "RS", {"core": ball(5), "../PTV 60/30": ball(15), **ANATOMY}, 1)
    way = route((1, 2, 4))
    assert "'iso', 'needle'" in carry_files(way, [source], tmp_path / "masks")[0]
    mask = read_image(tmp_path / "masks" / "2_PTV_60_30.nii.gz")
    radius = torch.from_numpy(np.linalg.norm(mask.grid.points_mm() + np.array([1, 2, 4]), axis=-1))
    assert torch.equal(mask.values.bool()[(radius - 15).abs() > 0.03], (radius < 15)[(radius - 15).abs() > 0.03])
    write_rtstruct(source, {"core": ball(5), "shell": ball(15)}, 1)
    assert "1 'core', 2 'shell'" in carry_files(way, [source], tmp_path / "labels.nii.gz")[0]
    labels = read_image(tmp_path / "labels.nii.gz").values
    assert [labels[(radius > a) & (radius < b)].unique().tolist() for a, b in [(0, 4.9), (5.1, 14.9)]] == [[1], [2]]


@pytest.mark.parametrize("kind", [torch.uint8, torch.int16, torch.float32])
def test_a_label_map_becomes_structures(route, tmp_path, kind):
    grid = centred((40, 40, 20), (1, 1, 2), (0, 0, 1), np.diag([-1, 1, -1]))
    labels = image_of(lambda p: 7.0 * (np.abs(p).max(-1) < 9.2) + (p[..., 0] > 15), grid)
    write_image(Image(labels.values.to(kind), grid), tmp_path / "l.nii.gz")
    named = nib.load(tmp_path / "l.nii.gz")
    table = b'<CaretExtension><Label Key="7">liver</Label></CaretExtension>'
    named.header.extensions.append(nib.nifti1.Nifti1Extension(0, table))
    nib.save(named, tmp_path / "l.nii.gz")
    assert involves_radiotherapy([tmp_path / "l.nii.gz"], tmp_path / "out.dcm")
    carry_files(route((0, 0, 2)), [tmp_path / "l.nii.gz"], tmp_path / "out.dcm")
    found = contours_in(tmp_path / "out.dcm")
    assert list(found) == ["Label 1", "liver"]
    assert areas(found["liver"]) == {z: pytest.approx(18**2, rel=0.01) for z in range(-10, 7, 2)}
    write_image(image_of(texture, grid), tmp_path / "l.nii.gz")
    with pytest.raises(InputError, match="only a label map"):
        carry_files(route(), [tmp_path / "l.nii.gz"], tmp_path / "out.dcm")


def test_a_planning_systems_file_without_preamble_goes_between_scans_that_are_not_dicom(tmp_path):
    """pydicom's sample: three rectangles 10 mm apart, and two isocentres."""
    field = field_of(lambda _: np.array([5, 0, 0]), centred((50, 40, 60), (10, 10, 5), (0, 0, -97.5)))
    way = Route(lambda: field, lambda points: points - [5, 0, 0], {}, {})
    notes = carry_files(way, [Path(get_testdata_file("rtstruct.dcm"))], tmp_path / "out.dcm")
    found, dataset = contours_in(tmp_path / "out.dcm"), pydicom.dcmread(tmp_path / "out.dcm")
    assert sum(areas(found["patient"]).values()) * 5 == pytest.approx(400 * 300 * 30, rel=0.001)
    assert found["Isocenter 1"][0][1].tolist() == [[-5, 0, 0]] and "unchecked" in notes[0]
    assert dataset.RTROIObservationsSequence[0].ROIPhysicalPropertiesSequence[0].ROIPhysicalPropertyValue == 1
    assert dataset.PatientID == "tPhantom30sep" and not dataset.FrameOfReferenceUID.endswith("2010020400001.2")


@given(st.integers(0, 10**6))
def test_filling_an_outline_gives_back_its_pixels_however_the_holes_nest(seed):
    depths = np.pad(np.random.default_rng(seed).choice([-1.0, 1.0], (14, 12), p=[0.3, 0.7]), 3, constant_values=-1)
    contours = outlines(depths)
    assert np.array_equal(signed_distance(contours, depths.shape, 2.0, False) > 0, depths > 0)
    centres = np.indices(depths.shape).reshape(2, -1).T + 0.01 * np.array([1, 2])
    theirs = np.any([Polygon(contour).contains_points(centres) for contour in contours], axis=0)
    assert np.array_equal(theirs.reshape(depths.shape), depths > 0)


@pytest.mark.parametrize(
    "structures, options, cause",
    [
        ({"a": ball(5)}, {"scan": 3}, r"frame of reference is 1\.2\.3\.3\.2, and that of .*ct1 is 1\.2\.3\.1\.2"),
        ({"a": ball(5)}, {"scan": 2, "series": "1.2.9"}, "frame of reference it already lies on .*--inverse"),
        ({"a": ball(5)}, {"series": "1.2.3.2.3"}, "series it already lies on .*--inverse"),
        ({"a": [circle(5, 900)]}, {}, "outside the registered scans"),
        ({"a": [circle(5, 0), circle(5, 0)[:, ::-1]]}, {}, "in 'a', .* parallel planes"),
        ({"a": [circle(5, 0) * [1, 1e6, 1]]}, {}, "'a' is cut short or damaged"),
        ({"a": []}, {}, "no contours"),
    ],
)
def test_a_set_that_does_not_fit_is_refused(route, tmp_path, structures, options, cause):
    source = write_rtstruct(tmp_path / "RS", structures, **({"scan": 1} | options))
    with pytest.raises(InputError, match=f"{source}.*{cause}"):
        carry_files(route(), [source], tmp_path / "out.dcm")
    assert list(tmp_path.iterdir()) == [source]


def test_a_file_cut_short_is_refused(route, tmp_path):
    whole = write_rtstruct(tmp_path / "RS", {"a": ball(5), "b": ball(7)}, 1).read_bytes()
    way = route()
    for size in range(600, len(whole) - 200, 3001):
        (tmp_path / "RS").write_bytes(whole[:size])
        with pytest.raises(InputError, match="RS"):
            carry_files(way, [tmp_path / "RS"], tmp_path / "out.dcm")


def test_no_input_or_slice_is_overwritten(route, scans, tmp_path):
    source = write_rtstruct(tmp_path / "RS.dcm", {"a": ball(5)}, 1)
    for output, cause in [
        (source, "inputs"),
        (scans[1] / "CT0.dcm", "DICOM CT file"),
        (scans[0] / "CT0.dcm", "DICOM CT file"),
    ]:
        with pytest.raises(InputError, match=cause):
            carry_files(route(), [source], output)
