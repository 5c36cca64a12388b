"""A real MONAI Label server, on this machine only. `make test` builds its environment."""

import json
import os
import shutil
import socket
import subprocess
import time
from email import message_from_bytes
from pathlib import Path

import pytest
import requests
import torch

from slipwarp.commands.register import register
from slipwarp.data import read_field, read_image, write_image
from slipwarp.geometry import Image
from slipwarp.synthesis import Phantom
from slipwarp.weights import ROOT, shipped

NAMES = {"lung": "lung_ct_sliding_registration", "body": "wholebody_ct_registration"}
ENVIRONMENT = Path(os.environ.get("SLIPWARP_LABEL_ENV", ROOT / ".label"))
pytestmark = pytest.mark.skipif(
    "SLIPWARP_LABEL_ENV" not in os.environ and not ENVIRONMENT.is_dir(),
    reason="Run scripts/make_label_env.py .label first.",
)


@pytest.fixture(scope="module")
def studies(phantom, breath, tmp_path_factory):
    """The moving scan has another grid and axis order than the fixed one."""
    folder = tmp_path_factory.mktemp("label studies") / "scans"
    (folder / "labels/final").mkdir(parents=True)
    exhale = breath.moving.axial().cropped((slice(2, None), slice(1, None), slice(None, -1)))
    other = Phantom(3)
    second = other.pair(4.0).moving
    write_image(breath.fixed, folder / "inhale.nii.gz")
    for name, scan, source in (("exhale", exhale, phantom), ("001#2", second, other)):
        write_image(scan, folder / f"{name}.nii.gz")
        write_image(source.labels(scan.grid), folder / f"labels/final/{name}.nii.gz")
    write_image(exhale, folder.parent / "private.nii.gz")
    return folder


@pytest.fixture(scope="module")
def app(lend_kernels, tmp_path_factory):
    """The script's own app, but with today's bundles and short epochs, in a folder that the tests may change."""
    folder = tmp_path_factory.mktemp("label server")
    (folder / "venv").symlink_to(ENVIRONMENT.resolve() / "venv")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "scripts")
        from make_label_env import make_server
    make_server(folder)
    for name in NAMES.values():
        lend_kernels(folder / "app/model" / name / "slipwarp")
        overlay = folder / "app/model" / name / "configs/label_train.json"
        overlay.write_text(json.dumps(json.loads(overlay.read_text()) | {"steps_per_epoch": 2}))
    return folder


