"""Synthetic sliding motion as MONAI transforms."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from monai.data import MetaTensor
from monai.transforms import MapTransform, Randomizable, Transform

from slipwarp.anatomy import Cavity
from slipwarp.data import read_image
from slipwarp.errors import InputError
from slipwarp.geometry import Grid, Image
from slipwarp.inferers.scan import Scan
from slipwarp.synthesis import KnownPair, breathe


class RandSlidingMotion(Randomizable, Transform):
    """Makes one chest CT into a pair with a known field, which slides along the chest wall.

    Args:
        diaphragm_mm: the range of the lung base's travel from fixed to moving; positive is a breath out.
        variation: scales the differences in contrast, sharpness and noise between the two scans.
    """

    def __init__(self, diaphragm_mm: tuple[float, float] = (-25.0, 35.0), variation: float = 1.0) -> None:
        self.diaphragm_mm, self.variation = diaphragm_mm, variation

    def randomize(self, data: Any = None) -> None:
        self._travel_mm = self.R.uniform(*self.diaphragm_mm)

    def __call__(self, img: MetaTensor) -> tuple[MetaTensor, MetaTensor, MetaTensor]:
        """(1, X, Y, Z) in HU -> moving, fixed and the (3, X, Y, Z) field in voxels, all on the same grid."""
        image = read_image(img, "scan")
        scan = Scan.prepare(image, finest_mm=image.grid.spacing_mm.min())
        if scan.lungs is None:
            raise InputError("Cannot add sliding motion: the scan shows no lungs, or is not in Hounsfield units.")
        pair = self.pair(image, scan.lungs, Cavity.around(scan.lungs), image.grid.axial())
        moving, fixed = (side.resampled(image.grid, nearest=True).values[None] for side in (pair.moving, pair.fixed))
        outputs = moving, fixed, pair.truth.resampled(image.grid).ddf_voxels()
        return tuple(MetaTensor(values.to(img.device)).copy_meta_from(img) for values in outputs)  # type: ignore[return-value]

    def pair(self, scan: Image, lungs: Image, cavity: Cavity, grid: Grid) -> KnownPair:
        """A pair on any grid of axial slices, for callers that keep a scan's masks."""
        self.randomize()
        return breathe(scan, lungs, cavity, grid, self.R, self._travel_mm, self.variation)


class RandSlidingMotiond(Randomizable, MapTransform):
    """Dictionary form of `RandSlidingMotion`: reads `key`, and adds the three `output_keys`."""

    def __init__(
        self,
        key: Hashable = "image",
        output_keys: tuple[Hashable, Hashable, Hashable] = ("moving", "fixed", "ddf"),
        diaphragm_mm: tuple[float, float] = (-25.0, 35.0),
        variation: float = 1.0,
        allow_missing_keys: bool = False,
    ) -> None:
        MapTransform.__init__(self, key, allow_missing_keys)
        self.output_keys, self.motion = output_keys, RandSlidingMotion(diaphragm_mm, variation)

    def set_random_state(
        self, seed: int | None = None, state: np.random.RandomState | None = None
    ) -> "RandSlidingMotiond":
        self.motion.set_random_state(seed, state)
        return self

    def randomize(self, data: Any = None) -> None:
        self.motion.randomize()

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        if not list(self.key_iterator(data)):
            return dict(data)
        return {**data, **dict(zip(self.output_keys, self.motion(data[self.keys[0]]), strict=True))}
