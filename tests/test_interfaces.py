"""The command line, the Python call and the bundle: one pipeline, clear errors, and whole outputs."""

import errno
import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.transforms import LoadImage
from tests.workflows import bundle, configs, python
from torch.testing import assert_close

import slipwarp
from slipwarp import InputError
from slipwarp.commands.demo import demo
from slipwarp.commands.register import register
from slipwarp.data import read_field, read_image, write_image
from slipwarp.data.stored import FILES
from slipwarp.inferers import RegistrationInferer
from slipwarp.metrics import landmark_errors_mm
from slipwarp.weights import shipped


@pytest.fixture(scope="module")
def result(breath_files):
    return slipwarp.register(*breath_files)


def record(folder):
    return json.loads((folder / "result.json").read_text())


def test_the_defaults_pick_the_lung_model_and_end_under_a_millimetre(result, breath):
    assert result.settings["model"] == "lung"
    assert landmark_errors_mm(result.field, *breath.landmarks()).mean() < 1


def test_the_command_gives_the_python_calls_field_in_a_folder_named_like_a_number(result, breath_files, tmp_path):
    done = python("-m", "slipwarp", "register", *breath_files, "001", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "") and "Model lung" in done.stdout
    assert sorted(path.name for path in (tmp_path / "001").iterdir()) == sorted([*FILES, "report.html"])
    assert torch.equal(read_field(tmp_path / "001/field.nii.gz").vectors_mm, result.field.vectors_mm)
    assert record(tmp_path / "001")["format_version"] == 1
    assert record(tmp_path / "001")["quality"] == pytest.approx(result.quality, abs=1e-4)


@pytest.mark.parametrize("model", ["lung", "body"])
def test_the_bundle_takes_a_yaml_overlay_and_gives_the_python_calls_field(model, breath_files, tmp_path):
    overlay = tmp_path / "mine.yaml"
    overlay.write_text("regulariser::terms::total_variation::weight: 0.5\n")
    arguments = "--fixed", breath_files[0], "--moving", breath_files[1], "--output_dir", tmp_path
    done = bundle("inference", [*configs(model, "inference", "fast"), str(overlay)], *arguments, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    expected = slipwarp.register(*breath_files, model, "fast", overlays=overlay)
    assert torch.equal(read_field(tmp_path / "field.nii.gz").vectors_mm, expected.field.vectors_mm)
    assert record(tmp_path)["settings"] == expected.settings
    assert expected.settings["inferer"]["refinement"]["regulariser"]["weights"]["total_variation"] == 0.5


def test_images_in_memory_give_the_files_field(result, breath_files):
    import itk

    for load in (nib.load, LoadImage(ensure_channel_first=True), lambda path: itk.imread(str(path))):
        field = slipwarp.register(*map(load, breath_files)).field
        assert (field.vectors_mm - result.field.vectors_mm).abs().max() < 0.1


def test_the_progress_bar_shows_on_request_only(breath_files, capfd):
    for progress in (False, True):
        slipwarp.register(*breath_files, preset="fast", progress=progress)
        assert ("Refining" in capfd.readouterr().err) == progress


def test_saved_blocks_add_up_to_the_field(breath_files, tmp_path):
    result = slipwarp.register(*breath_files, "body", "fast", save_blocks=True)
    result.save(tmp_path)
    names = "coarse", "affine", "thorax", "abdomen", "wholebody", "refinement"
    total = sum(read_field(tmp_path / f"field_{name}.nii.gz").vectors_mm for name in names)
    assert_close(total, result.field.vectors_mm, atol=1e-4, rtol=0)
    assert torch.equal(read_image(tmp_path / "warped_refinement.nii.gz").values, result.warped.values)


@pytest.mark.parametrize("interface", ["command", "bundle"])
def test_bad_input_ends_in_one_line_and_a_failing_status(interface, breath_files, tmp_path):
    bad = tmp_path / "holes.nii.gz"
    nib.save(nib.Nifti1Image(np.full((8, 8, 8), np.nan, np.float32), np.eye(4)), bad)
    if interface == "command":
        done = python("-m", "slipwarp", "register", breath_files[0], bad, tmp_path / "out")
        assert done.stderr.count("\n") == 1
    else:
        done = bundle(
            "inference", configs("lung", "inference"), "--fixed", breath_files[0], "--moving", bad, cwd=tmp_path
        )
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith(f"slipwarp: Cannot use {bad}: 512 of its values are NaN")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "quick"}, "no preset 'quick'"),
        ({"model": "brain"}, "no model 'brain'"),
        ({"devise": "cpu"}, "no option 'devise'. Did you mean 'device'"),
        ({"device": "abacus"}, "device 'abacus'"),
        ({"save_blocks": "perhaps"}, "takes true or false"),
        ({"report": True}, "save.folder, report=True"),
        ({"stop_after": "lunch"}, "stop_after must be"),
        ({"similarity::sigmaa": 2}, "sigmaa"),
        ({"levels": [{"spacing": 2, "steps": 5}]}, "needs spacing_mm"),
        ({"overlays": "nowhere.yaml"}, "nowhere.yaml"),
        ({"weights": "nowhere.pt"}, "nowhere.pt: there is no such file"),
        ({"weights": shipped("lung/paper.pt")}, "do not fit"),
        ({"weights": __file__}, "damaged"),
    ],
)
def test_a_wrong_option_is_named(breath_files, options, message):
    with pytest.raises(InputError, match=message):
        slipwarp.register(*breath_files, **options)


