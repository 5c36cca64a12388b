"""Finds who is running a config. MONAI and MONAI Label tell a config neither where it lies nor what it was given."""

import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

Caller = TypeVar("Caller")


def calling_object(kind: type[Caller]) -> Caller | None:
    """The nearest object of this class that has a method under way."""
    return next((found for frame in _frames() if isinstance(found := frame.f_locals.get("self"), kind)), None)


def arguments_of(function: Callable[..., Any]) -> dict[str, Any] | None:
    """The arguments of the nearest call to this function that is under way."""
    code = inspect.unwrap(function).__code__
    frame = next((frame for frame in _frames() if frame.f_code is code), None)
    return None if frame is None else {name: frame.f_locals[name] for name in inspect.signature(function).parameters}


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame
