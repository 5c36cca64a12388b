"""Sliding, masks, initial transforms, other modalities, and the inferer as MONAI calls it."""

from functools import partial

import numpy as np
import pytest
import torch
from monai.networks.blocks import Warp
from tests.grids import rotation
from torch.testing import assert_close

import slipwarp
from slipwarp.configuration import build_pipeline
from slipwarp.geometry import Field, Image
from slipwarp.losses import SlidingLoss
from slipwarp.metrics import compare_slip, landmark_errors_mm, organ_overlap
from slipwarp.synthesis import Phantom
from slipwarp.synthesis.phantom import ORGANS

NO_STAGES = {"coarse": None, "prediction": None, "refinement": None}


def error_mm(field, pair):
    return landmark_errors_mm(field, *pair.landmarks()).mean()


def test_the_slip_is_kept_with_no_gap_and_one_smooth_field_loses_it(phantom):
    pair = phantom.pair(2.0)
    sliding, smooth = (
        slipwarp.register(pair.fixed, pair.moving, **o).field for o in ({}, {"sliding": None, "preset": "fast"})
    )
    slip = compare_slip(sliding, pair.truth, pair.lungs)
    assert slip.kept >= 0.9 and slip.gap_mm < 0.3 and error_mm(sliding, pair) < 0.5
    assert compare_slip(smooth, pair.truth, pair.lungs).kept < 0.7 and error_mm(smooth, pair) < 1.2


def test_a_gap_costs_more_than_a_slip_and_a_slip_more_where_attached():
    loss, normal, one = SlidingLoss(gap=1, slip=0.1, stuck=0.5, smoothing_mm=1e-6), torch.eye(3)[:, :1], torch.ones(1)
    jumps = [(4 * normal, 0 * one), (4 * normal.roll(1), 0 * one), (4 * normal.roll(1), one)]
    assert [loss(jump, normal, one, attached).item() for jump, attached in jumps] == pytest.approx(
        [4.4, 0.4, 2.4], abs=1e-4
    )


@pytest.mark.parametrize("preset", ["network", "fast", "best", "refine"])
def test_thirty_millimetres_of_diaphragm_motion_are_followed(preset):
    pair = Phantom(seed=7, diaphragm_mm=30).pair(3.0)
    assert error_mm(slipwarp.register(pair.fixed, pair.moving, preset=preset).field, pair) < 1.2


