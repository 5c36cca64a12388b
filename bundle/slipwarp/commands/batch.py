"""`slipwarp batch`."""

import os
from collections import Counter
from typing import Any

from fire.decorators import SetParseFn

from slipwarp.errors import InputError


@SetParseFn(str, "pairs", "out_dir", "overlay", "weights")
def batch(
    pairs: str,
    out_dir: str,
    *unexpected: str,
    model: str = "auto",
    preset: str = "best",
    guide_by_labels: bool = False,
    frame: str = "",
    overlay: str = "",
    report: bool = True,
    **config: Any,
) -> None:
    """Register a list of pairs, each into a folder of its own, and write summary.csv. Run it again to resume.

    Args:
        pairs: CSV or JSON with the columns fixed and moving, and perhaps name, masks, landmarks and labels.
        out_dir: The folder for the results.
        unexpected: Nothing; further words are an error.
        model: lung, body, or auto, which chooses for each pair.
        preset: best, fast, network, refine (no weights; also for MR and PET) or paper.
        guide_by_labels: The list's organ labels guide the body model. Otherwise they only score the result.
        frame: Of landmark files that state none: lps, ras, index0, index1 or index1_flipped.
        overlay: A JSON or YAML file to lay over the config.
        report: With --noreport or --report false, each pair's report.html is left out.
        config: Any entry of the config, such as --device or --weights.
    """
    if unexpected:
        raise InputError(f"Expected PAIRS OUT_DIR, but also got {unexpected[0]}. Put quotes around paths with spaces.")
    from slipwarp.batching import register_batch
    from slipwarp.batching.jobs import SUMMARY
    from slipwarp.pipeline import is_on

    switches = {"report": config.pop("_report", report), "guide_by_labels": guide_by_labels}
    options: dict[str, Any] = {name: is_on(value, name) for name, value in switches.items()}
    options |= {"frame": frame or None, "overlays": overlay or (), "on_pair": _show} | config
    rows = register_batch(pairs, out_dir, model, preset, **options)
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0":
        return  # If this process ended in an error, torchrun would stop the first one before it wrote the summary.
    counts, summary = Counter(row["status"] for row in rows), os.path.join(out_dir, SUMMARY)  # noqa: PTH118
    print(f"{', '.join(f'{count} {status}' for status, count in counts.items())}. Wrote {summary}")
    if counts["ok"] < len(rows):
        raise InputError(f"{len(rows) - counts['ok']} of {len(rows)} pairs did not succeed; {summary} says why.")


def _show(row: dict[str, Any]) -> None:
    outcome = row["message"] or ("kept from an earlier run" if row["resumed"] else f"{row['seconds']:.1f} s")
    print(f"{row['case']}: {row['status']}, {outcome}\n", end="", flush=True)  # In one write: others print too.
