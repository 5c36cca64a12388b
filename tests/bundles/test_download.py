"""The built zips, as a user gets and runs them: without an install, and in a path with a space."""

import hashlib
import json
import re
import shutil
import subprocess
import tomllib
import zipfile

import pytest
import torch
from monai.bundle import ckpt_export, download, verify_net_in_out
from monai.utils import first
from tests.workflows import parsed, python
from torch.testing import assert_close

import slipwarp
from slipwarp.data import read_image
from slipwarp.networks import network_input
from slipwarp.weights import ROOT, shipped, with_weights

NAMES = {"lung": "lung_ct_sliding_registration", "body": "wholebody_ct_registration"}
pytestmark = pytest.mark.filterwarnings("ignore:No hash value", "ignore:`torch.jit")


@pytest.fixture(scope="module")
def bundles(archives, lend_kernels, tmp_path_factory):
    folder = tmp_path_factory.mktemp("my bundles")
    for name in NAMES.values():
        download(name=name, url=first(archives.glob(f"{name}_v*.zip")).as_uri(), bundle_dir=folder, progress=False)
        lend_kernels(folder / name / "slipwarp")
    return {model: folder / name for model, name in NAMES.items()}


@pytest.fixture
def run(bare_python, user_env, tmp_path):
    def run(*arguments, succeeds=True):
        command = [bare_python, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", cwd=tmp_path, env=user_env)
        assert (done.returncode == 0) == succeeds, done.stderr
        return done

    return run


def workflow(name, root, *configs):
    files = [str(root / "configs" / f"{config}.json") for config in configs]
    return "-m", "monai.bundle", "run", name, "--config_file", files


def listed(checksums):
    return {line[66:]: line[:64] for line in checksums.read_text().splitlines()}


def test_a_second_build_has_the_published_checksums(archives, tmp_path):
    python(ROOT / "scripts/build_bundles.py", tmp_path, check=True)
    again = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in tmp_path.glob("*.zip")}
    assert len(again) == 2 and again == listed(archives / "SHA256SUMS")


@pytest.mark.parametrize("model", NAMES)
def test_a_bundle_has_the_zoos_layout_and_a_checksum_for_each_file(archives, bundles, model):
    root, sums = bundles[model], listed(bundles[model] / "SHA256SUMS")
    packed = zipfile.ZipFile(first(archives.glob(f"{root.name}_v{slipwarp.__version__}.zip"))).namelist()
    assert sorted(packed) == sorted(f"{root.name}/{name}" for name in [*sums, "SHA256SUMS"])
    assert all(hashlib.sha256((root / name).read_bytes()).hexdigest() == digest for name, digest in sums.items())
    configs = {f"configs/{name}.json" for name in ("metadata", "inference", "train", "evaluate")}
    assert sums.keys() >= {"LICENSE", "models/model.pt", "configs/logging.conf", *configs}
    assert "doi:10.7937" in (root / "docs/data_license.txt").read_text()
    links = re.findall(r"\]\((?!http)([^)#]+)", (root / "docs/README.md").read_text())
    assert links and all((root / "docs" / link).is_file() for link in links)


@pytest.mark.parametrize("model", NAMES)
def test_the_metadata_declares_the_packages_requirements_and_what_monais_schema_asks_for(bundles, model):
    metadata = json.loads((bundles[model] / "configs/metadata.json").read_text())
    lines = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert (bundles[model] / "requirements.txt").read_text().splitlines() == lines
    declared = {"monai", "torch", "numpy", *metadata["required_packages_version"]}
    assert declared == {re.match(r"[\w.-]+", line)[0].lower() for line in lines}
    assert metadata.keys() >= {
        "schema",
        "monai_version",
        "numpy_version",
        "task",
        "description",
        "authors",
        "copyright",
    }
    assert metadata["version"] in metadata["changelog"]


