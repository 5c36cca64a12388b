"""Scores every update of a coarse-to-fine network, each at its own resolution."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from slipwarp.kernels import sample
from slipwarp.networks.levels import halved

_EARLIER_UPDATES = 0.5


@dataclass(frozen=True)
class Outcome:
    """One update's field and what it makes of the scans, on a grid that has been halved `halvings` times."""

    ddf: Tensor
    warped: Tensor
    fixed: Tensor
    known: Tensor
    halvings: int


def summed_over_updates(
    terms: Callable[[Outcome], dict[str, Tensor]],
    fields: Sequence[Tensor],
    moving: Tensor,
    fixed: Tensor,
    known: Tensor,
) -> tuple[dict[str, Tensor], Tensor]:
    """Each term's sum, in which the last update counts most; and the first sample's moving, warped and fixed scans."""
    rows, halvings = [], 0
    for age, ddf in enumerate(reversed(fields)):
        while moving.shape[2:] != ddf.shape[2:]:
            moving, fixed, known, halvings = halved(moving), halved(fixed), halved(known), halvings + 1
        warped = sample(moving, ddf)
        row = terms(Outcome(ddf, warped, fixed, known, halvings))
        rows.append(torch.stack(list(row.values())) * (_EARLIER_UPDATES if age else 1))
        if not age:
            picture = torch.stack([moving[0, 0], warped[0, 0].detach(), fixed[0, 0]])
    return dict(zip(row, torch.stack(rows).sum(0), strict=True)), picture
