import math

import numpy as np
import pytest
import torch
from hypothesis import given
from monai import losses as monai
from monai.data import MetaTensor
from pytest import approx
from tests.grids import field_of, rotation, triples
from torch.testing import assert_close

from slipwarp.geometry import Grid
from slipwarp.losses import (
    BendingEnergyLoss,
    DiffusionLoss,
    DiscontinuityLoss,
    FoldingLoss,
    MagnitudeLoss,
    SlidingLoss,
    TotalVariationLoss,
    WeightedSum,
)

SMOOTHNESS = [DiffusionLoss, TotalVariationLoss, BendingEnergyLoss, FoldingLoss]
every_loss = pytest.mark.parametrize("make", [*SMOOTHNESS, DiscontinuityLoss, MagnitudeLoss])
STRAIN = np.array([[-1.6, 0.2, 0], [0.1, 0.3, -0.4], [0, 0.5, 0.1]])


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def ddf_of(function, spacing=1.0, shape=(6, 5, 4)):
    return field_of(function, Grid.regular(shape, spacing)).ddf_voxels()[None]


@given(triples(0.5, 3))
def test_an_affine_field_costs_its_strain_in_millimetres_and_no_bending(spacing):
    ddf, squared = ddf_of(lambda p: p @ STRAIN.T + 2, spacing), (STRAIN**2).sum()
    for loss, expected in [
        (DiffusionLoss(), squared),
        (TotalVariationLoss(0.1), math.sqrt(squared + 0.01) - 0.1),
        (BendingEnergyLoss(), 0),
        (FoldingLoss(0.2), (0.2 - np.linalg.det(np.eye(3) + STRAIN)) ** 2),
    ]:
        assert loss(ddf, spacing_mm=spacing).item() == approx(expected, abs=1e-4)


@given(triples(0.5, 3))
def test_a_quadratic_field_bends_by_its_second_derivatives(spacing):
    ddf = ddf_of(lambda p: p[..., :1] ** 2 * [0, 0.1, 0] + p[..., 1:2] * p[..., 2:] * [0.3, 0, 0], spacing)
    assert BendingEnergyLoss(spacing)(ddf).item() == approx(0.2**2 + 2 * 0.3**2, rel=1e-3)


def test_diffusion_matches_monai_on_an_affine_field():
    ddf = ddf_of(lambda p: p @ STRAIN.T)
    assert_close(DiffusionLoss()(ddf), 3 * monai.DiffusionLoss()(ddf))  # MONAI also averages over components.


def test_a_checkerboard_is_not_smooth():
    ddf = ddf_of(lambda p: (-1) ** p[..., :1] * [1, 0, 0], shape=(9, 3, 3))
    assert [make()(ddf).item() for make in SMOOTHNESS] == approx([4, 2 - 1e-3, 16, 4 / 9], abs=1e-5)


@pytest.mark.parametrize("make", [*SMOOTHNESS, DiscontinuityLoss])
def test_a_constant_field_costs_nothing(make):
    assert make()(ddf_of(lambda _: [3, -5, 7])).item() == approx(0, abs=1e-8)


@pytest.mark.parametrize("radius, unit, spacing", [(2, 1, (1, 1, 1)), (2.5, 3, (0.7, 1.1, 2.5)), (9, 1, (1, 1, 1))])
def test_the_papers_regularisers_equal_equations_5_and_6(radius, unit, spacing):
    ddf, mask = noise(1, 3, 5, 4, 3), noise(1, 1, 5, 4, 3) > -0.5
    x, u = np.argwhere(mask[0, 0].numpy()) * spacing, ddf[0][:, mask[0, 0]].T.numpy() * spacing / unit
    r = np.linalg.norm(x[:, None] - x, axis=-1) / (radius * np.prod(spacing) ** (1 / 3))
    kernel = np.maximum(1 - r, 0) ** 6 * (35 * r**2 + 18 * r + 3) / 3
    total = (np.log1p((np.cross(u[:, None], u) ** 2).sum(-1)) / 2 * kernel).sum()
    loss = DiscontinuityLoss(radius, unit, spacing)
    assert loss(ddf, mask).item() == approx(total / len(x), rel=1e-4)
    assert loss(ddf * mask).item() == approx(total / 60, rel=1e-4)
    assert MagnitudeLoss(unit, spacing)(ddf, mask).item() == approx(np.linalg.norm(u, axis=1).max())


def test_sliding_halves_cost_diffusion_but_no_discontinuity():
    ddf = ddf_of(lambda p: np.sign(p[..., :1] - 2.5) * [0, 0, 4])
    assert DiscontinuityLoss()(ddf) == 0
    assert DiffusionLoss()(ddf).item() == approx(64 / 6)


