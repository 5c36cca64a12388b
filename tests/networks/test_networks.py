import pytest
import torch
from torch import nn
from torch.testing import assert_close

from slipwarp.kernels import blur, sample
from slipwarp.networks import AffineEncoder, DecompositionNetwork, FieldUNet, OrganHead, PyramidNetwork


@pytest.mark.parametrize("network", [FieldUNet, PyramidNetwork, AffineEncoder])
@pytest.mark.parametrize("shape", [(17, 24, 9), (2, 3, 5)])
def test_networks_take_batches_of_any_size_and_shape(network, shape):
    ddf = network()(torch.rand(2, 2, *shape))
    assert ddf.shape == (2, 3, *shape) and ddf.isfinite().all()


def test_the_papers_unet_has_the_papers_layers():
    network = FieldUNet()
    layers = [(m.in_channels, m.out_channels, m.stride[0]) for m in network.modules() if isinstance(m, nn.Conv3d)]
    assert layers == [
        (2, 16, 2),
        (16, 32, 2),
        (32, 32, 2),
        (32, 32, 1),
        (64, 32, 1),
        (48, 16, 1),
        (18, 16, 1),
        (16, 3, 1),
    ]
    assert [m.negative_slope for m in network.modules() if isinstance(m, nn.LeakyReLU)] == [0.2] * 7


def test_the_untrained_pyramid_already_finds_a_shift():
    torch.manual_seed(0)
    moving, shift = 5 * blur(torch.randn(1, 1, 48, 48, 48), 2.0), torch.tensor([2.5, -1.0, 0.5]).view(1, 3, 1, 1, 1)
    fixed = sample(moving, shift.expand(1, 3, 48, 48, 48))
    ddf = PyramidNetwork()(torch.cat([moving, fixed], dim=1), torch.ones(1, 2, 48, 48, 48))
    assert (ddf - shift)[..., 8:-8, 8:-8, 8:-8].abs().mean() < 0.1


def test_the_pyramids_field_is_bounded_whatever_its_weights():
    torch.manual_seed(0)
    network = PyramidNetwork()
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=3)
    assert network(torch.randn(1, 2, 20, 20, 20)).abs().max() <= 2 * 1.5 * (2 * 8 + 3 * 4 + 3 * 2 + 2)


def test_the_affine_blocks_twelve_outputs_make_an_affine_field():
    network = AffineEncoder()
    # Stretches the first axis by a tenth, and shifts along the second.
    network.outputs.register_forward_hook(lambda *_: 5 * torch.eye(12)[[0, 7]].sum(0, keepdim=True))
    ddf = network(torch.rand(1, 2, 11, 21, 5))[0]
    assert_close(ddf[0, :, 3, 2], torch.linspace(-0.5, 0.5, 11))
    assert_close(ddf[1:, 4, 4, 4], torch.tensor([1.0, 0]))


class Fixed(nn.Module):
    """A block with the field offset + slope * x along the first axis, which remembers what it saw."""

    def __init__(self, offset=0.0, slope=0.0):
        super().__init__()
        self.offset, self.slope = offset, slope

    def forward(self, image):
        self.seen = image
        ddf = torch.zeros(len(image), 3, *image.shape[2:])
        ddf[:, 0] = self.offset + self.slope * torch.arange(image.shape[2]).view(-1, 1, 1)
        return ddf


def chain(*blocks, maps=("body",), local=False, **options):
    named = {f"block{i}": {"network": block, "maps": maps, "local": local} for i, block in enumerate(blocks)}
    return DecompositionNetwork(OrganHead(["lung", "liver"]), named, **options)


@pytest.mark.parametrize(("compose", "expected"), [(True, 55), (False, 54)])
def test_blocks_are_composed_or_summed_and_each_sees_the_scan_warped_so_far(compose, expected):
    second, ramp = Fixed(offset=4), torch.arange(64.0).view(-1, 1, 1).expand(1, 2, 64, 4, 4)
    assert 40 + chain(Fixed(slope=0.25), second, compose=compose)(ramp)[0, 0, 40, 0, 0] == pytest.approx(expected)
    assert second.seen[0, :, 40, 0, 0].tolist() == pytest.approx([50, 40])


def test_a_local_block_acts_near_its_organ_and_not_at_all_if_one_scan_lacks_it():
    network = chain(Fixed(offset=2), maps=("body", "lung"), local=True)
    image, maps = torch.zeros(1, 2, 80, 16, 16), torch.zeros(1, 2, 4, 80, 16, 16)
    maps[:, 1, 0, :16] = maps[:, :, 2] = 1
    assert not network(image, maps).any()
    maps[:, 0, 0, :16] = 1
    assert network(image, maps)[0, 0, [8, 70], 8, 8].tolist() == pytest.approx([2, 0], abs=1e-3)


def test_blocks_on_a_smaller_shape_give_a_field_in_the_inputs_voxels():
    ddf = chain(Fixed(offset=1), block_shape=(4, 4, 4))(torch.zeros(1, 2, 12, 8, 8))
    assert_close(ddf[0, 0], torch.full((12, 8, 8), 3.0))


def test_folding_the_batch_norms_keeps_the_heads_output_and_leaves_the_head_alone():
    torch.manual_seed(0)
    head, image = OrganHead(["liver"], widths=(8, 8)), torch.randn(2, 3, 8, 12, 9)
    for _ in range(20):  # Moves the running statistics.
        head(3 * image + 1)
    folded = head.folded()
    assert head.training and not any(isinstance(module, nn.BatchNorm3d) for module in folded.modules())
    assert_close(folded(image), head.eval()(image), atol=1e-4, rtol=1e-4)
