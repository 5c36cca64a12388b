"""Carries a landmark file."""

from pathlib import Path

import numpy as np

from slipwarp.data.carrier import Carrier
from slipwarp.data.points import FRAMES, Landmarks, outside, write_landmarks
from slipwarp.data.stored import recorded_grid
from slipwarp.errors import InputError


def carry_landmarks(carrier: Carrier, path: Path, output: Path, frame: str | None, force: bool) -> list[str]:
    """Write `output`, and return notes to show."""
    landmarks = Landmarks.read(path, frame, carrier.source)
    placed, points = landmarks.placed, landmarks.points_mm.copy()
    beyond = np.zeros(len(points), bool)
    points[placed], beyond[placed] = carrier.traced(points[placed])
    start = "fixed" if carrier.links[0].inverse else "moving"
    clause = outside(landmarks, f"the {start} scan", recorded_grid(carrier.source))
    clause = clause or outside(landmarks, "the registered region", beyond=beyond)
    if clause and not force:
        raise InputError(f"Cannot use {path}: {clause}. Check --frame and --inverse, or add --force.")
    written = write_landmarks(landmarks, points, output, carrier.target)
    converted = f" and written as {FRAMES[written]}" * (written != landmarks.frame)
    notes = [f"Carried {np.count_nonzero(placed)} points of {path}, read as {FRAMES[landmarks.frame]}{converted}."]
    return notes + ([f"Their motion is extrapolated where, {clause}."] if clause else [])