def test_two_runs_give_identical_fields(breath):
    first, second = (slipwarp.register(breath.fixed, breath.moving).field.vectors_mm for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.parametrize("side", ["fixed", "moving"])
def test_what_lies_deep_in_an_excluded_lesion_changes_nothing(breath, side):
    scans, grid = {"fixed": breath.fixed, "moving": breath.moving}, breath.fixed.grid
    distance = (grid.coordinates_mm() - torch.tensor([-70.0, 10, 20]).view(3, 1, 1, 1)).norm(dim=0)
    mask = {f"{side}_mask": Image(distance > 30, grid)}
    lesion = {side: Image(scans[side].values.masked_fill(distance < 20, 300), grid)}
    clean, masked, unmasked = (
        slipwarp.register(**o).field.vectors_mm for o in (scans | mask, scans | lesion | mask, scans | lesion)
    )
    assert (masked - clean).norm(dim=0)[distance > 30].max() < 0.1
    assert (unmasked - clean).norm(dim=0)[distance > 30].max() > 1


def test_a_given_lung_mask_moves_the_sliding_surface(breath):
    one_lung = Image(breath.lungs.values * (breath.lungs.grid.coordinates_mm()[0] > 0), breath.lungs.grid)
    other_lung = Image(breath.lungs.values - one_lung.values, one_lung.grid)
    with_mask, without = (slipwarp.register(breath.fixed, breath.moving, lung_mask=m).field for m in (one_lung, None))
    kept = [compare_slip(field, breath.truth, other_lung).kept for field in (with_mask, without)]
    assert kept[0] < kept[1] - 0.1


def test_an_initial_transform_with_no_further_stage_is_exported_as_it_is(breath):
    pose = np.eye(4)
    pose[:3] = np.c_[rotation(3, 4, 5) * 1.02, (4, 5, -6)]
    for initial, expected in ((pose, Field.from_affine(pose, breath.fixed.grid)), (breath.truth, breath.truth)):
        field = slipwarp.register(breath.fixed, breath.moving, initial=initial, **NO_STAGES).field
        assert_close(field.vectors_mm, expected.vectors_mm, atol=1e-3, rtol=0)


def test_an_initial_transform_rescues_a_patient_who_lies_the_other_way_up(breath):
    turn = np.diag([-1.0, -1, 1, 1])
    result = slipwarp.register(breath.fixed, Image(breath.moving.values, breath.moving.grid.moved(turn)), initial=turn)
    fixed_points, moving_points = breath.landmarks()
    assert landmark_errors_mm(result.field, fixed_points, moving_points * [-1, -1, 1]).mean() < 1


def test_another_modality_is_pointed_to_refine_which_registers_it(breath):
    curve = np.interp(breath.moving.values, [-1000, -800, -100, 50, 200, 600], [0, 60, 900, 350, 600, 100])
    mr = Image(torch.from_numpy(curve).float(), breath.moving.grid, "mr.nii")
    with pytest.raises(slipwarp.InputError, match=r"mr\.nii.*--preset refine"):
        slipwarp.register(breath.fixed, mr)
    assert error_mm(slipwarp.register(breath.fixed, mr, preset="refine").field, breath) < 2.5


@pytest.mark.filterwarnings("ignore")
def test_as_a_monai_inferer_it_gives_a_field_for_monais_warp_with_gradients_off(breath):
    pipeline = build_pipeline("lung", "fast")
    inputs = torch.cat([breath.moving.to_meta_tensor(), breath.fixed.to_meta_tensor()])[None]
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        ddf = pipeline.inferer(inputs, pipeline.network)
    expected = pipeline(breath.fixed, breath.moving).warped.values
    assert_close(
        Warp()(inputs[:, :1], ddf)[0, 0, 8:-8, 4:-4, 4:-4].as_tensor(), expected[8:-8, 4:-4, 4:-4], atol=1, rtol=0
    )


def test_the_users_labels_guide_the_body_model():
    grid = Phantom.grid(4.0)
    first, second = Phantom(1), Phantom(2)
    # Organs that only the labels show.
    scans = [Image(torch.where(p.labels(grid).values > 1, -60, p.scan(grid).values), grid) for p in (first, second)]
    labels = {"fixed_labels": first.labels(grid), "moving_labels": second.labels(grid)}
    guided, alone = (slipwarp.register(*scans, "body", **given).field for given in (labels, {}))
    dice = [organ_overlap(field, *labels.values(), ORGANS)["dice_kidney"] for field in (guided, alone)]
    assert dice[0] > dice[1] + 5


@pytest.mark.parametrize("side", ["fixed_mask", "moving_mask"])
def test_a_mask_of_the_lungs_alone_aligns_them_and_reports_their_correlation(phantom, breath, side):
    lungs = breath.lungs if side == "fixed_mask" else Image(phantom.labels(4.0).values == 1, breath.lungs.grid)
    result = slipwarp.register(breath.fixed, breath.moving, **{side: lungs})
    assert error_mm(result.field, breath) < 1.5 and result.failure is None


def test_labels_in_memory_are_numbered_as_label_values_says(phantom, breath):
    labels = phantom.labels(4.0)
    values = {organ: 10 * (len(ORGANS) - index) for index, organ in enumerate(ORGANS)}
    renumbered = Image(torch.tensor([0, *values.values()])[labels.values.long()], labels.grid)
    options = {"preset": "refine", "stop_after": "translation", "label_values": values, "fixed_labels": renumbered}
    maps = slipwarp.register(breath.moving, breath.moving, **options).estimate.fixed.maps
    liver_ml = maps.values[ORGANS.index("liver")].sum() * maps.grid.spacing_mm.prod()
    assert float(liver_ml) == pytest.approx(int((labels.values == 2).sum()) * labels.grid.spacing_mm.prod(), rel=0.03)


@pytest.mark.parametrize("preset", ["best", "refine"])
def test_a_thin_slab_is_registered(phantom, preset):
    slab = phantom.scan(phantom.grid(3.0).reindexed((12, 80, 110), (55, 0, 0), (1 / 3, 1, 1)))
    assert slipwarp.register(slab, slab, preset=preset).field.vectors_mm.abs().max() < 0.5


@pytest.mark.parametrize(("seed", "diaphragm_mm"), [(0, 18), (2, 22), (3, 30), (4, -18)])
def test_the_wall_does_not_settle_one_rib_off(seed, diaphragm_mm):
    pair = Phantom(seed, diaphragm_mm).pair(2.8)
    elsewhere = np.eye(4)
    elsewhere[2, 3] = 137
    moving = Image(pair.moving.values, pair.moving.grid.moved(elsewhere))
    field = slipwarp.register(pair.fixed, moving, preset="network").field
    assert compare_slip(field, pair.truth, pair.lungs).kept > 0.9


def test_a_neighbours_motion_takes_the_place_of_coarse_alignment_and_the_network(breath):
    pipeline = build_pipeline("lung", "fast")
    estimate = partial(pipeline.inferer.estimate, breath.fixed, breath.moving, pipeline.network, device=pipeline.device)
    second = estimate(neighbour=estimate())
    assert list(second.blocks) == ["neighbour", "refinement"]
    assert landmark_errors_mm(second.field, *breath.landmarks()).mean() < 1
