"""Result folders with a known field, and commands run in this process."""

import json
import sys
from unittest.mock import patch

from slipwarp.cli import main
from slipwarp.data import write_field
from slipwarp.data.stored import described_grid


def stored_result(folder, field, moving_grid, failure=None, **sources):
    """Without `moving_grid`, as slipwarp 0.1 wrote it. `fixed` and `moving` add to the scans' records."""
    folder.mkdir(parents=True)
    write_field(field, folder / "field.nii.gz")
    record = {"format_version": 1, "failure": failure}
    if moving_grid is not None:
        grids = {"fixed": field.grid, "moving": moving_grid}
        record["inputs"] = {side: described_grid(grid) | sources.get(side, {}) for side, grid in grids.items()}
    (folder / "result.json").write_text(json.dumps(record))
    return folder


def command(*words):
    with patch.object(sys, "argv", ["slipwarp", *map(str, words)]), patch.object(sys, "excepthook"):
        main()
