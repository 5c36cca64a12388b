import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor
from monai.networks import blocks
from torch.testing import assert_close

from slipwarp.networks import Warp

pytestmark = pytest.mark.filterwarnings("ignore:.*(grid_sample|torch.jit)")


@pytest.mark.parametrize("padding_mode", ["border", "zeros", "reflection"])
@given(
    shape=st.lists(st.integers(2, 9), min_size=2, max_size=3),
    mode=st.sampled_from(["bilinear", "nearest", "bicubic"]),
    jitter=st.booleans(),
    seed=st.integers(0, 99),
)
def test_values_and_gradients_are_monais(padding_mode, shape, mode, jitter, seed):
    torch.manual_seed(seed)
    shape = shape[:2] if mode == "bicubic" else shape
    inputs = torch.rand(2, 3, *shape, requires_grad=True), (3 * torch.randn(2, len(shape), *shape)).requires_grad_()
    ours, theirs = (kind(mode, padding_mode, jitter)(*inputs) for kind in (Warp, blocks.Warp))
    assert_close(ours, theirs)
    upstream = torch.randn_like(ours)
    assert_close(*(torch.autograd.grad(warped, inputs, upstream) for warped in (ours, theirs)), atol=1e-4, rtol=1e-4)


def test_positions_stay_exact_under_autocast():
    ramp, ddf = torch.arange(300.0).expand(1, 1, 2, 2, 300), torch.full((1, 3, 2, 2, 300), 0.25, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(Warp()(ramp, ddf)[..., :-1], ramp[..., :-1] + 0.25)


@pytest.mark.parametrize(("dtype", "label"), [(torch.uint8, 200), (torch.int64, 2**30 + 1)])
def test_labels_keep_their_type_and_values(dtype, label):
    labels = torch.tensor([0, label, 0], dtype=dtype).view(1, 1, 1, 3)
    assert_close(Warp("nearest")(labels, torch.full((1, 2, 1, 3), 0.8)), labels.roll(-1, 3))


def test_a_meta_tensor_keeps_its_affine_and_its_gradient():
    image, ddf = MetaTensor(torch.rand(1, 1, 4, 4, 4), 2 * torch.eye(4)), torch.rand(1, 3, 4, 4, 4, requires_grad=True)
    warped = Warp()(image, MetaTensor(ddf))
    assert_close(warped.affine, image.affine)
    assert_close(*(torch.autograd.grad(out.sum(), ddf) for out in (warped, Warp()(image.as_tensor(), ddf))))


@pytest.mark.parametrize("padding_mode", ["zeros", "reflection"])
def test_it_can_be_scripted_and_saved(padding_mode):
    warp, stream = Warp(padding_mode=padding_mode), io.BytesIO()
    torch.jit.save(torch.jit.script(warp), stream)
    scripted = torch.jit.load(io.BytesIO(stream.getvalue()))
    for shape in ((5, 6), (4, 5, 6)):
        inputs = torch.rand(1, 2, *shape), torch.randn(1, len(shape), *shape)
        assert_close(scripted(*inputs), warp(*inputs))


def test_a_field_of_another_shape_is_refused():
    with pytest.raises(ValueError, match="does not fit"):
        Warp()(torch.zeros(1, 1, 4, 4, 4), torch.zeros(1, 3, 4, 4, 5))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_serves_other_fields():
    torch.manual_seed(0)
    image, ddf = torch.rand(1, 1, 5, 6, 7), torch.randn(1, 3, 5, 6, 7)
    traced = torch.jit.trace(Warp(), (image, ddf))
    torch.testing.assert_close(traced(image, -ddf), Warp()(image, -ddf))
