"""Makes a downloaded bundle's code importable.

The bundle's `initialize` runs this file by its path. So it works where slipwarp is not installed, and where another
version is.
"""

import json
import sys
from pathlib import Path

from monai.bundle import ConfigWorkflow


def activate(workflow: ConfigWorkflow) -> None:
    root = workflow.config_root_path.resolve().parent
    if str(root) not in sys.path:
        sys.path.append(str(root))
    # Any folder named slipwarp, such as a checkout, imports as an empty package, and would then hide this one.
    if "slipwarp" in sys.modules and not getattr(sys.modules["slipwarp"], "__file__", None):
        for name in [name for name in sys.modules if name.partition(".")[0] == "slipwarp"]:
            del sys.modules[name]
    check_version(root)
    if workflow.parser["bundle_root"] == ".":
        workflow.parser["bundle_root"] = root
    workflow.parser.parse()  # Repeats the config's imports, which may have failed before.


def check_version(root: Path) -> None:
    """A process has one slipwarp. Its configs and weights hold for the releases that share two numbers."""
    import slipwarp
    from slipwarp.errors import InputError, show_input_errors_in_one_line

    needed = json.loads((root / "configs" / "metadata.json").read_bytes())["version"].split(".")[:2]
    if slipwarp.__version__.split(".")[:2] != needed:
        show_input_errors_in_one_line()
        raise InputError(
            f"The bundle {root} needs slipwarp {'.'.join(needed)}, but this process has {slipwarp.__version__} from "
            f"{Path(slipwarp.__file__).parent}. Use matching versions, or run the bundle alone, without an install."
        )
