"""`slipwarp demo`."""

from pathlib import Path

from fire.decorators import SetParseFn


@SetParseFn(str, "out_dir")
def demo(out_dir: str = "out/demo", preset: str = "best") -> None:
    """Register a generated breathing torso whose sliding motion is known, and print the error.

    Args:
        out_dir: The folder for the two scans and the results.
        preset: best, fast, network, refine or paper.
    """
    from slipwarp.demo import run_demo

    run_demo(Path(out_dir), preset)