@every_loss
def test_spacing_comes_from_the_call_then_the_constructor_then_the_meta_tensor(make):
    ddf, spacing = noise(2, 3, 6, 5, 4), (0.7, 1.1, 2.5)
    tagged = MetaTensor(ddf, torch.from_numpy(Grid.regular((1, 1, 1), spacing, 5, rotation(10, 20, 70)).affine))
    expected = make()(ddf, spacing_mm=spacing)
    assert torch.allclose(make()(ddf), expected) == (make is FoldingLoss)
    assert_close(make()(tagged), expected)
    if make is not FoldingLoss:
        assert_close(make(spacing_mm=(1, 1, 1))(tagged), make()(ddf))
        assert_close(make(spacing_mm=(1, 1, 1))(ddf, spacing_mm=spacing), expected)


@every_loss
def test_vectors_outside_the_mask_change_nothing(make):
    ddf, mask = noise(1, 3, 8, 7, 6), noise(1, 1, 8, 7, 6) > -1
    assert make()(ddf, mask) > 0
    assert_close(make()(torch.where(mask, ddf, 50), mask), make()(ddf, mask))
    assert_close(make()(ddf, torch.ones_like(mask)), make()(ddf))


@every_loss
@pytest.mark.parametrize("shape", [(3, 3, 6, 5, 4), (3, 2, 7, 6)])
def test_a_batch_of_volumes_or_slices_reduces_its_samples_values(make, shape):
    ddf, mask = noise(*shape), noise(3, 1, *shape[2:]) > -1
    each = torch.stack([make()(ddf[[n]], mask[[n]]) for n in range(3)])
    for reduction, expected in {"none": each, "mean": each.mean(), "sum": each.sum()}.items():
        found = make(reduction=reduction)(MetaTensor(ddf), MetaTensor(mask))
        assert type(found) is torch.Tensor
        assert_close(found, expected)


@every_loss
def test_a_2d_field_costs_as_much_as_a_flat_3d_one(make):
    ddf = noise(1, 2, 7, 6)
    flat = torch.cat([ddf, 0 * ddf[:, :1]], dim=1)[..., None]
    assert_close(make()(ddf, spacing_mm=(1, 4)), make()(flat, spacing_mm=(1, 4, 2)))


@every_loss
@pytest.mark.parametrize("scale, mask", [(0, None), (1, None), (300, None), (1, torch.zeros(1, 1, 6, 5, 4))])
def test_values_and_gradients_are_finite_at_any_precision(make, scale, mask):
    for dtype in (torch.float32, torch.bfloat16) if scale > 1 else (torch.float32, torch.float16, torch.bfloat16):
        ddf = (scale * noise(1, 3, 6, 5, 4)).to(dtype).requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            value = make()(ddf, mask)
        assert value.dtype == torch.float32 and value >= 0
        assert value.item() == approx(make()(ddf.double(), mask).item(), rel=1e-3, abs=1e-8)
        assert torch.autograd.grad(value, ddf)[0].isfinite().all()
        assert mask is None or value == 0


@pytest.mark.parametrize(
    "jump, attached, weight", [((0, 0, 0), 0, 0), ((0, 4, 0), 0, 0.1), ((0, 4, 0), 1, 0.6), ((-4, 0, 0), 0, 2.1)]
)
def test_a_jump_costs_by_its_direction_and_attachment(jump, attached, weight):
    jump = torch.tensor(jump, dtype=torch.bfloat16)[:, None].repeat(1, 2).requires_grad_()
    loss = SlidingLoss(gap=2, slip=0.1, stuck=0.5, smoothing_mm=3)
    value = loss(jump, torch.eye(3, 1), torch.tensor([0.5, 0]), torch.full((2,), attached))
    assert value.item() == approx(weight * (math.hypot(4, 3) - 3) * 0.25)
    assert torch.autograd.grad(value, jump)[0].isfinite().all()


def test_a_weighted_sum_passes_its_arguments_on_and_skips_weight_zero():
    ddf, spacing = noise(1, 3, 6, 5, 4), (1, 2, 3)
    terms = {"a": (2, DiffusionLoss()), "b": (0.5, MagnitudeLoss()), "unused": (0, SlidingLoss())}
    total = WeightedSum({name: {"weight": weight, "loss": loss} for name, (weight, loss) in terms.items()})
    found = total(MetaTensor(ddf), spacing_mm=spacing)
    assert type(found) is torch.Tensor
    assert_close(found, 2 * DiffusionLoss(spacing)(ddf) + MagnitudeLoss(1, spacing)(ddf) / 2)
    assert WeightedSum({})(ddf) == 0


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: TotalVariationLoss(0), "smoothing"),
        (lambda: SlidingLoss(smoothing_mm=0), "smoothing_mm"),
        (lambda: DiscontinuityLoss(radius=1), "radius"),
        (lambda: MagnitudeLoss(0), "unit_mm"),
        (lambda: DiffusionLoss()(noise(1, 2, 4, 4, 4)), "one channel per spatial axis"),
        (lambda: DiffusionLoss((1, 1))(noise(1, 3, 4, 4, 4)), "3 positive spacings"),
    ],
)
def test_bad_options_and_shapes_are_refused(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
