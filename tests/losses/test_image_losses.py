import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai import losses as monai
from monai.data import MetaTensor
from pytest import approx
from scipy.interpolate import BSpline
from torch.testing import assert_close

from slipwarp.losses import DiceLoss, LocalCorrelationLoss, MutualInformationLoss

RANGES = {
    "gaussian": (lambda **o: LocalCorrelationLoss(**o), 0, 2),
    "strided": (lambda **o: LocalCorrelationLoss(stride=2, **o), 0, 2),
    "window 3": (lambda **o: LocalCorrelationLoss(window=3, squared=True, **o), 0, 1),
    "window 21": (lambda **o: LocalCorrelationLoss(window=21, squared=True, **o), 0, 1),
    "information": (MutualInformationLoss, -math.log(32), 0),
    "dice": (DiceLoss, 0, 1),
}
every_loss = pytest.mark.parametrize("name", RANGES)


def pair(shape=(1, 1, 7, 6, 5), seed=0):
    a, b = torch.rand(2, *shape, generator=torch.Generator().manual_seed(seed))
    return a, (a + b) / 2


def hard_case(name):
    a, b = (torch.full((1, 1, 14, 13, 12), -1000.0) for _ in range(2))
    if name == "constant":
        return a, b + 1040, None
    inner = pair((6, 6, 6))
    a[..., 3:9, 3:9, 3:9], b[..., 4:10, 3:9, 3:9] = (2000 * inner[0]).round() - 500, (2000 * inner[1]).round() - 500
    if name == "noisy air":
        a, b = (image + (30 * noise).round() for image, noise in zip((a, b), pair(a.shape), strict=True))
    return (0 * a - 1024 if name == "one constant" else a), b, (0 * a if name == "empty mask" else None)


def correlation_by_window(a, b, mask, weight, squared):
    """Equation 2, with each window weighted by how much of the mask it holds."""
    points, (a, b, mask) = np.argwhere(np.ones(a.shape[2:])), (t.double().numpy().ravel() for t in (a, b, mask))
    windows = [w for point in points if (w := weight(points - point) * mask).any()]
    covariances = np.array([np.cov(a, b, aweights=w, ddof=0) + 1e-6 for w in windows])
    rho = covariances[:, 0, 1] / np.sqrt(covariances[:, 0, 0] * covariances[:, 1, 1])
    return 1 - np.average(rho**2 if squared else rho, weights=[w.sum() for w in windows])


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    "options, weight",
    [
        ({"window": 3, "squared": True}, lambda d: (abs(d) <= 1).all(1)),
        ({"window": 5, "spacing_mm": (1, 2, 0.5)}, lambda d: (abs(d) <= [2, 1, 4]).all(1)),
        ({"sigma": 1.5}, lambda d: np.exp(-(d**2).sum(1) / 4.5) * (abs(d) <= 4).all(1)),
    ],
)
def test_correlation_equals_its_equation_window_by_window(options, weight, masked):
    a, b = pair()
    mask = pair(seed=1)[0] * (torch.arange(5) > 1) if masked else torch.ones_like(a)
    expected = correlation_by_window(a, b, mask, weight, options.get("squared"))
    assert LocalCorrelationLoss(**options)(a, b, mask if masked else None).item() == approx(expected, abs=1e-4)


def test_squared_correlation_matches_monai_where_the_border_does_not_count():
    a, b = pair((1, 1, 5, 5, 5))
    whole = monai.LocalNormalizedCrossCorrelationLoss(kernel_size=5, reduction="none")(a, b)[0, 0, 2, 2, 2]
    assert LocalCorrelationLoss(window=21, squared=True)(a, b).item() == approx(1 + whole.item(), abs=1e-4)


@given(st.floats(0.5, 1000), st.floats(-1, 1), st.booleans())
def test_correlation_ignores_gain_and_offset_but_not_inversion(gain, offset, squared):
    (a, _), loss = pair(), LocalCorrelationLoss(squared=squared)
    assert loss(a, gain * (a + offset)).item() == approx(0, abs=1e-3)
    assert loss(a, -gain * (a + offset)).item() == approx(0 if squared else 2, abs=1e-3)


def test_correlation_takes_spacing_from_the_call_the_constructor_or_either_meta_tensor():
    (a, b), spacing, affine = pair(), (1, 2, 0.5), torch.diag(torch.tensor([1, -2, 0.5, 1]))
    expected = LocalCorrelationLoss(spacing_mm=spacing)(a, b)
    assert abs(LocalCorrelationLoss()(a, b) - expected) > 1e-4
    assert_close(LocalCorrelationLoss(spacing_mm=(1, 1, 1))(a, b, spacing_mm=spacing), expected)
    assert_close(LocalCorrelationLoss()(a, MetaTensor(b, affine)), expected)
    assert_close(LocalCorrelationLoss()(MetaTensor(a, affine), b), expected)