@pytest.fixture(scope="module")
def server(app, studies, user_env):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [app / "start", studies, "--port", str(port), "--conf", "labels", "lung,liver,kidney,pancreas,spleen,rib"]
    session = requests.Session()
    session.trust_env = False  # No proxy.

    def call(method, route, **options):
        return session.request(method, f"http://127.0.0.1:{port}/{route}", timeout=600, **options)

    def listens():
        assert process.poll() is None, (app / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (app / "log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=app, env=user_env)
        try:
            wait_until(listens)
            yield call
            call("DELETE", "train/")
        finally:
            process.kill()
            process.wait()


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.2)
    pytest.fail("The server did not get there.")


def infer(server, model="lung", image="inhale", output="image", **params):
    query = {"image": image, "output": output}
    return server("POST", f"infer/{NAMES[model]}", params=query, data={"params": json.dumps(params)})


def saved(response, path):
    assert response.status_code == 200, response.text
    path.write_bytes(response.content)
    return path


def train(server, model, **params):
    assert server("POST", f"train/{NAMES[model]}", json=params).status_code == 200
    wait_until(lambda: server("GET", "train/").json()["status"] not in ("SUBMITTED", "RUNNING"))
    task = server("GET", "train/").json()
    return task["status"], "\n".join(task["details"])


def test_the_stock_app_offers_both_bundles_with_the_labelled_scans(server):
    info = server("GET", "info/").json()
    assert set(info["models"]) == set(info["trainers"]) == set(NAMES.values())
    assert info["labels"] == ["lung", "liver", "kidney", "pancreas", "spleen", "rib"]
    assert info["models"][NAMES["lung"]]["config"]["moving"] == ["", "001#2", "exhale"]


@pytest.mark.parametrize(("model", "preset"), [("lung", {}), ("body", {"preset": "fast"})])
def test_the_labels_are_carried_as_by_the_commands_field(server, studies, model, preset, phantom, breath, tmp_path):
    register(str(studies / "inhale.nii.gz"), str(studies / "exhale.nii.gz"), str(tmp_path), model=model, **preset)
    before = read_image(studies / "labels/final/exhale.nii.gz")
    expected = read_field(tmp_path / "field.nii.gz").warp_labels(before).values
    labels = read_image(saved(infer(server, model, moving="exhale", **preset), tmp_path / "labels.nii.gz"))
    assert labels.values.dtype == torch.uint8 and labels.grid.matches(breath.fixed.grid)
    assert (labels.values != expected).sum() < 0.002 * expected.count_nonzero()
    truth = phantom.labels(breath.fixed.grid, breath.truth).values
    unregistered = before.resampled(breath.fixed.grid, fill=0, nearest=True).values
    assert (labels.values != truth).sum() < 0.5 * (unregistered != truth).sum()


def test_on_request_the_field_or_the_warped_scan_is_the_commands(server, studies, tmp_path):
    register(str(studies / "inhale.nii.gz"), str(studies / "exhale.nii.gz"), str(tmp_path), preset="fast")
    field, warped = (
        saved(infer(server, moving="exhale", preset="fast", result=name), tmp_path / f"served_{name}.nii.gz")
        for name in ("field", "warped")
    )
    assert (read_field(field).vectors_mm - read_field(tmp_path / "field.nii.gz").vectors_mm).abs().mean() < 0.03
    assert (read_image(warped).values - read_image(tmp_path / "warped.nii.gz").values).abs().mean() < 1


def test_a_request_in_the_form_of_3d_slicers_gets_nrrd_and_the_labels_names(server, tmp_path):
    import SimpleITK as sitk

    offered = server("GET", "info/").json()["models"][NAMES["lung"]]["config"]
    params = {key: value[0] if isinstance(value, list) else value for key, value in offered.items()}
    params |= {"moving": "exhale", "preset": "network"}
    response = infer(server, output="all", **params, result_extension=".nrrd", result_dtype="uint8")
    message = message_from_bytes(f"Content-Type: {response.headers['content-type']}\n\n".encode() + response.content)
    record, image = (part.get_payload(decode=True) for part in message.get_payload())
    assert json.loads(record)["label_names"]["rib"] == 6
    (tmp_path / "labels.nrrd").write_bytes(image)
    nrrd = sitk.ReadImage(str(tmp_path / "labels.nrrd"))
    nifti = sitk.ReadImage(str(saved(infer(server, **params), tmp_path / "labels.nii.gz")))
    assert nrrd.GetPixelID() == sitk.sitkUInt8 and sitk.GetArrayFromImage(nrrd == nifti).all()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({}, "There is no moving scan"),
        ({"moving": "exhail"}, "moving scan 'exhail' is not in the datastore"),
        ({"moving": "exhale", "image": "inhail"}, "fixed scan is not in the datastore"),
        ({"moving": "inhale"}, "has no labels with the tag 'final'"),
        ({"moving": "exhale", "result": "dose"}, "result must be one of"),
        ({"moving": "exhale", "result_extension": ".png"}, "must be one of .nii.gz, .nii"),
        ({"moving": "exhale", "result": "warped", "save_label": True}, "Only labels can be saved"),
        ({"moving": "exhale", "device": "abacus"}, "no device 'abacus'"),
        ({"moving": "exhale", "model_filename": "absent.pt"}, "no weights 'absent.pt'"),
        ({"moving": "exhale", "model_filename": "paper.pt"}, "they do not fit"),
    ],
)
def test_a_bad_request_gets_its_cause(server, params, message):
    response = infer(server, **params)
    assert response.status_code == 400 and message in response.json()["detail"]


