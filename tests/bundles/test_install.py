"""The wheel, installed away from the checkout."""

import os
import subprocess
import sys

import pytest
from tests.workflows import python

from slipwarp.data import read_field
from slipwarp.weights import ROOT


@pytest.fixture(scope="module")
def installed(tmp_path_factory, user_env):
    folder = tmp_path_factory.mktemp("site packages")
    options = "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", folder
    subprocess.run([sys.executable, "-m", "pip", "install", *options, ROOT], check=True, env=user_env)
    return folder


def test_where_no_cache_can_be_written_the_kernels_still_run(installed, user_env, tmp_path):
    # A file in a folder's place stops root too, which permissions do not.
    blocked = installed / "slipwarp/kernels/__pycache__"
    blocked.touch(exist_ok=False)
    env = user_env | {"PYTHONPATH": str(installed), "HOME": os.devnull, "XDG_CACHE_HOME": os.devnull}
    env.pop("NUMBA_CACHE_DIR", None)
    script = (
        "import torch, slipwarp.kernels as k; print(k.__file__, k.blur(torch.ones(1, 1, 9, 9, 9), 1.0).max().item())"
    )
    done = python("-c", script, cwd=tmp_path, env=env)
    blocked.unlink()
    assert done.returncode == 0, done.stderr
    path, value = done.stdout.rsplit(maxsplit=1)
    assert path.startswith(str(installed)) and float(value) == pytest.approx(1, abs=1e-3)


def test_the_command_runs_from_any_folder_with_the_wheels_weights(
    installed, lend_kernels, bare_python, user_env, breath_files, breath_results, tmp_path
):
    lend_kernels(installed / "slipwarp")
    command = [bare_python, installed / "bin/slipwarp", "register", *breath_files, "out", "--preset", "fast"]
    subprocess.run(command, check=True, cwd=tmp_path, env=user_env | {"PYTHONPATH": str(installed)})
    difference = read_field(tmp_path / "out/field.nii.gz").vectors_mm - breath_results["lung"].field.vectors_mm.cpu()
    assert difference.abs().mean() < 0.03
