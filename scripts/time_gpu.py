"""Times each preset on a pair that is already in the GPU's memory, and compares its field with the CPU's.

python scripts/time_gpu.py [FIXED MOVING] [--model lung] [--shape '(256,256,128)'] [--repeats 5]

Without scans, it takes the phantom.
"""

import statistics
import time
from collections.abc import Sequence

import fire
import torch

from slipwarp.configuration import build_pipeline
from slipwarp.data import read_image
from slipwarp.geometry import Image
from slipwarp.synthesis import Phantom


def main(
    fixed: str | None = None,
    moving: str | None = None,
    model: str = "lung",
    presets: Sequence[str] = ("network", "fast", "best"),
    shape: tuple[int, int, int] = (256, 256, 128),
    repeats: int = 5,
) -> None:
    if fixed is None and moving is None:
        phantom = Phantom().pair()
        pair = phantom.fixed, phantom.moving
    else:
        pair = read_image(fixed), read_image(moving)
    scans = [scan.rescaled(scan.grid.resized(shape[::-1]), cubic=True) for scan in map(Image.axial, pair)]
    on_gpu = [scan.to("cuda") for scan in scans]
    print(torch.cuda.get_device_name(), f"PyTorch {torch.__version__}, {model} model, {shape}")
    for preset in presets:
        pipeline, runs = build_pipeline(model, preset, overrides={"device": "cuda"}), []
        for _ in range(repeats + 1):
            began = time.perf_counter()
            estimate = pipeline.inferer.estimate(on_gpu[0], on_gpu[1], pipeline.network)
            runs.append({"total": time.perf_counter() - began, **estimate.seconds})
        stages = ", ".join(f"{name} {1000 * statistics.median(run[name] for run in runs[1:]):.0f}" for name in runs[0])
        expected = build_pipeline(model, preset, overrides={"device": "cpu"})(scans[0], scans[1]).field
        apart = (estimate.field.vectors_mm.cpu() - expected.vectors_mm).norm(dim=0)[scans[0].values > -950].mean()
        print(f"{preset}: ms: {stages}; first run {runs[0]['total']:.1f} s; {apart:.3f} mm from the CPU's", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
