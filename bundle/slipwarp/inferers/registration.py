"""The whole method as a MONAI inferer."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.inferers import Inferer
from torch import Tensor, nn

from slipwarp.anatomy import kind_of, why_not_hounsfield
from slipwarp.errors import InputError
from slipwarp.geometry import Field, Grid, Image
from slipwarp.geometry.image import grid_of
from slipwarp.inferers.coarse import STAGES, CoarseAlignment
from slipwarp.inferers.comparison import Comparison
from slipwarp.inferers.guidance import OrganGuidance
from slipwarp.inferers.motion import Motion
from slipwarp.inferers.prediction import Prediction
from slipwarp.inferers.refinement import Refinement
from slipwarp.inferers.scan import Scan
from slipwarp.inferers.verdict import why_failed
from slipwarp.kernels import plain
from slipwarp.kernels.operators import native_precision
from slipwarp.networks import DecompositionNetwork


@dataclass(frozen=True)
class Estimate:
    """A field, the affine part of it (4x4, LPS mm), the fixed scan as it was used, and each stage's time.

    `failure` says why the registration failed, if it did.
    `blocks` makes the field as it stood after coarse alignment, each block of the network, and refinement.
    """

    field: Field
    affine: np.ndarray
    fixed: Scan
    failure: Callable[[], str | None]
    seconds: dict[str, float]
    blocks: dict[str, Callable[[], Field]]


class RegistrationInferer(Inferer):
    """Coarse alignment, then the network if there is one, then refinement. Any stage may be None.

    Args:
        similarity: an image loss, for two CT scans.
        guidance: adds organ maps to it.
        multimodal_similarity: takes its place when a scan is not in HU. Without it, such scans are refused.
        finest_mm: finer scans are averaged down to this before anything else.
        stop_after: "translation", "rigid" or "affine", for a linear result.
    """

    def __init__(
        self,
        similarity: nn.Module,
        coarse: CoarseAlignment | None = None,
        prediction: Prediction | None = None,
        refinement: Refinement | None = None,
        guidance: OrganGuidance | None = None,
        multimodal_similarity: nn.Module | None = None,
        finest_mm: float = 1.5,
        stop_after: str | None = None,
        progress: bool = False,
    ) -> None:
        super().__init__()
        self.similarity, self.multimodal_similarity = similarity, multimodal_similarity
        self.coarse, self.prediction, self.refinement = coarse, prediction, refinement
        self.guidance = guidance
        self.finest_mm, self.stop_after, self.progress = finest_mm, stop_after, progress

    def __call__(self, inputs: Tensor, network: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        """(B, 2, X, Y, Z) in HU, moving then fixed -> (B, 3, X, Y, Z) in voxels, as MONAI's `Warp` takes it.

        A plain tensor counts as 1 mm voxels in RAS order.
        """
        if inputs.ndim != 5 or inputs.shape[1] != 2:
            raise ValueError(f"Expected moving and fixed scans as (B, 2, X, Y, Z), got {tuple(inputs.shape)}.")
        fields = []
        for index, (moving, fixed) in enumerate(plain(inputs).detach()):
            grid = grid_of(inputs, index)
            pair = Image(fixed, grid, "the fixed scan"), Image(moving, grid, "the moving scan")
            fields.append(self.estimate(*pair, network, *args, **kwargs).field.ddf_voxels())
        ddf = torch.stack(fields)
        return MetaTensor(ddf).copy_meta_from(inputs) if isinstance(inputs, MetaTensor) else ddf

    def estimate(
        self,
        fixed: Image,
        moving: Image,
        network: nn.Module | None = None,
        fixed_mask: Image | None = None,
        moving_mask: Image | None = None,
        lung_mask: Image | None = None,
        fixed_labels: Image | None = None,
        moving_labels: Image | None = None,
        initial: np.ndarray | Field | None = None,
    ) -> Estimate:
        """Register two images on any grids.

        Args:
            fixed_mask, moving_mask: only non-zero voxels guide the registration.
            lung_mask: the fixed scan's lungs, in place of those found by thresholds.
            fixed_labels, moving_labels: organ i of the guidance as the value i + 1, in place of the organ head.
            initial: a 4x4 matrix takes the place of the search for a translation, a field of all coarse alignment.
        """
        if self.stop_after not in (None, *STAGES):
            raise InputError(f"stop_after must be one of {', '.join(STAGES)}, not {self.stop_after!r}.")
        if self.guidance is None and (fixed_labels or moving_labels):
            raise InputError("Organ labels guide only the body model. Use --model body, or leave them out.")
        similarity = self._similarity_for(fixed, moving)
        seconds: dict[str, float] = {}
        # Callers such as MONAI's evaluators turn gradients off and mixed precision on.
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(fixed.values.device.type, enabled=False):
            with _timed(seconds, "prepare"):
                if isinstance(initial, Field):
                    moving, moving_mask = _through(initial, fixed.grid, moving, moving_mask)
                    moving_labels = moving_labels and initial.warp(moving_labels, "labels")
                first = Scan.prepare(fixed, self.finest_mm, fixed_mask, lung_mask)
                second = Scan.prepare(moving, self.finest_mm, moving_mask)
            comparison = Comparison(first, second, similarity)
            trusted = self.guidance is None or not (first.cone_beam or second.cone_beam)
            if self.guidance is not None:
                with _timed(seconds, "organs"):
                    head = network.organs if isinstance(network, DecompositionNetwork) else None
                    first = self.guidance.with_maps(first, head, fixed_labels)
                    second = self.guidance.with_maps(second, head, moving_labels)
                    comparison = Comparison(first, second, similarity, self.guidance.map_weights() * trusted)
            with _timed(seconds, "coarse"):
                affine = initial if isinstance(initial, np.ndarray) else np.eye(4)
                if self.coarse is not None and not isinstance(initial, Field):
                    affine = self.coarse(comparison, initial, self.stop_after)
                motions = {"coarse": Motion.from_affine(affine, first.image)}
            if self.prediction is not None and network is not None and self.stop_after is None and trusted:
                with _timed(seconds, "network"), native_precision(fixed.values.device):
                    motions |= self.prediction(first, second, network, motions["coarse"])
            *_, motion = motions.values()
            if self.refinement is not None and self.stop_after is None:
                with _timed(seconds, "refine"):
                    if self.guidance is not None and trusted:
                        weights = self.guidance.map_weights() * self.guidance.strength(first, second, motion)
                        comparison = replace(comparison, map_weights=weights)
                    motion = motions["refinement"] = self.refinement(comparison, motion, self.progress)

            def restore(motion: Motion) -> Field:
                field = motion.field(fixed, first.lungs)
                return field.compose(initial) if isinstance(initial, Field) else field

            with _timed(seconds, "restore"):
                field = restore(motion)
        return Estimate(
            field,
            affine,
            first,
            partial(why_failed, motion, first, second),
            seconds,
            {name: partial(restore, m) for name, m in motions.items()},
        )

    def _similarity_for(self, *images: Image) -> nn.Module:
        for image in images:
            if reason := why_not_hounsfield(image.values):
                if self.multimodal_similarity is None:
                    raise InputError(
                        f"Cannot use {image.name} as CT in Hounsfield units: {reason}. "
                        "Rescale it to HU, or for MR and PET use --preset refine."
                    )
                return self.multimodal_similarity
        return self.similarity


def _through(initial: Field, grid: Grid, moving: Image, mask: Image | None) -> tuple[Image, Image]:
    """The moving scan carried through an initial field, and the mask of where it is known."""
    field = initial.resampled(grid)
    known = Image(torch.ones_like(moving.values, dtype=torch.uint8), moving.grid, moving.name) if mask is None else mask
    known = field.warp(known, "labels")
    if not known.values.any():
        raise InputError(f"Cannot use the initial field: it carries no point of the fixed scan into {moving.name}.")
    return field.warp(moving, kind_of(moving)), known


@contextmanager
def _timed(seconds: dict[str, float], stage: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    seconds[stage] = time.perf_counter() - began
