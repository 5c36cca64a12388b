"""What real patients and scanners add to a scan leaves the registration as good as the clean one."""

import numpy as np
import pytest
import torch
from tests.grids import image_of, texture

import slipwarp
from slipwarp.anatomy import body_and_lungs, in_hounsfield, is_chest_scan, why_not_hounsfield
from slipwarp.data import read_image
from slipwarp.geometry import Image
from slipwarp.metrics import landmark_errors_mm
from slipwarp.synthesis import Phantom

GRID = Phantom.grid(4.0).reindexed((75, 90, 130), (0, -15, -24))
LEFT, BACK, UP = GRID.coordinates_mm()
RADIUS = torch.hypot(LEFT, BACK)


@pytest.fixture(scope="module")
def pair(phantom):
    return phantom.pair(GRID)


@pytest.fixture(scope="module")
def lungs(phantom):
    """Of the moving scan."""
    return phantom.labels(GRID).values == 1


@pytest.fixture(scope="module")
def clean(pair):
    return slipwarp.register(pair.fixed, pair.moving, preset="fast").field


def painted(scan, where, hu):
    return Image(torch.where(where, hu, scan.values), scan.grid)


def on_couch(scan, side=1):
    """A hollow shell under a cushion, both of which touch the patient."""
    below, free = side * BACK, (scan.values < -900) & ((LEFT / 140) ** 2 + (BACK / 100) ** 2 > 1)
    scan = painted(scan, free & (below > 60), -935.0)
    scan = painted(scan, free & (below > 112) & (below < 150) & (LEFT.abs() < 220), 150.0)
    return painted(scan, (below > 118) & (below < 145) & (LEFT.abs() < 215), -980.0)


def with_arms(scan):
    distance = torch.hypot(LEFT.abs() - 185, BACK - 30)
    return painted(painted(scan, (distance < 45) & (scan.values < -200), 40.0), distance < 12, 900.0)


def with_metal(scan):
    distance, level = torch.hypot(LEFT - 15, BACK - 75), UP.abs() < 20
    streaks = level * 9000 * torch.sin(11 * torch.atan2(LEFT - 15, BACK - 75)) / (distance + 10)
    return painted(Image(scan.values + streaks, GRID), level & (distance < 7), 30000.0)


def right_half(scan):
    return scan.cropped(np.s_[:, :, :65])


def assert_as_good_as(clean, result, pair, seen=lambda points: np.ones(len(points), bool)):
    fixed_points, moving_points = pair.landmarks()
    errors = [landmark_errors_mm(f, fixed_points, moving_points)[seen(fixed_points)] for f in (result.field, clean)]
    assert result.settings["model"] == "lung" and result.failure is None
    assert errors[0].mean() < errors[1].mean() + 0.25


@pytest.mark.parametrize(
    "fixed, moving",
    [
        (lambda scan: painted(scan, RADIUS > 175, -3024.0), lambda scan: painted(scan, RADIUS > 140, -2000.0)),
        (with_metal, with_metal),
        (lambda scan: with_arms(on_couch(scan)), on_couch),
        (on_couch, lambda scan: on_couch(scan, -1)),
    ],
    ids=["padding", "metal", "arms down and up", "supine and prone"],
)
def test_what_lies_around_the_lungs_changes_little(pair, clean, fixed, moving):
    assert_as_good_as(clean, slipwarp.register(fixed(pair.fixed), moving(pair.moving), preset="fast"), pair)


def test_one_lung_is_found_in_the_whole_chest(pair, clean):
    result = slipwarp.register(right_half(pair.fixed), pair.moving, preset="fast")
    assert_as_good_as(clean, result, pair, lambda points: points[:, 0] < -20)


def test_a_round_view_that_cuts_through_the_lungs_is_found_in_the_whole_chest(pair, clean):
    result = slipwarp.register(painted(pair.fixed, RADIUS > 105, -3024.0), pair.moving, preset="fast")
    assert_as_good_as(clean, result, pair, lambda points: np.hypot(*points.T[:2]) < 90)


def test_an_effusion_in_one_scan_leaves_the_rest_of_the_lungs_aligned(pair, clean):
    fixed = painted(pair.fixed, (pair.lungs.values > 0) & (BACK > 40) & (LEFT < 0), 10.0)
    result = slipwarp.register(fixed, pair.moving, preset="fast")
    assert_as_good_as(clean, result, pair, lambda points: (points[:, 1] < 25) | (points[:, 0] > 0))


