"""The error that the command line shows as one line."""


class InputError(ValueError):
    """A file or option cannot be used. The message names it, the cause and, where there is one, the way out."""
