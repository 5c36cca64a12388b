import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from slipwarp.geometry import Field
from slipwarp.geometry.resampling import values_at
from slipwarp.metrics import compare_slip
from slipwarp.synthesis import Breathing


@settings(max_examples=5)
@given(st.integers(0, 1000), st.floats(-25, 35))
def test_sliding_keeps_each_side_on_its_side_and_folds_neither(phantom, seed, diaphragm_mm):
    grid = phantom.grid(4.0)
    field = Breathing(phantom.cavity, np.random.RandomState(seed), diaphragm_mm, wall_mm=0).field(grid)
    depth = phantom.cavity.depth_mm(grid)
    points = grid.points_mm() + field.vectors_mm.movedim(0, -1).numpy()
    landed = torch.from_numpy(values_at(depth[None], grid, points)[..., 0])
    middle = torch.zeros(grid.shape, dtype=torch.bool)
    middle[12:50] = True
    # The chest's own narrowing, up to 5 % of its half depth, moves both sides.
    assert (landed[middle & (depth > 0)] > -8).all() and (landed[middle & (depth < 0)] < 8).all()
    assert (field.jacobian_determinant()[middle & (depth.abs() > 12)] > 0).float().mean() > 0.999


def test_the_true_field_pulls_exhale_onto_inhale(phantom):
    pair = phantom.pair(3.0, noise_hu=0)
    lungs = pair.lungs.values > 0
    before, after = (
        (scan.values - pair.fixed.values)[lungs].abs().mean() for scan in (pair.moving, pair.truth.warp(pair.moving))
    )
    assert after < 0.2 * before


def test_the_slip_measure_tells_a_kept_slip_from_a_halved_one(breath):
    halved = Field(breath.truth.vectors_mm / 2, breath.truth.grid)
    whole, half = (compare_slip(field, breath.truth, breath.lungs) for field in (breath.truth, halved))
    assert (whole.kept, whole.gap_mm, half.kept) == pytest.approx((1, 0, 0.5))
    assert whole.true_mm > 5
