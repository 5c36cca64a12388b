import monai
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.testing import assert_close

from slipwarp.losses import DiceLoss, LocalNormalizedCrossCorrelationLoss


def with_gradients(loss, *inputs):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    value = loss(*inputs)
    upstream = torch.linspace(1, 2, value.numel(), dtype=value.dtype).view(value.shape)
    return [tensor.double() for tensor in (value, *torch.autograd.grad(value, inputs, upstream))]


def assert_near(found, expected, share):
    for a, b in zip(found, expected, strict=True):
        assert_close(a, b, rtol=0, atol=share * b.abs().max().item())


@given(
    shape=st.lists(st.integers(3, 12), min_size=1, max_size=3),
    size=st.sampled_from([5, 7, 9]),
    kind=st.sampled_from(["rectangular", "triangular", "gaussian"]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    smooth=st.sampled_from([(0, 1e-5), (1e-5, 1e-5), (0.1, 2.0)]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
@example([4, 90, 70], 3, "rectangular", "none", (0, 1e-5), torch.float32)
@example([2, 70, 90], 9, "gaussian", "none", (0, 1e-5), torch.float32)
@example([5, 1, 2], 5, "rectangular", "mean", (0, 1e-5), torch.float32)
def test_the_correlation_and_its_gradients_are_monais(shape, size, kind, reduction, smooth, dtype):
    torch.manual_seed(len(shape))
    options, (a, b) = (len(shape), size, kind, reduction, *smooth), torch.randn(2, 2, 2, *shape, dtype=dtype)
    expected = with_gradients(monai.losses.LocalNormalizedCrossCorrelationLoss(*options), a.double(), (a + b).double())
    assert_near(with_gradients(LocalNormalizedCrossCorrelationLoss(*options), a, a + b), expected, 2e-4)


@pytest.mark.parametrize("size", [3, 9])
def test_the_correlation_is_monais_on_scaled_ct_with_an_empty_background(breath, size):
    scans = [((scan.values + 900) / 1400).clamp(0, 1)[None, None] for scan in (breath.moving, breath.fixed)]
    ours, theirs = (
        kind(kernel_size=size)(*scans)
        for kind in (LocalNormalizedCrossCorrelationLoss, monai.losses.LocalNormalizedCrossCorrelationLoss)
    )
    assert (scans[0] == 0).any() and ours.item() == pytest.approx(theirs.item(), rel=1e-4)


@pytest.mark.parametrize("size", [3, 9, 15])
@pytest.mark.parametrize("air", [-1000, -1024, -3024, -997.3])
def test_constant_air_in_raw_hu_counts_as_flat_even_under_autocast(size, air):
    scans = torch.full((2, 1, 1, 30, 30, 30), float(air))
    scans[..., :5] += 100 * torch.randn(2, 1, 1, 30, 30, 5)
    with torch.autocast("cpu", torch.bfloat16):
        scores = LocalNormalizedCrossCorrelationLoss(kernel_size=size, reduction="none")(*scans)
    assert scores.min() > -1.001 and not scores[..., 8:22, 8:22, 13:22].any()


@pytest.mark.parametrize("squared", [False, True])
def test_dice_is_monais_where_every_organ_is_present(squared):
    torch.manual_seed(0)
    pred, target = torch.rand(2, 2, 3, 20, 21, 22)
    theirs = monai.losses.DiceLoss(squared_pred=squared)
    assert_near(with_gradients(DiceLoss(squared), pred, target), with_gradients(theirs, pred, target), 1e-5)


@given(st.sampled_from([1, 3]), st.integers(1, 9000), st.booleans())
def test_dice_in_float32_matches_its_definition_with_masks_and_values_out_of_range(channels, length, squared):
    torch.manual_seed(length)
    inputs = *(0.5 + 0.5 * torch.randn(2, 2, 3, 2, length)), torch.rand(2, channels, 2, length)
    loss = DiceLoss(squared, "none")
    assert_near(with_gradients(loss, *inputs), with_gradients(loss, *(tensor.double() for tensor in inputs)), 1e-4)
