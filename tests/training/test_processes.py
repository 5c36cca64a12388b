import os
from pathlib import Path

import pytest
import torch
from tests.workflows import configs, parsed, python

from slipwarp import InputError
from slipwarp.networks import OrganHead
from slipwarp.training import join_processes

LUNG = {"epochs": 2, "steps_per_epoch": 2, "train::dataset::patch": [32, 32, 32], "prediction::spacing_mm": 6}
BODY = {"organ_epochs": 1, "organ_steps_per_epoch": 1, "epochs": 1, "steps_per_epoch": 1, "prediction::spacing_mm": 9}
BODY |= {"train::trainer::organs::samples::patch": [32, 32, 32], "held_out": 1}
BODY |= {"network_def::organs::_target_": "tests.training.test_processes.Float64Head"}
STAGES = "organs", "affine", "thorax", "abdomen", "wholebody"


class Float64Head(OrganHead):
    """In float32, rounding tips some ReLUs, which changes the gradient as much as an unpooled Dice would."""

    def __init__(self, organs):
        super().__init__(organs, widths=(8, 8))
        self.double()

    def forward(self, image):
        return super().forward(image.double()).float()


def batch_sizes(model, size):
    keys = ["batch_size"] if model == "lung" else [f"train::trainer::{key}::batch_size" for key in ("organs", "blocks")]
    return dict.fromkeys(keys, size)


def in_one_process(model, folder, options):
    parser = parsed(model, "train", **options | batch_sizes(model, 2) | {"output_dir": str(folder)})
    torch.manual_seed(0)
    parser.get_parsed_content("train::trainer").run()


def in_two_processes(model, folder, options):
    """Each is given a folder of its own, as on machines that share no disk."""
    own = f"$r'{folder}' + __import__('os').environ['RANK']"
    flags = [f"--{key}={value!r}" for key, value in (options | batch_sizes(model, 1) | {"output_dir": own}).items()]
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    command = "-m", "monai.bundle", "run", "training", "--config_file", configs(model, "train", "multi_gpu_train")
    done = python(
        *torchrun,
        *command,
        *flags,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        timeout=600,
        cwd=Path(__file__).parents[2],
    )
    assert done.returncode == 0, done.stderr
    assert not folder.with_name(f"{folder.name}1").exists()
    return done.stdout


def flat(tensors):
    return torch.cat([tensor.flatten().float() for tensor in tensors])


def assert_same_training(first, second, start, share):
    """Adam's steps hardly depend on the gradients' scale, so their running mean is compared too."""
    a, b = (torch.load(folder / "last.pt") for folder in (first, second))
    assert a["step"] == b["step"] > 0
    means = [flat(entry["exp_avg"] for entry in state["optimizer"]["state"].values()) for state in (a, b)]
    assert (means[0] - means[1]).norm() < share * means[0].norm()
    for statistics in (False, True):
        keys = [key for key in start if ("running" in key or "tracked" in key) == statistics]
        if keys:
            before, one, two = (flat(state[key] for key in keys) for state in (start, a["network"], b["network"]))
            assert (one - two).norm() < (1e-4 if statistics else 0.05) * (one - before).norm()


def test_two_processes_go_on_from_one_and_match_it_at_twice_the_batch_size(cohort, tmp_path):
    options = LUNG | {"dataset_dir": str(cohort), "amp": False, "device": "cpu", "train::trainer::anneal": False}
    in_one_process("lung", tmp_path / "one", options)
    in_one_process("lung", tmp_path / "two0", options | {"epochs": 1})
    halfway = torch.load(tmp_path / "two0/last.pt")["network"]
    printed = in_two_processes("lung", tmp_path / "two", options)
    assert printed.count("Resuming from step 2") == printed.count("step 4 of 4") == 1
    assert_same_training(tmp_path / "one", tmp_path / "two0", halfway, 0.02)


def test_two_processes_match_one_in_every_stage_of_the_body(cohort, tmp_path):
    torch.manual_seed(0)
    network = parsed("body", "train", **BODY).get_parsed_content("network_def")
    torch.save(network.state_dict(), tmp_path / "start.pt")
    options = BODY | {"dataset_dir": str(cohort), "amp": False, "device": "cpu", "weights": str(tmp_path / "start.pt")}
    options |= {"validate::dataset::limit": 1}
    in_one_process("body", tmp_path / "one", options)
    in_two_processes("body", tmp_path / "two", options)
    for stage, part in zip(STAGES, (network.organs, *network.blocks.values()), strict=True):
        assert_same_training(tmp_path / "one" / stage, tmp_path / "two0" / stage, part.state_dict(), 1e-4)


def test_the_overlay_says_that_it_needs_torchrun():
    with pytest.raises(InputError, match="needs torchrun"):
        join_processes("cpu")
