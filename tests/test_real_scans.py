"""Accuracy on real scans that no weights were trained on, with some room for other processors."""

import numpy as np
import pytest

import slipwarp
from slipwarp.data import read_image
from slipwarp.data.cohort import find_patients
from slipwarp.data.labels import ORGANS
from slipwarp.metrics import landmark_errors_mm, organ_overlap


@pytest.mark.parametrize(
    ("preset", "most_mm"), [("best", 1.06), ("fast", 1.12), ("network", 1.2), ("refine", 1.06), ("paper", 4.25)]
)
def test_landmark_error_on_a_4d_ct(real_data, preset, most_mm):
    (pair,) = (p for patient in find_patients(real_data / "lung.json") for p in patient.pairs if p.name == "creatis")
    result = slipwarp.register(pair.fixed.path, pair.moving.path, preset=preset)
    assert landmark_errors_mm(result.field, *pair.landmarks()).mean() < most_mm


@pytest.mark.parametrize("order", [1, -1])
def test_an_abdomen_is_found_in_a_neck_to_thigh_scan_in_both_directions(real_data, order):
    names = ["hcc_007_b", "tcga_thca_A4MA"][::order]
    result = slipwarp.register(*(real_data / f"body/{name}.nii.gz" for name in names), preset="fast")
    labels = (read_image(real_data / f"body/{name}_labels.nii.gz") for name in names)
    dice = organ_overlap(result.field, *labels, ORGANS)
    assert result.settings["model"] == "body"
    assert np.mean([dice[f"dice_{organ}"] for organ in ("liver", "kidney", "spleen")]) > 80


def test_cone_beam_ct_stays_with_its_planning_ct_whatever_its_origin(real_data):
    """The two were published aligned, so the field must undo the added offset, up to the bowel's motion."""
    cbct = read_image(real_data / "body/pancreas001_cbct.nii.gz")
    offset = np.eye(4)
    offset[:3, 3] = 40, -60, 150
    fixed = type(cbct)(cbct.values, cbct.grid.moved(np.linalg.inv(offset)))
    result = slipwarp.register(fixed, real_data / "body/pancreas001_ct.nii.gz")
    residual = result.field.vectors_mm.movedim(0, -1)[cbct.values > -300].numpy() - offset[:3, 3]
    assert np.median(np.linalg.norm(residual, axis=1)) < 12 and result.quality["correlation_after"] > 0.6
