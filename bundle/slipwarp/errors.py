"""The error that command lines show as one line."""

import sys
from types import TracebackType


class InputError(ValueError):
    """A file or option cannot be used. The message names it, the cause and, where there is one, the way out."""


def root_cause(error: BaseException) -> BaseException:
    """The `InputError` that MONAI's config parser has wrapped in its own errors, or else the first cause."""
    while error.__cause__ is not None and not isinstance(error, InputError):
        error = error.__cause__
    return error


def show_input_errors_in_one_line() -> None:
    """If bad input ends this program, print its message and no traceback. The exit status is still 1."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(cause := root_cause(error), InputError):
            print(f"slipwarp: {cause}", file=sys.stderr)
        else:
            previous(kind, error, trace)

    sys.excepthook = hook