@pytest.mark.parametrize("model", ["auto", "lung"])
def test_an_input_is_never_overwritten(breath_files, tmp_path, model):
    moving = shutil.copy(breath_files[1], tmp_path / "warped.nii.gz")
    with pytest.raises(InputError, match="one of the inputs"):
        register(str(breath_files[0]), str(moving), str(tmp_path), model=model)
    with pytest.raises(InputError, match="one of the inputs"):
        slipwarp.register(breath_files[0], moving, model, "network").save(tmp_path)
    assert moving.read_bytes() == breath_files[1].read_bytes()


def test_a_full_disk_leaves_the_earlier_result_as_it_was(result, tmp_path, monkeypatch):
    for name in FILES:
        (tmp_path / name).write_text("earlier")

    def fail(image, path):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("slipwarp.result.write_image", fail)
    with pytest.raises(InputError, match="No space left"):
        result.save(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(FILES, "earlier")


def test_a_write_that_the_system_cuts_short_leaves_the_earlier_result_as_it_was(result, tmp_path):
    resource = pytest.importorskip("resource")
    result.save(tmp_path, report=True)
    earlier, limits = (
        {path: path.read_bytes() for path in tmp_path.iterdir()},
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(earlier[tmp_path / "field.nii.gz"]) - 100, limits[1]))
    try:
        with pytest.raises(InputError, match=r"Cannot write to .*: File too large"):
            result.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == earlier


def test_help_does_not_load_torch():
    done = python("-X", "importtime", "-m", "slipwarp", "register", "--help")
    assert "--preset" in done.stderr + done.stdout and " torch\n" not in done.stderr


def test_the_demo_prints_the_error_before_and_after(tmp_path, capsys):
    demo(str(tmp_path), "network")
    words = capsys.readouterr().out.split("Error in the lungs: ")[1].split()
    assert float(words[0]) > 5 and float(words[3]) < 1


def test_the_file_of_an_image_in_memory_is_not_overwritten_either(breath_files, tmp_path):
    moving = nib.load(shutil.copy(breath_files[1], tmp_path / "warped.nii.gz"))
    with pytest.raises(InputError, match="one of the inputs"):
        slipwarp.register(breath_files[0], moving, preset="network").save(tmp_path)


def test_scans_that_share_no_anatomy_are_reported_as_failed(breath, result, tmp_path):
    paths = [str(tmp_path / name) for name in ("abdomen.nii", "chest.nii")]
    for slices, path in zip((slice(0, 12), slice(45, 70)), paths, strict=True):
        write_image(breath.fixed.cropped((slices, slice(None), slice(None))), path)
    with pytest.raises(InputError, match="failed"):
        register(*paths, str(tmp_path / "out"))
    assert record(tmp_path / "out")["failure"] and result.failure is None


def test_a_repeated_option_is_refused_and_not_dropped():
    done = python("-m", "slipwarp", "register", "a", "b", "c", "--fixed-mask", "one", "--fixed_mask=two")
    assert (done.returncode, done.stderr) == (1, "slipwarp: --fixed_mask is given 2 times. Give it once.\n")


def test_a_gpu_that_runs_out_of_memory_leaves_the_work_to_the_cpu(breath, monkeypatch):
    estimate, devices = RegistrationInferer.estimate, []

    def full_at_first(self, *arguments, device, **options):
        devices.append(str(device))
        if len(devices) == 1:
            raise torch.OutOfMemoryError
        return estimate(self, *arguments, device=device, **options)

    monkeypatch.setattr(RegistrationInferer, "estimate", full_at_first)
    with pytest.warns(UserWarning, match="too little memory"):
        result = slipwarp.register(breath.fixed, breath.moving, "lung", "network")
    assert devices[1:] == [result.settings["device"]] == ["cpu"]
    assert landmark_errors_mm(result.field, *breath.landmarks()).mean() < 1
