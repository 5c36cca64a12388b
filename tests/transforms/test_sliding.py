import pytest
import torch
from monai.networks.blocks import Warp
from monai.transforms import Compose, Orientation

from slipwarp import InputError
from slipwarp.transforms import RandSlidingMotion, RandSlidingMotiond


@pytest.mark.filterwarnings("ignore")
def test_monais_warp_carries_moving_onto_fixed_through_the_returned_field(breath):
    scan = Orientation("RAS")(breath.moving.to_meta_tensor())
    moving, fixed, ddf = RandSlidingMotion((20, 20), variation=0).set_random_state(0)(scan)
    before, after = ((image - fixed).abs().mean() for image in (moving, Warp()(moving[None], ddf[None])[0]))
    assert after < 0.2 * before
    assert torch.equal(ddf.affine, scan.affine)


def test_a_seed_fixes_the_motion_and_each_call_draws_a_new_one(breath):
    data = {"image": breath.moving.to_meta_tensor()}
    first, second = (Compose([RandSlidingMotiond()]).set_random_state(3) for _ in range(2))
    once = first(data)["ddf"]
    assert torch.equal(once, second(data)["ddf"])
    assert not torch.equal(once, first(data)["ddf"])


def test_a_scan_without_lungs_is_refused(breath):
    with pytest.raises(InputError, match="no lungs"):
        RandSlidingMotion()(breath.moving.cropped((slice(0, 10), slice(None), slice(None))).to_meta_tensor())