def test_a_tumour_on_the_wall_slides_with_its_lung(pair, clean, lungs):
    tumour = lungs & (torch.hypot(torch.hypot(LEFT + 110, BACK), UP - 10) < 26)
    moved = pair.truth.warp(Image(tumour, GRID), "labels").values & (pair.lungs.values > 0)
    fixed, moving = painted(pair.fixed, moved, 35.0), painted(pair.moving, tumour, 35.0)
    assert body_and_lungs(fixed)[1][moved].float().mean() > 0.8
    result = slipwarp.register(fixed, moving, preset="fast")
    assert_as_good_as(clean, result, pair)
    assert (result.field.vectors_mm - pair.truth.vectors_mm).norm(dim=0)[moved].median() < 1.5


def test_a_tumour_within_the_lung_is_part_of_it(pair):
    tumour = torch.hypot(torch.hypot(LEFT + 70, BACK), UP - 30) < 18
    assert body_and_lungs(painted(pair.fixed, tumour, 35.0))[1][tumour].all()


def test_neither_a_cushion_nor_the_air_between_arm_and_couch_is_part_of_the_patient(pair):
    body, lungs = body_and_lungs(on_couch(pair.fixed))
    assert not body[BACK > 125].any() and body[(BACK > 60) & (LEFT.abs() > 160)].sum() == 0
    pocket = torch.hypot(LEFT - 185, BACK)
    _, found = body_and_lungs(painted(painted(pair.fixed, pocket < 55, 40.0), pocket < 35, -1000.0))
    assert not found[LEFT > 140].any() and found.sum() == pytest.approx(int(lungs.sum()), rel=0.02)


@pytest.mark.parametrize("padding", [-1024.0, -2000.0, -3024.0])
def test_an_offset_of_1024_is_recognised_whatever_the_padding(pair, padding):
    scan = painted(pair.fixed, RADIUS > 175, padding)
    stored = Image(scan.values + 1024, GRID)
    assert "1024" in why_not_hounsfield(stored.values) and is_chest_scan(stored)
    torch.testing.assert_close(in_hounsfield(stored).values, scan.values, atol=1e-3, rtol=0)
    assert in_hounsfield(scan) is scan


def as_mr(scan):
    curve = np.interp(scan.values, [-1000, -800, -100, 50, 200, 600], [0, 60, 900, 350, 600, 100])
    return Image(torch.from_numpy(curve).float() * (1 + 0.2 * torch.sin(LEFT / 90)), GRID, "mr.nii")


def test_mr_is_taken_for_ct_at_no_scale_nor_with_negative_ringing(pair):
    values = as_mr(pair.moving).values
    for gain in np.geomspace(0.1, 10, 40):
        mr = Image(values * gain, GRID)
        assert why_not_hounsfield(mr.values) and in_hounsfield(mr) is mr
    assert why_not_hounsfield(values + image_of(texture, GRID).values / 20)


def test_pet_is_pointed_to_refine_which_aligns_it_with_the_ct(pair):
    uptake = np.interp(pair.moving.values, [-1000, -800, -100, 60, 200], [0, 900, 1500, 4500, 3000])
    shift = np.eye(4)
    shift[:3, 3] = 20, -30, 150
    pet = Image(torch.from_numpy(uptake).float(), GRID.moved(shift), "pet.nii").coarsened(6.0)
    with pytest.raises(slipwarp.InputError, match=r"pet\.nii.*--preset refine"):
        slipwarp.register(pair.fixed, pet)
    fixed_points, moving_points = pair.landmarks()
    field = slipwarp.register(pair.fixed, pet, preset="refine").field
    assert landmark_errors_mm(field, fixed_points, moving_points + shift[:3, 3]).mean() < 4


def test_a_real_tumour_on_the_wall_counts_as_lung_and_a_real_cushion_not_as_body(real_data):
    scan = read_image(real_data / "lung/creatis/inhale.nii.gz").axial().coarsened(3.0)
    body, lungs = body_and_lungs(scan)
    litres = scan.grid.spacing_mm.prod() / 1e6
    assert (body & ~lungs & (scan.values < -850)).sum() * litres < 0.5
    assert 0.015 < (lungs & (scan.values > 0)).sum() * litres < 0.06