@pytest.mark.parametrize("model", NAMES)
def test_from_another_folder_a_bundle_writes_a_field_that_itk_applies(
    run, bundles, model, breath_files, breath_results, tmp_path
):
    import SimpleITK as sitk

    arguments = "--fixed", breath_files[0], "--moving", breath_files[1], "--output_dir", "001"
    (tmp_path / "slipwarp").mkdir()  # As beside a checkout.
    run(*workflow("inference", bundles[model], "inference", "fast"), *arguments)
    field = sitk.ReadImage(str(tmp_path / "001/field.nii.gz"), sitk.sitkVectorFloat64)
    vectors = torch.from_numpy(sitk.GetArrayFromImage(field)).permute(3, 2, 1, 0)
    assert (vectors - breath_results[model].field.vectors_mm).abs().mean() < 0.03
    fixed, moving = (sitk.ReadImage(str(path), sitk.sitkFloat32) for path in breath_files)
    by_itk = sitk.Resample(moving, fixed, sitk.DisplacementFieldTransform(field), sitk.sitkLinear, -1024)
    difference = torch.from_numpy(sitk.GetArrayFromImage(by_itk).T) - read_image(tmp_path / "001/warped.nii.gz").values
    assert difference[8:-8, 8:-8, 8:-8].abs().max() < 1


def test_a_bundle_trains_and_evaluates_its_new_weights(run, bundles, breath_files, tmp_path):
    (tmp_path / "2024/patient").mkdir(parents=True)
    for path in breath_files:
        shutil.copy(path, tmp_path / "2024/patient")
    short = "--epochs", 1, "--steps_per_epoch", 1, "--held_out", 0, "--train::dataset::patch", [32, 32, 32]
    run(*workflow("training", bundles["lung"], "train"), "--dataset_dir", "2024", "--output_dir", "1.50", *short)
    evaluating = workflow("evaluating", bundles["lung"], "inference", "network", "evaluate")
    run(*evaluating, "--dataset_dir", "2024", "--weights", "1.50/model.pt")
    assert "correlation" in (tmp_path / "out/lung_evaluation/summary.csv").read_text()


def test_one_process_loads_both_trained_networks_and_refuses_the_wrong_weights(run, bundles, tmp_path):
    script = """
import sys, torch, monai.bundle
folder, *names = sys.argv[1:]
torch.save([monai.bundle.load(name, bundle_dir=folder).state_dict() for name in names], "loaded.pt")
body = monai.bundle.create_workflow(config_file=f"{folder}/{names[1]}/configs/inference.json", workflow_type="infer")
print("Uses", body.parser.get_parsed_content("weights"))
monai.bundle.load(names[0], bundle_dir=folder, model_file="models/paper.pt")
"""
    done = run("-c", script, bundles["lung"].parent, *NAMES.values(), succeeds=False)
    for model, state in zip(NAMES, torch.load(tmp_path / "loaded.pt"), strict=True):
        assert_close(state, torch.load(shipped(f"{model}/model.pt")), rtol=0, atol=0, check_device=False)
    assert f"Uses {bundles['body']}/models/model.pt" in done.stdout
    assert "paper.pt: they do not fit" in done.stderr.splitlines()[-1]


def test_a_bundle_that_meets_another_slipwarp_says_so(bundles, tmp_path):
    root = shutil.copytree(bundles["lung"], tmp_path / "future", ignore=shutil.ignore_patterns("__pycache__"))
    metadata = root / "configs/metadata.json"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"version": "7.1.0"}))
    done = python(*workflow("inference", root, "inference"))
    assert done.returncode == 1
    assert f"needs slipwarp 7.1, but this process has {slipwarp.__version__}" in done.stderr.splitlines()[-1]


def test_the_networks_verify_and_export_to_torchscript_that_needs_no_slipwarp(run, bundles, breath, tmp_path):
    scans = (scan.axial().coarsened(8).values for scan in (breath.moving, breath.fixed))
    image = network_input(*scans)[None]
    torch.save(image, tmp_path / "image.pt")
    for model, root in bundles.items():
        files = {"config_file": str(root / "configs/inference.json"), "meta_file": str(root / "configs/metadata.json")}
        verify_net_in_out("network_def", **files)
        ckpt_export("network_def", str(tmp_path / f"{model}.ts"), str(root / "models/model.pt"), **files)
    script = """
import importlib.util, torch
assert getattr(importlib.util.find_spec("slipwarp"), "origin", None) is None  # An editable install leaves only data.
torch.save({m: torch.jit.load(f"{m}.ts")(torch.load("image.pt")).detach() for m in ("lung", "body")}, "fields.pt")
"""
    run("-c", script)
    for model, field in torch.load(tmp_path / "fields.pt").items():
        network = with_weights(
            parsed(model, "inference").get_parsed_content("network_def"), shipped(f"{model}/model.pt")
        )
        with torch.no_grad():
            expected = network(image)
        assert expected.abs().max() > 0.3
        assert_close(field, expected, atol=0.02, rtol=0)