def test_a_request_cannot_name_a_file_outside_the_datastore(server, studies):
    private = studies.parent / "private.nii.gz"
    shutil.copy(shipped("lung/model.pt"), studies.parent / "private.pt")
    for params in (
        {"moving": str(private), "result": "warped"},
        {"moving": "../private", "result": "warped"},
        {"moving": str(studies / "../private.nii.gz"), "result": "warped"},
        {"moving": "exhale", "image": str(private)},
        {"moving": "exhale", "label": str(private)},
        {"moving": "exhale", "moving_tag": "../.."},
        {"moving": "exhale", "model_filename": str(studies.parent / "private.pt")},
    ):
        assert infer(server, **params).status_code == 400, params


def test_a_web_page_from_elsewhere_cannot_use_the_server(server):
    own = server("GET", "info/").url.removesuffix("/info/")
    for origin, status in ((own, 200), ("http://127.0.0.1:1", 403), ("null", 403)):
        assert server("GET", "datastore/image?image=inhale", headers={"Origin": origin}).status_code == status


def test_labels_that_do_not_fit_a_byte_are_refused(server, studies, tmp_path):
    labels = read_image(studies / "labels/final/exhale.nii.gz")
    write_image(Image(labels.values.short() * 256, labels.grid), tmp_path / "wide.nii.gz")
    upload = {"label": ("wide.nii.gz", (tmp_path / "wide.nii.gz").read_bytes())}
    assert server("PUT", "datastore/label", params={"image": "exhale", "tag": "wide"}, files=upload).ok
    assert "from 0 to 255" in infer(server, moving="exhale", moving_tag="wide").json()["detail"]


def test_a_batch_stores_the_carried_labels_for_each_unlabelled_scan(server, studies):
    params = {"moving": "exhale", "preset": "network", "multi_gpu": False}
    response = server("POST", f"batch/infer/{NAMES['lung']}?images=unlabeled&run_sync=true", json=params)
    assert response.status_code == 200, response.text
    (stored,) = (studies / "labels/original").iterdir()
    assert stored.name == "inhale.nii.gz" and read_image(stored).values.any()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"model_filename": "absent.pt"}, "Cannot fine-tune: there are no such weights"),
        ({"model_filename": shipped("lung/model.pt")}, "There are no weights"),
        ({"max_epochs": "many"}, "max_epochs must be"),
    ],
)
def test_fine_tuning_never_starts_from_other_weights_or_bad_options(server, app, params, message):
    response = server("POST", f"train/{NAMES['lung']}?run_sync=true", json=params)
    assert not response.ok
    wait_until(lambda: message in (app / "log").read_text())


@pytest.mark.parametrize(
    "params",
    [{"max_epochs": "$1 + 1"}, {"preset": "%other.json"}, {"moving": {"_target_": "dict"}}, {"run_id": "inferer"}],
)
def test_a_request_to_train_is_never_read_as_config(server, params):
    response = server("POST", f"train/{NAMES['lung']}", json=params)
    assert response.status_code == 400 and "plain values only" in response.json()["detail"]


@pytest.mark.parametrize(("model", "params"), [("lung", {"val_split": 0.5, "run_id": ""}), ("body", {})])
def test_fine_tuning_starts_from_the_shipped_weights_keeps_them_and_is_served(server, app, model, params):
    status, log = train(server, model, max_epochs=1, **params)
    assert status == "DONE", log
    bundle = app / "app/model" / NAMES[model]
    assert (bundle / "models/model.pt").read_bytes() == Path(shipped(f"{model}/model.pt")).read_bytes()
    (last,) = bundle.glob("fine_tuning/*/last.pt" if model == "lung" else "fine_tuning/*/organs/last.pt")
    before, prefix = torch.load(bundle / "models/model.pt"), "" if model == "lung" else "organs."
    after = torch.load(last)["network"]
    changes = [(after[key] - before[prefix + key]).abs().max() for key in after if key.endswith("weight")]
    assert 0 < max(changes) < 0.01
    record = infer(server, model, output="json", moving="exhale", preset="network", model_filename="fine_tuned.pt")
    assert record.json()["weights"] == "fine_tuned.pt"
