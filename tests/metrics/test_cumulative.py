import math

import pytest
import torch
from monai.data import MetaTensor, decollate_batch, list_data_collate
from monai.metrics import DiceMetric
from monai.networks.utils import one_hot
from torch.testing import assert_close

from slipwarp.metrics import (
    FoldingMetric,
    LandmarkErrorMetric,
    OrganOverlapMetric,
    PatternCorrelationMetric,
    SlipMetric,
)


def shift(shape, voxels):
    ddf = torch.zeros(len(shape), *shape)
    ddf[0] = voxels
    return ddf


def spaced(values, first_mm):
    return MetaTensor(values, torch.diag(torch.tensor([first_mm, 1.0, 1.0, 1.0])))


@pytest.mark.parametrize("shape", [(8, 7), (8, 7, 6)])
@pytest.mark.parametrize("listed", [False, True])
def test_landmark_error_is_in_each_samples_own_millimetres_and_skips_padding(shape, listed):
    ddf = list_data_collate([spaced(shift(shape, 1), step) for step in (2.0, 5.0, 1.0)])
    points = 1 + 3 * torch.rand(3, 1, 4, len(shape)).repeat(1, 2, 1, 1)
    points[:, 0, :, 0] += 3
    points[1, :, 2:] = points[2] = math.nan
    metric = LandmarkErrorMetric(get_not_nans=True)
    errors = metric(decollate_batch(ddf), list(points)) if listed else metric(ddf, points)
    assert_close(errors, torch.tensor([[4], [10], [math.nan]]), equal_nan=True)
    assert [value.item() for value in metric.aggregate()] == pytest.approx([7, 2])


@pytest.mark.parametrize("shape", [(8, 7), (8, 7, 6)])
def test_folding_is_the_share_of_the_mask_that_is_mirrored(shape):
    ddf, mask = torch.zeros(1, len(shape), *shape), torch.zeros(1, 1, *shape)
    ddf[0, 0, 3:5] = mask[0, 0, 1:6] = 1
    ddf[0, 0] *= 2
    assert FoldingMetric()(ddf).item() == 100 / 8 and FoldingMetric()(ddf, mask.roll(1, 2)).item() == 20


@pytest.mark.parametrize("shape", [(8, 7), (8, 7, 6)])
def test_overlap_is_monais_dice_after_warping_and_nan_for_a_missing_organ(shape):
    labels = torch.randint(3, (2, 2, *shape), generator=torch.Generator().manual_seed(0))
    labels[:, 0, 0] = 0
    metric = OrganOverlapMetric(3, "mean_batch")
    found = metric(torch.stack([shift(shape, 1)] * 2), labels)
    expected = DiceMetric(False)(one_hot(labels[:, :1].roll(-1, 2), 4), one_hot(labels[:, 1:], 4))
    assert_close(found, expected, equal_nan=True)
    assert_close(metric.aggregate()[:2], expected.mean(0)[:2])


def test_the_true_field_correlates_best_and_keeps_all_slip(breath):
    affine, truth = breath.fixed.to_meta_tensor().affine, breath.truth.ddf_voxels()
    ddf = MetaTensor(torch.stack([truth, truth / 2]), affine)
    scans, known = (
        torch.stack([breath.moving.values, breath.fixed.values]),
        torch.cat([truth, breath.lungs.values[None]]),
    )
    whole, half = PatternCorrelationMetric()(ddf, torch.stack([scans] * 2))
    assert whole > 0.8 > half
    assert_close(SlipMetric()(ddf, torch.stack([known] * 2)), torch.tensor([[1], [0.5]]))


@pytest.mark.parametrize("y", [None, torch.zeros(1, 1, 4, 4, 4), torch.zeros(2, 2, 4, 4, 4)])
@pytest.mark.parametrize("metric", [LandmarkErrorMetric(), OrganOverlapMetric(1), SlipMetric()], ids=str)
def test_ground_truth_of_the_wrong_shape_is_refused(metric, y):
    with pytest.raises(ValueError, match="needs y of shape"):
        metric(torch.zeros(1, 3, 4, 4, 4), y)
