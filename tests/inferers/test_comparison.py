import torch
from torch.testing import assert_close

from slipwarp.inferers.comparison import _SquaredDifference


def test_the_in_place_squared_difference_equals_the_plain_one():
    torch.manual_seed(0)
    warped, target, root = torch.rand(1, 3, 4, 5, 6, requires_grad=True), torch.rand(3, 4, 5, 6), torch.rand(4, 5, 6)
    found, expected = _SquaredDifference.apply(warped.clone(), target, root), ((warped - target) * root).square().sum()
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(3 * loss, warped) for loss in (found, expected)))
