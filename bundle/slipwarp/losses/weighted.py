"""A weighted sum of losses, as a config lists them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


class WeightedSum(nn.Module):
    """Adds named losses that take the same arguments. A loss with weight 0 is not computed.

    Args:
        terms: {name: {"weight": number, "loss": module}}.
    """

    def __init__(self, terms: Mapping[str, Mapping[str, Any]]) -> None:
        super().__init__()
        self.weights = {name: float(term["weight"]) for name, term in terms.items() if term["weight"]}
        self.losses = nn.ModuleDict({name: terms[name]["loss"] for name in self.weights})

    def forward(self, first: Tensor, *arguments: Any, **options: Any) -> Tensor:
        values = (self.weights[name] * loss(first, *arguments, **options) for name, loss in self.losses.items())
        return sum(values, torch.zeros((), device=first.device))
