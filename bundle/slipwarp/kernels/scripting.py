"""Lets TorchScript compile the networks from the primitives' definitions, so that an export needs only PyTorch."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

if TYPE_CHECKING:
    Shape = Sequence[int]
    Taps = Sequence[float]
else:  # TorchScript has no other sequence of any length.
    Shape = list[int]
    Taps = list[float]


def scripted_as(twin: Callable[..., Any]) -> Callable[[Function], Function]:
    """Where scripted code calls the decorated function, `twin` is compiled in its place."""

    def mark(function: Function) -> Function:
        function.__prepare_scriptable__ = lambda: twin  # type: ignore[attr-defined]
        return function

    return mark
