"""What every landmark format is parsed to."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

DECIMALS = 4  # With three, a decimal comma could be read as one that marks thousands.


@dataclass(frozen=True)
class Listing:
    """A file's points, in its own frame.

    Attributes:
        coordinates: (N, 3). NaN for a point that is listed but not placed.
        words: those that may state a frame or unit, in lower case.
        notes: each point's other cells.
        labels: each point's name, or "".
        text_with: the file's text with other coordinates.
        names_axes: it has a header.
    """

    coordinates: np.ndarray
    words: set[str]
    notes: list[list[str]]
    labels: list[str]
    text_with: Callable[[np.ndarray], str]
    names_axes: bool = True
