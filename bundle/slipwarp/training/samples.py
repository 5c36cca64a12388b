"""An endless, repeatable stream of training samples."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.utils.data import Dataset

from slipwarp.geometry import Grid

Sample = dict[str, Tensor]
Value = TypeVar("Value")
CACHED_SCANS = 100


class Samples(Dataset[Sample]):
    """Sample i depends only on i and the seed, so a resumed run sees what an unbroken one would."""

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed
        self._caches: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Workers that are spawned, not forked, start with empty caches."""
        return self.__dict__ | {"_caches": {}}

    def cached(self, method: Callable[..., Value], *arguments: Hashable, size: int | None = CACHED_SCANS) -> Value:
        if method.__name__ not in self._caches:
            self._caches[method.__name__] = lru_cache(size)(method)
        return self._caches[method.__name__](*arguments)

    def __getitem__(self, index: int) -> Sample:
        return self.draw(np.random.RandomState([self.seed, index]))

    def draw(self, random: np.random.RandomState) -> Sample:
        raise NotImplementedError


def tilted(
    grid: Grid,
    random: np.random.RandomState,
    sizes: tuple[float, float] = (0.88, 1.2),
    stretch: float = 0.07,
    mirror: bool = True,
    turn: float = 0.08,
) -> Grid:
    """Turned, scaled and perhaps mirrored about its centre, which makes a new patient of an old one."""
    scale = random.uniform(*sizes) * random.uniform(1 - stretch, 1 + stretch, 3)
    scale[0] *= random.choice([-1, 1]) if mirror else 1
    transform = np.eye(4)
    transform[:3, :3] = Rotation.from_rotvec(random.normal(0, turn, 3)).as_matrix() * scale
    transform[:3, 3] = grid.centre_mm - transform[:3, :3] @ grid.centre_mm
    return grid.moved(transform)
