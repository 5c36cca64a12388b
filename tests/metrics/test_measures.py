import numpy as np
import pytest
import torch
from tests.grids import constant_field, field_of

from slipwarp.geometry import Grid, Image
from slipwarp.metrics import jacobian_figures, landmark_errors_mm, organ_overlap

GRID = Grid.regular((20, 20, 20), (1, 1, 2.5))


def test_snapping_rounds_the_mapped_point_to_a_voxel():
    field, fixed, moving = constant_field((0.4, 0, 2.0), GRID), np.array([[5.0, 5, 5]]), np.array([[5.0, 5, 7.5]])
    assert landmark_errors_mm(field, fixed, moving) == pytest.approx(np.hypot(0.4, 0.5))
    assert landmark_errors_mm(field, fixed, moving, snap_to=GRID) == pytest.approx(0)


def test_overlap_of_shifted_boxes_skips_an_organ_that_one_map_lacks():
    fixed, moving = torch.zeros(2, 20, 20, 20, dtype=torch.uint8)
    fixed[4:14, 4:14, 4:14], moving[4:14, 4:14, 6:16], fixed[0, 0, 0] = 1, 1, 2
    figures = organ_overlap(constant_field((0, 0, 0), GRID), Image(fixed, GRID), Image(moving, GRID), ["a", "b"], True)
    assert figures == pytest.approx({"dice_a": 80, "hd95_a_mm": 5})


def test_folding_is_counted_in_the_body_only():
    mirrored_beyond_10 = field_of(lambda p: -2 * np.maximum(p - 10, 0) * [1, 0, 0], GRID)
    body = Image((GRID.coordinates_mm()[0] >= 5).float(), GRID).axial()
    figures = jacobian_figures(mirrored_beyond_10, Image(torch.zeros(GRID.shape), GRID), body, None)
    assert figures["folding_pct"] == pytest.approx(100 * 10 / 15)