def test_mutual_information_equals_that_of_a_spline_histogram():
    (a, b), mask = pair(), pair(seed=1)[0]
    spline = BSpline.basis_element([-1.5, -0.5, 0.5, 1.5], extrapolate=False)
    rows, columns = (np.nan_to_num(spline(1 + 5 * t.numpy().reshape(-1, 1) - np.arange(8))) for t in (a, b))
    joint = rows.T * (mask / mask.sum()).numpy().ravel() @ columns
    entropy = lambda p: -(p[p > 0] * np.log(p[p > 0])).sum()  # noqa: E731
    expected = entropy(joint) - entropy(joint.sum(0)) - entropy(joint.sum(1))
    assert MutualInformationLoss(8, (0, 1))(a, b, mask).item() == approx(expected, abs=1e-5)


def test_mutual_information_is_log_2_for_matching_halves_and_0_for_crossed_ones():
    halves = (torch.arange(4) > 1).float().expand(1, 1, 4, 4, 4)
    assert MutualInformationLoss()(halves, 40 - 1000 * halves).item() == approx(-math.log(2), abs=1e-5)
    assert MutualInformationLoss()(halves, halves.transpose(2, 4)).item() == approx(0, abs=1e-5)


def test_dice_matches_monai_and_skips_organs_that_the_target_lacks():
    a, b = pair((2, 3, 4, 5, 6))
    assert_close(DiceLoss()(a, b), monai.DiceLoss(smooth_nr=0, smooth_dr=0)(a, b))
    b[:, 2] = 0
    assert_close(DiceLoss()(a, b), monai.DiceLoss(smooth_nr=0, smooth_dr=0)(a[:, :2], b[:, :2]))


@every_loss
@pytest.mark.parametrize("case", ["air", "noisy air", "constant", "one constant", "empty mask"])
def test_hard_inputs_stay_in_range_with_finite_gradients_at_any_precision(name, case):
    (make, low, high), (a, b, mask) = RANGES[name], hard_case(case)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        pred, target = (image.to(dtype, copy=True).requires_grad_() for image in (a, b))
        with torch.autocast("cpu", torch.bfloat16):
            value = make()(pred, target, mask)
        assert value.dtype == torch.float32 and low <= value <= high
        assert value.item() == approx(make()(pred.double(), target.double(), mask).item(), abs=1e-3)
        assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(value, (pred, target)))
        assert mask is None or value == 0


@every_loss
def test_voxels_outside_the_mask_change_nothing_and_feel_no_pull(name):
    loss, (a, b) = RANGES[name][0](), pair()
    mask = (torch.arange(5) > 1).expand_as(a)
    changed = torch.where(mask, a, 3000).requires_grad_()
    value = loss(changed, torch.where(mask, b, -1000), mask)
    assert_close(value, loss(a, b, mask))
    (gradient,) = torch.autograd.grad(value, changed)
    assert gradient[mask].any() and not gradient[~mask].any()


@every_loss
@pytest.mark.parametrize("shape", [(3, 2, 7, 6, 5), (3, 1, 9, 8)])
def test_a_batch_of_volumes_or_slices_reduces_its_samples_values(name, shape):
    make, (a, b) = RANGES[name][0], pair(shape)
    mask = a[:, :1] > 0.2
    each = torch.stack([make()(a[[n]], b[[n]], mask[[n]]) for n in range(3)])
    for reduction, expected in {"none": each, "mean": each.mean(), "sum": each.sum()}.items():
        found = make(reduction=reduction)(MetaTensor(a), MetaTensor(b), MetaTensor(mask))
        assert type(found) is torch.Tensor
        assert_close(found, expected)


@every_loss
def test_a_slice_costs_as_much_as_a_stack_of_its_copies(name):
    loss, (a, b) = RANGES[name][0](), pair((1, 1, 9, 8))
    assert_close(loss(a, b), loss(*(t[:, :, None].expand(1, 1, 4, 9, 8) for t in (a, b))))


def test_mixed_spacing_in_a_batch_is_refused_only_where_spacing_matters():
    a, b = pair((2, 1, 7, 6, 5))
    mixed = MetaTensor(b, torch.stack([torch.eye(4), torch.diag(torch.tensor([1.0, 1, 3, 1]))]))
    for loss in (DiceLoss(), MutualInformationLoss()):
        assert_close(loss(a, mixed), loss(a, b))
    with pytest.raises(ValueError, match="differ in spacing"):
        LocalCorrelationLoss()(a, mixed)


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: LocalCorrelationLoss(window=4), "odd"),
        (lambda: MutualInformationLoss(bins=3), "at least 4"),
        (lambda: MutualInformationLoss(value_range=(1, 1)), "low to high"),
        (lambda: DiceLoss()(torch.zeros(1, 1, 4, 4), torch.zeros(1, 1, 4, 5)), "but target has"),
        (lambda: DiceLoss()(*pair((4, 4, 4))), "Expected a tensor of shape"),
        (lambda: LocalCorrelationLoss()(*pair(), spacing_mm=(1, math.nan, 1)), "positive spacings"),
    ],
)
def test_bad_options_and_shapes_are_refused(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
