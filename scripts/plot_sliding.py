"""Draws the head-to-foot motion that several settings find at the lung and spine, beside the true one.

    python scripts/plot_sliding.py SCAN OUT.png SETTINGS.json

SCAN is a chest CT, which is given a synthetic breath. SETTINGS.json maps each panel's title to keyword arguments of
`slipwarp.register`.
"""

import json
from pathlib import Path

import fire
import matplotlib.pyplot as plt
import numpy as np

import slipwarp
from slipwarp.anatomy import Cavity
from slipwarp.data import read_image
from slipwarp.inferers.scan import Scan
from slipwarp.synthesis import breathe

_DIAPHRAGM_MM = 18.0


def main(scan: str, out: str, settings: str) -> None:
    source = Scan.prepare(read_image(scan), 2.0)
    source = source.unmasked or source
    if source.lungs is None:
        raise slipwarp.InputError(f"Cannot use {scan}: it shows no lungs.")
    grid = source.image.grid
    pair = breathe(
        source.image, source.lungs, Cavity.around(source.lungs), grid, np.random.RandomState(0), _DIAPHRAGM_MM
    )
    fields = {"True motion": pair.truth}
    for title, options in json.loads(Path(settings).read_text(encoding="utf-8")).items():
        fields[title] = slipwarp.register(pair.fixed, pair.moving, "lung", **options).field
    rows = np.flatnonzero(pair.lungs.values.amax((0, 2)))
    row = rows[-1] - round(35 / grid.spacing_mm[1])  # Far enough back to cut the spine.
    columns = -(-len(fields) // 2)
    figure, axes = plt.subplots(2, columns, figsize=(3 * columns, 6), layout="constrained")
    view = {"origin": "lower", "aspect": grid.spacing_mm[0] / grid.spacing_mm[2]}
    for axis in axes.flat:
        axis.axis("off")
    for axis, (title, field) in zip(axes.flat, fields.items(), strict=False):
        axis.imshow(pair.fixed.values[:, row], "gray", vmin=-1000, vmax=500, **view)
        motion = np.ma.masked_where(source.body.rescaled(grid).values[:, row] < 0.5, field.vectors_mm[2, :, row])
        colours = axis.imshow(motion, "viridis", vmin=-2, vmax=1.3 * _DIAPHRAGM_MM, alpha=0.75, **view)
        axis.set_title(title, fontsize=10)
    figure.colorbar(colours, ax=axes, label="Motion towards the head, mm", shrink=0.6)
    figure.savefig(out, dpi=90)


if __name__ == "__main__":
    fire.Fire(main)
