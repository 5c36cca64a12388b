"""A first result that needs no data."""

import sys
from pathlib import Path

import numpy as np

from slipwarp.api import register
from slipwarp.data import write_image
from slipwarp.data.outputs import staged
from slipwarp.metrics import compare_slip, landmark_errors_mm
from slipwarp.pipeline import save_and_report
from slipwarp.synthesis import Phantom

_SCANS = ("phantom_inhale.nii.gz", "phantom_exhale.nii.gz")


def run_demo(folder: Path, preset: str) -> None:
    print("Drawing a breathing torso. The first run also compiles the kernels.", flush=True)
    pair = Phantom().pair()
    with staged(folder, _SCANS) as scratch:
        for scan, name in zip((pair.fixed, pair.moving), _SCANS, strict=True):
            write_image(scan, scratch / name)
    result = register(folder / _SCANS[0], folder / _SCANS[1], "lung", preset, progress=sys.stderr.isatty())
    save_and_report(result, folder)
    points = pair.landmarks()
    before, after = np.linalg.norm(np.subtract(*points), axis=1), landmark_errors_mm(result.field, *points)
    slip = compare_slip(result.field, pair.truth, pair.lungs)
    print(f"Error in the lungs: {before.mean():.2f} mm before, {after.mean():.2f} mm after.")
    print(f"Slip at the pleura: {slip.kept:.0%} of {slip.true_mm:.1f} mm kept; gap or overlap {slip.gap_mm:.2f} mm.")
