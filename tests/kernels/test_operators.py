"""Every fast kernel (float32) against its PyTorch definition (float64, on the CPU): values and gradients."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from slipwarp import kernels
from slipwarp.devices import default_device

shapes = st.tuples(*[st.integers(1, 13)] * 3)
seeds = st.integers(0, 2**16)


def random(*shape):
    """Not contiguous, as tensors from files and from slicing are not."""
    return torch.randn(*reversed(shape)).permute(*reversed(range(len(shape))))


def assert_matches_definition(operation, *inputs, tolerance=2e-4):
    results = []
    gpus = [(torch.float32, "cuda")] * torch.cuda.is_available()
    for dtype, device in [(torch.float32, "cpu"), *gpus, (torch.float64, "cpu")]:
        leaves = [tensor.to(device, dtype).clone().requires_grad_() for tensor in inputs]
        output = operation(*leaves)
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        results.append([output, *torch.autograd.grad(output, leaves, upstream.to(output), materialize_grads=True)])
    assert "Fast" in results[0][0].grad_fn.name() + str(results[0][0].grad_fn.next_functions)
    for *found, definition in zip(*results, strict=True):
        scale = max(1, definition.abs().max().item())
        for fast in found:
            assert_close(fast.double().cpu(), definition, rtol=tolerance, atol=tolerance * scale)


@given(shapes, shapes, st.sampled_from([None, -7.0]), st.booleans(), st.sampled_from([1, 3]), seeds)
def test_sample(image_shape, field_shape, fill, nearest, channels, seed):
    torch.manual_seed(seed)
    matrix = torch.cat([torch.eye(3, 4), torch.eye(3)], dim=1) + 0.2 * torch.randn(3, 7)
    assert_matches_definition(
        lambda image, ddf: kernels.sample(image, ddf, matrix, fill=fill, nearest=nearest),
        random(2, channels, *image_shape),
        2 * random(2, 3, *field_shape),
    )


@given(shapes, shapes, st.sampled_from([1, 3, 26]), seeds)
def test_squared_difference(moving_shape, shape, channels, seed):
    torch.manual_seed(seed)
    matrix = torch.cat([torch.eye(3, 4), torch.eye(3)], dim=1) + 0.2 * torch.randn(3, 7)
    moving, fixed = (random(channels, *moving_shape) - 1).relu(), random(channels, *shape)
    parts, ddf = (moving, fixed, random(*shape).relu(), torch.rand(channels), matrix), random(3, *shape)

    def difference(ddf):
        return kernels.squared_difference(*(part.to(ddf) for part in parts))(ddf)

    assert_matches_definition(difference, ddf)
    squares = (kernels.sample(moving[None], ddf[None], matrix)[0] - fixed).square() * parts[2]
    assert_close(difference(ddf), squares.sum((1, 2, 3)) @ parts[3], rtol=1e-4, atol=1e-4)


@given(shapes, shapes, seeds)
def test_separable(shape, new_shape, seed):
    torch.manual_seed(seed)
    matrices = [torch.randn(m, n).triu(-2).tril(4) for m, n in zip(new_shape, shape, strict=True)]
    assert_matches_definition(lambda volume: kernels.separable(volume, matrices), random(2, *shape))


@given(shapes, st.integers(1, 3), st.integers(1, 2), seeds)
def test_expand(shape, stride, sides, seed):
    torch.manual_seed(seed)
    inside = torch.rand(shape) > 0.5
    nodes = random(sides, 3, *kernels.lattice_shape(shape, stride))
    assert_matches_definition(lambda nodes: kernels.expand(nodes, inside, stride), nodes)


@given(shapes, st.integers(1, 3), seeds)
def test_local_correlation(shape, stride, seed):
    torch.manual_seed(seed)
    mask = torch.rand(2, *shape)
    windows = [kernels.window_matrix(n, kernels.gaussian_taps(1.5), stride) for n in shape]
    assert_matches_definition(
        lambda a, b: kernels.local_correlation(a, b, mask, windows, 0.01)[0], random(2, *shape), random(2, *shape)
    )


@given(shapes, seeds)
def test_difference_stencils(shape, seed):
    torch.manual_seed(seed)
    matrix = torch.eye(3) + 0.2 * torch.rand(3, 3)
    assert_matches_definition(lambda field: kernels.squared_gradient(field, matrix), random(2, 3, *shape))
    assert_matches_definition(lambda field: kernels.jacobian_determinant(field, matrix), random(2, 3, *shape))


@given(shapes, seeds)
def test_log_areas(shape, seed):
    torch.manual_seed(seed)
    offsets, weights = torch.randint(-2, 3, (5, 3)).tolist(), torch.rand(5).tolist()
    assert_matches_definition(lambda field: kernels.log_areas(field, offsets, weights), random(2, 3, *shape))


@given(st.integers(1, 300), st.integers(4, 20), seeds)
def test_joint_histogram(count, bins, seed):
    torch.manual_seed(seed)
    weight = torch.rand(2, count).round(decimals=1)
    a, b = 0.5 + 0.3 * random(2, count), 0.5 + 0.3 * random(2, count)
    assert_matches_definition(lambda a, b: kernels.joint_histogram(a, b, weight, bins), a, b)


@given(shapes, st.sampled_from([torch.uint8, torch.int16, torch.float16, torch.bfloat16]), seeds)
def test_narrow_types_are_widened_before_any_arithmetic(shape, dtype, seed):
    torch.manual_seed(seed)
    image, ddf = (200 * random(1, 2, *shape).abs()).clamp(max=255).to(dtype), random(1, 3, *shape)
    for operation in (lambda values: kernels.sample(values, ddf), lambda values: kernels.blur(values, 1.2)):
        assert_close(operation(image).double(), operation(image.double()), rtol=0, atol=0.01)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -1e30])
def test_wild_displacements_read_nothing_outside_the_image(bad):
    values = kernels.sample(torch.ones(1, 1, 4, 4, 4, device=default_device()), torch.full((1, 3, 4, 4, 4), bad))
    assert ((values == 1) | values.isnan()).all()


def test_operators_run_under_inference_mode_and_then_with_gradients():
    volume = torch.ones(3, 5, 17)
    with torch.inference_mode():
        assert_close(kernels.blur(volume, 1.3), volume)
    kernels.blur(volume.double().requires_grad_(), 1.3).sum().backward()


def blur_in_worker(batch):
    return kernels.blur(batch[0], 1.0)


def test_kernels_run_in_forked_loader_workers_after_the_parent_used_them():
    volume = torch.rand(6, 7, 8)
    expected = kernels.blur(volume, 1.0)
    (found,) = torch.utils.data.DataLoader([volume], num_workers=1, collate_fn=blur_in_worker)
    assert_close(found, expected)


def test_the_number_of_threads_changes_no_value_or_gradient():
    torch.manual_seed(0)
    image, inside = torch.rand(1, 1, 21, 9, 8), torch.rand(21, 9, 8) > 0.5
    nodes = torch.randn(2, 3, *kernels.lattice_shape(inside.shape, 2), requires_grad=True)
    windows, before, results = (
        [kernels.window_matrix(n, (1.0, 2.0, 1.0)) for n in inside.shape],
        torch.get_num_threads(),
        [],
    )
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            ddf = kernels.expand(nodes, inside, 2)[None]
            maps = kernels.local_correlation(kernels.sample(image, ddf)[0], image[0], image[0], windows, 0.01)[0]
            maps = kernels.blur(maps + kernels.jacobian_determinant(ddf), 1.0)
            results.append([maps, *torch.autograd.grad(maps.sum(), nodes)])
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))
