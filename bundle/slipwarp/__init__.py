"""3D CT registration that lets organs slide."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from slipwarp.errors import InputError

if TYPE_CHECKING:
    from slipwarp.api import register
    from slipwarp.applying import apply
    from slipwarp.batching import register_batch
    from slipwarp.evaluation import evaluate
    from slipwarp.exports import export
    from slipwarp.phases import register_series
    from slipwarp.report import write_report
    from slipwarp.result import Result

__version__ = "0.2.0"
__all__ = [
    "InputError",
    "Result",
    "apply",
    "evaluate",
    "export",
    "register",
    "register_batch",
    "register_series",
    "write_report",
]

_HOMES = {
    "Result": "result",
    "apply": "applying",
    "evaluate": "evaluation",
    "export": "exports",
    "register": "api",
    "register_batch": "batching",
    "register_series": "phases",
    "write_report": "report",
}


def __getattr__(name: str) -> Any:
    """MONAI takes seconds to import, which `slipwarp --help` should not wait for."""
    if name not in _HOMES:
        raise AttributeError(f"module 'slipwarp' has no attribute {name!r}")
    return getattr(import_module(f"slipwarp.{_HOMES[name]}"), name)
