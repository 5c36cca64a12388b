"""3D CT registration that lets organs slide."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from slipwarp.errors import InputError

if TYPE_CHECKING:
    from slipwarp.api import register
    from slipwarp.result import Result

__version__ = "0.2.0"
__all__ = ["InputError", "Result", "register"]

_HOMES = {"register": "slipwarp.api", "Result": "slipwarp.result"}


def __getattr__(name: str) -> Any:
    """MONAI takes seconds to import, which `slipwarp --help` should not wait for."""
    if name not in _HOMES:
        raise AttributeError(f"module 'slipwarp' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
