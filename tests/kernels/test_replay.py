"""A CUDA graph can record neither a copy from the CPU nor a wait for a value. Float64 runs the definitions."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from slipwarp import kernels, losses
from slipwarp.devices import default_device
from slipwarp.kernels.replay import Differentiated

SHAPE, SPACING = (7, 8, 9), (1.0, 2.0, 1.5)
SIMILARITIES = [losses.LocalCorrelationLoss(stride=2), losses.MutualInformationLoss(), losses.DiceLoss()]
REGULARISERS = [
    losses.BendingEnergyLoss(),
    losses.DiffusionLoss(),
    losses.DiscontinuityLoss(),
    losses.FoldingLoss(),
    losses.MagnitudeLoss(),
    losses.TotalVariationLoss(),
]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.names.add(operation.overloadpacket.__name__)
        return operation(*arguments, **options or {})


def objective(**kind):
    """Every term that refinement can be given, and two points."""
    torch.manual_seed(0)
    fixed, moving, mask = torch.rand(3, 1, 1, *SHAPE, **kind)
    matrix = torch.cat([torch.eye(3, 4), torch.eye(3)], dim=1).to(fixed)
    of_maps = kernels.squared_difference(moving[0], fixed[0], mask[0, 0], fixed.new_ones(1), matrix)

    def loss(nodes):
        ddf = kernels.expand(nodes, mask[0, 0], 2)
        warped = kernels.sample(moving, ddf[None], matrix)
        terms = [similarity(warped, fixed, mask, SPACING) for similarity in SIMILARITIES]
        terms += [regulariser(ddf[None], mask, SPACING) for regulariser in REGULARISERS]
        return sum(terms) + of_maps(ddf) + losses.SlidingLoss()(ddf, ddf, mask[0, 0], mask[0, 0])

    return loss, torch.randn(2, 2, 3, *kernels.lattice_shape(SHAPE, 2), **kind)


def test_after_its_first_call_no_term_makes_a_tensor_from_numbers_or_reads_one():
    loss, points = objective(dtype=torch.float64)
    differentiated = Differentiated(loss, replay=False)
    differentiated(points[0])
    with Operations() as operations:
        differentiated(points[1])
    assert "grid_sampler_3d_backward" in operations.names
    assert not operations.names & {"lift_fresh", "_local_scalar_dense", "nonzero", "masked_select", "equal"}


@pytest.mark.skipif(default_device() == "cpu", reason="There is no GPU.")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_replayed_graph_gives_the_loss_and_gradient_at_each_new_point(dtype):
    loss, points = objective(dtype=dtype, device=default_device())
    replayed = Differentiated(loss, replay=True)
    for point in (*points, *points):
        assert_close(replayed(point), Differentiated(loss, replay=False)(point), rtol=1e-4, atol=1e-5)
    assert replayed.graph is not None
