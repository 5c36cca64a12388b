"""Every public part, built as a stranger's config would build it, and the examples of docs/components.md."""

import inspect
import re
import runpy
from importlib import import_module

import pytest
import torch
from monai.bundle import ComponentLocator, ConfigComponent
from monai.data import MetaTensor
from monai.inferers import Inferer
from monai.metrics import CumulativeIterationMetric
from monai.transforms import MapTransform, Transform
from torch.testing import assert_close

from slipwarp import losses, networks
from slipwarp.data import write_image
from slipwarp.losses.base import FieldLoss

pytestmark = pytest.mark.filterwarnings("ignore:.*grid_sample")

RECORDS = {"Estimate", "Slip"}
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
LOCATOR = ComponentLocator()


def parts(*packages):
    modules = [import_module(f"slipwarp.{package}") for package in packages]
    names = [(module, name) for module in modules for name in module.__all__ if name not in RECORDS]
    return [f"{module.__name__}.{name}" for module, name in names if inspect.isclass(getattr(module, name))]


def build(target, **options):
    required = {
        "WeightedSum": lambda: {"terms": {"only": {"weight": 2, "loss": losses.DiffusionLoss(**options)}}},
        "OrganHead": lambda: {"organs": ["liver"]},
        "DecompositionNetwork": lambda: {
            "organs": networks.OrganHead(["liver"]),
            "blocks": {"all": {"network": networks.OrganPyramid(), "maps": ["body", "liver"]}},
        },
        "OrganOverlapMetric": lambda: {"organ_count": 2},
        "OrganGuidance": lambda: {"organs": ["liver"], "weights": {"other": 1}},
        "Refinement": lambda: {"levels": [], "regulariser": losses.DiffusionLoss()},
        "RegistrationInferer": lambda: {"similarity": losses.LocalCorrelationLoss()},
        "Registerd": lambda: {"keys": "moving", "fixed_key": "fixed"},
    }.get(target.rpartition(".")[2], dict)()
    config = {"_target_": target} | required | ({} if target.endswith("WeightedSum") else options)
    return ConfigComponent(config, locator=LOCATOR).instantiate()


@pytest.mark.parametrize("target", parts("networks", "losses", "metrics", "transforms", "inferers"))
def test_every_part_is_built_by_its_target_and_is_documented(target):
    part = build(target)
    assert type(part).__doc__
    bases = {"networks": torch.nn.Module, "losses": torch.nn.Module, "transforms": Transform}
    bases |= {"metrics": CumulativeIterationMetric} | ({"inferers": Inferer} if target.endswith("Inferer") else {})
    assert isinstance(part, bases.get(target.split(".")[1], object))


def test_the_api_reference_is_up_to_date(pytestconfig):
    page = runpy.run_path(pytestconfig.rootpath / "scripts/write_api_reference.py")["page"]()
    assert (pytestconfig.rootpath / "docs/api.md").read_text("utf-8") == page, "Run scripts/write_api_reference.py."


def inputs_of(loss, shape):
    if isinstance(loss, losses.SlidingLoss):
        return [torch.rand(3, channels, *shape) for channels in (len(shape), len(shape), 1, 1)]
    on_fields = isinstance(loss, FieldLoss | losses.WeightedSum)
    return [torch.randn(3, len(shape), *shape)] if on_fields else list(torch.rand(2, 3, 2, *shape))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(9, 8), (9, 8, 7)])
@pytest.mark.parametrize("target", parts("losses"))
def test_losses_take_meta_tensors_batches_and_reductions(target, shape, device):
    torch.manual_seed(0)
    options = {"spatial_dims": len(shape)} if "Normalized" in target else {}
    each, mean, total = (build(target, reduction=name, **options) for name in ("none", "mean", "sum"))
    first, *rest = inputs = inputs_of(each, shape)
    alone = torch.cat([each(*(tensor[index, None] for tensor in inputs)) for index in range(3)]).to(device)
    first, *rest = inputs = [first.to(device).requires_grad_(), *(tensor.to(device) for tensor in rest)]
    assert_close(
        [each(*inputs), mean(*inputs), total(*inputs)], [alone, alone.mean(), alone.sum()], rtol=1e-4, atol=1e-4
    )
    with torch.autocast(device, torch.bfloat16):
        value = mean(*map(MetaTensor, inputs))
    assert type(value) is torch.Tensor and value.item() == pytest.approx(alone.mean().item(), rel=1e-4)
    assert torch.autograd.grad(value, first)[0].abs().sum() > 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("target", [target for target in parts("networks") if not target.endswith("Warp")])
def test_networks_take_meta_tensors_and_treat_each_sample_alone(target, device):
    torch.manual_seed(0)
    network = build(target).eval().to(device)
    channels = {"OrganHead": 3, "OrganPyramid": 4}.get(type(network).__name__, 2)
    image = torch.rand(2, channels, 17, 18, 19, device=device)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
        together, alone = network(MetaTensor(image)), network(image[1:])
    assert together.shape == (2, 2 if channels == 3 else 3, 17, 18, 19)
    assert (together[1:] - alone).norm() < 0.01 * alone.norm()


@pytest.mark.parametrize("target", [target for target in parts("transforms") if not target.endswith("d")])
def test_each_transform_has_a_dictionary_form_that_can_allow_missing_keys(target):
    strict, lenient = (build(f"{target}d", allow_missing_keys=allow) for allow in (False, True))
    assert isinstance(strict, MapTransform) and lenient({"other": 1}) == {"other": 1}
    with pytest.raises(KeyError):
        strict({"other": 1})


@pytest.fixture
def example(pytestconfig, breath, phantom, tmp_path, monkeypatch):
    """Runs the code under a heading, and gives its variables."""
    files = {"inhale": breath.fixed, "exhale": breath.moving, "exhale_labels": phantom.labels(breath.moving.grid, None)}
    for name, image in files.items():
        write_image(image, tmp_path / f"{name}.nii.gz")
    monkeypatch.chdir(tmp_path)

    def run(heading):
        page, variables = (pytestconfig.rootpath / "docs/components.md").read_text("utf-8"), {}
        torch.manual_seed(0)
        exec(re.search(f"## {heading}.*?```python\n(.*?)```", page, re.DOTALL)[1], variables)
        return variables

    return run


def test_example_our_warp_and_correlation_give_monais_loss_and_gradient(example):
    ran = example("Swap in")
    ours, theirs = (torch.autograd.grad(ran[name], ran["ddf"])[0] for name in ("ours", "theirs"))
    assert (ours - theirs).norm() < 0.01 * theirs.norm()


def test_example_voxelmorph_learns_with_the_discontinuity_loss(example):
    ran = example("Train MONAI's VoxelMorph")
    after, before = (ran["similarity"](ran[name], ran["fixed"]) for name in ("warped", "moving"))
    assert after < 0.7 * before
    loss = ran["discontinuity"](ran["network"](ran["moving"], ran["fixed"])[1])
    assert all(slope.any() for slope in torch.autograd.grad(loss, list(ran["network"].parameters())))


def test_example_a_compose_aligns_the_follow_up_and_its_labels(example, breath, phantom):
    item = example("Align a follow-up")["item"]
    before = (breath.moving.values - breath.fixed.values).abs().mean() / 1500
    assert (item["pair"][0] - item["pair"][1]).abs().mean() < 0.6 * before
    true, unmoved = (phantom.labels(breath.fixed.grid, field).values for field in (breath.truth, None))
    assert (item["labels"][0] != true).sum() < 0.5 * (unmoved != true).sum()
