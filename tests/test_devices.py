import pytest
import torch

from slipwarp.devices import default_device


@pytest.fixture
def gpus(monkeypatch):
    """Two that PyTorch lists, and that fail with the errors put in this list."""
    errors = []

    def ones(*_, **__):
        if errors:
            raise RuntimeError(errors[0])

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setenv("LOCAL_RANK", "3")
    return errors


def test_a_process_keeps_its_own_gpu_even_if_that_is_full(gpus):
    assert default_device() == "cuda:1"
    gpus.append("CUDA error: out of memory")
    assert default_device() == "cuda:1"


def test_a_gpu_that_pytorch_was_not_built_for_gives_way_to_the_cpu(gpus):
    gpus.append("CUDA error: no kernel image is available for execution on the device")
    with pytest.warns(UserWarning, match="does not support this GPU"):
        assert default_device() == "cpu"


def test_a_worker_forked_after_cuda_began_uses_the_cpu(gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    assert default_device() == "cpu"
