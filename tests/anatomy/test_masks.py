import numpy as np
import pytest
import torch

from slipwarp.anatomy import Cavity, body_and_lungs, is_chest_scan, why_not_hounsfield
from slipwarp.data import read_image
from slipwarp.geometry import Image


def dice(a, b):
    return 2 * (a & b).sum() / (a.sum() + b.sum())


def test_the_phantoms_lungs_are_found(breath):
    assert dice(body_and_lungs(breath.fixed)[1], breath.lungs.values > 0) > 0.95


def test_a_lung_that_the_field_of_view_cuts_open_is_found(breath):
    box = np.s_[:, :, :28]
    assert dice(body_and_lungs(breath.fixed.cropped(box))[1], breath.lungs.values[box] > 0) > 0.93


def test_a_hollow_couch_is_neither_body_nor_lung(phantom):
    scan = phantom.scan(phantom.grid(3.0).reindexed((100, 104, 110)))
    scan.values[:, 84:102, 5:-5] = 200
    scan.values[:, 85:101, 6:-6] = -950
    body, lungs = body_and_lungs(scan)
    assert not body[:, 83:].any() and not lungs[:, 83:].any()
    assert lungs.any()


def test_the_cavity_follows_the_chest_wall_beside_the_lungs(phantom):
    labels = phantom.labels(3.0)
    lungs = Image((labels.values == 1).float(), labels.grid)
    true, found = phantom.cavity.depth_mm(labels.grid), Cavity.around(lungs).depth_mm(labels.grid)
    assert (found - true)[(lungs.values > 0) & (true < 5)].abs().median() < 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda hu: hu + 1024, "1024"),
        (lambda hu: (hu + 1000) / 2000, "only span"),
        (lambda hu: (hu + 1100).clamp(max=700), "no negative"),
    ],
)
def test_other_units_are_told_from_hounsfield(breath, change, cause):
    assert why_not_hounsfield(breath.fixed.values) is None
    assert cause in why_not_hounsfield(change(breath.fixed.values))


def test_padding_far_below_air_is_still_hounsfield(breath):
    assert why_not_hounsfield(torch.where(breath.fixed.values < -980, -3024, breath.fixed.values)) is None


def test_real_chest_scans_are_told_from_the_rest(real_data):
    chests = [*real_data.glob("chest/*.gz"), *real_data.glob("lung/[cf4]*/*.gz"), real_data / "body/chest.nii.gz"]
    others = [path for path in real_data.glob("body/*.gz") if "labels" not in path.name and path not in chests]
    assert [path.name for path in chests if not is_chest_scan(read_image(path))] == []
    assert [path.name for path in others if is_chest_scan(read_image(path))] == []
