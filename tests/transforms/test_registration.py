import pickle

import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, LoadImage, Orientation, ResampleToMatch
from torch.testing import assert_close

import slipwarp
from slipwarp.networks import Warp
from slipwarp.transforms import Register, Registerd

QUICK = {"model": "lung", "preset": "network", "device": "cpu"}


@pytest.fixture(scope="module")
def result(breath):
    return slipwarp.register(breath.fixed, breath.moving, **QUICK)


def test_scans_in_any_orientation_come_out_on_the_fixed_grid_as_register_gives_them(breath, phantom, result):
    fixed, moving = breath.fixed.to_meta_tensor(), breath.moving.to_meta_tensor()
    labels = phantom.labels(breath.moving.grid.respaced(5.0), None)
    item = {"fixed": fixed, "moving": Orientation("IAL")(moving), "labels": labels.to_meta_tensor()}
    item["maps"] = MetaTensor(torch.cat([item["labels"] == 1, item["labels"] == 2]).as_tensor(), item["labels"].affine)
    modes = "bilinear", "nearest", "nearest", "nearest"
    keys = "moving", "labels", "maps", "absent"
    out = pickle.loads(pickle.dumps(Registerd(keys, "fixed", modes, "ddf", allow_missing_keys=True, **QUICK)))(item)
    assert (out["moving"][0] - result.warped.values).abs().mean() < 1
    assert (out["labels"][0] != result.field.warp(labels, "labels").values).float().mean() < 1e-3
    assert out["labels"].dtype == labels.values.dtype and torch.equal(out["maps"][1], out["labels"][0] == 2)
    assert (Warp()(moving[None], out["ddf"][None])[0] - out["moving"]).abs().median() < 0.01
    assert all(torch.equal(out[key].affine, fixed.affine) for key in ("moving", "labels", "ddf"))
    assert out["fixed"] is fixed and "ddf" not in item


@pytest.mark.parametrize("as_path", [False, True])
def test_the_array_form_aligns_to_an_atlas_and_keeps_the_moving_scans_name(breath_files, result, as_path):
    read = LoadImage(ensure_channel_first=True)
    fixed = read(breath_files[0])
    out = Compose([read, Register(breath_files[0] if as_path else fixed, **QUICK)])(breath_files[1])
    assert out.meta["filename_or_obj"] == str(breath_files[1]) and fixed.meta["filename_or_obj"] == str(breath_files[0])
    assert_close(out.affine, fixed.affine)
    assert (ResampleToMatch()(out, result.warped.to_meta_tensor())[0] - result.warped.values).abs().mean() < 1


def test_a_failed_registration_is_an_error_and_not_a_sample(breath, monkeypatch):
    monkeypatch.setattr(slipwarp.Result, "failure", "the scans show different regions")
    with pytest.raises(slipwarp.InputError, match="failed: the scans show"):
        Register(stop_after="translation", **QUICK)(breath.moving.to_meta_tensor(), breath.fixed.to_meta_tensor())


def test_a_mistyped_option_or_a_missing_key_is_an_error(breath):
    item = {"a": breath.moving.to_meta_tensor(), "b": breath.fixed.to_meta_tensor()}
    with pytest.raises(slipwarp.InputError, match="stop_aftr"):
        Registerd("a", "b", stop_aftr="rigid", **QUICK)(item)
    with pytest.raises(KeyError, match="labels"):
        Registerd(["a", "labels"], "b", **QUICK)(item)
