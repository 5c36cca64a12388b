"""TorchScript exports hold only PyTorch's own operators, and match at any size."""

import pytest
import torch
from tests.workflows import parsed
from torch.testing import assert_close

from slipwarp.kernels import blur


@pytest.mark.parametrize("model", ["lung", "body"])
@pytest.mark.parametrize("presets", [(), ("paper",)])
def test_a_scripted_network_matches_and_needs_only_pytorch(model, presets, tmp_path):
    network = parsed(model, "inference", *presets, device="cpu").get_parsed_content("pipeline").network
    torch.jit.script(network).save(str(tmp_path / "model.ts"))
    scripted = torch.jit.load(tmp_path / "model.ts")
    assert all(name.startswith(("aten::", "prim::")) for name in torch.jit.export_opnames(scripted))
    torch.manual_seed(0)
    for shape in ((1, 24, 32, 20), (2, 17, 21, 30)):
        scan = 4 * blur(torch.randn(shape), 1.5)
        inputs = [torch.stack([scan, scan.roll(1, 2)], dim=1)]
        if model == "body":
            inputs.append(inputs[0][:, :, None].expand(-1, -1, 7, -1, -1, -1).gt(0).float())
        with torch.no_grad(), torch.jit.optimized_execution(False):
            expected = network(*inputs)
            assert expected.abs().max() > 0.02
            assert_close(scripted(*inputs), expected, atol=0.01, rtol=0)
