"""The whole method as a MONAI inferer."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.inferers import Inferer
from torch import Tensor, nn

from slipwarp.anatomy import in_hounsfield, kind_of, why_not_hounsfield
from slipwarp.devices import moved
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
from slipwarp.kernels import plain
from slipwarp.kernels.operators import native_precision
from slipwarp.networks import DecompositionNetwork
from slipwarp.threads import one_blas_thread, side_by_side


@dataclass(frozen=True)
class Estimate:
    """A field, the motion that it was made from, both scans as they were used, and each stage's time.

    `motions` is the motion as it stood after coarse alignment, each block of the network, and refinement, and `blocks`
    makes the field of each. With an `initial` field, all motions and `moving` are those after it.
    """

    field: Field
    motion: Motion
    fixed: Scan
    moving: Scan
    seconds: dict[str, float]
    blocks: dict[str, Callable[[], Field]]
    motions: dict[str, Motion]
    initial: Field | None

    @property
    def affine(self) -> np.ndarray:
        """The linear part of the field: 4x4, in LPS mm."""
        return self.motion.affine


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
        neighbour: Estimate | None = None,
        device: torch.device | str | None = None,
    ) -> Estimate:
        """Register two images on any grids.

        Args:
            fixed_mask, moving_mask: only non-zero voxels guide the registration.
            lung_mask: the fixed scan's lungs, in place of those found by thresholds.
            fixed_labels, moving_labels: organ i of the guidance as the value i + 1, in place of the organ head.
            initial: a 4x4 matrix takes the place of the search for a translation, a field of all coarse alignment.
            neighbour: an estimate for the same fixed scan, such as the last phase of a 4D-CT. Its prepared scan is
                used again, and its motion takes the place of coarse alignment and the network.
            device: where the work runs; by default where the network is, or else `fixed`. The estimate is
                always where `fixed` is.
        """
        if self.stop_after not in (None, *STAGES):
            raise InputError(f"stop_after must be one of {', '.join(STAGES)}, not {self.stop_after!r}.")
        if self.guidance is None and (fixed_labels or moving_labels):
            raise InputError("Organ labels guide only the body model. Use --model body, or leave them out.")
        home, weight = fixed.values.device, None if network is None else next(network.parameters(), None)
        device = torch.device(device or (home if weight is None else weight.device))
        given = in_hounsfield(fixed)
        fixed, moving, initial = moved(given, device), in_hounsfield(moved(moving, device)), moved(initial, device)
        fixed_mask, moving_mask, lung_mask, fixed_labels, moving_labels = (
            moved(mask, device) for mask in (fixed_mask, moving_mask, lung_mask, fixed_labels, moving_labels)
        )
        similarity = self._similarity_for(fixed, moving)
        seconds: dict[str, float] = {}
        timed = partial(_timed, seconds, device)
        # Callers such as MONAI's evaluators turn gradients off and mixed precision on.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            one_blas_thread(),
        ):
            with timed("prepare"):
                if isinstance(initial, Field):
                    moving, moving_mask = _through(initial, fixed.grid, moving, moving_mask)
                    moving_labels = moving_labels and initial.warp(moving_labels, "labels")
                prepare_moving = partial(Scan.prepare, moving, self.finest_mm, moving_mask)
                if neighbour is None:
                    prepare_fixed = partial(Scan.prepare, fixed, self.finest_mm, fixed_mask, lung_mask)
                    first, second = side_by_side(prepare_fixed, prepare_moving)
                else:
                    first, second = moved(neighbour.fixed, device), prepare_moving()
            if self.guidance is not None:
                with timed("organs"):
                    head = network.organs.folded() if isinstance(network, DecompositionNetwork) else None
                    first = first if neighbour else self.guidance.with_maps(first, head, fixed_labels)
                    second = self.guidance.with_maps(second, head, moving_labels)
            motions = self._motions(Comparison(first, second, similarity), network, neighbour or initial, timed)
            *_, motion = motions.values()

            before = initial if isinstance(initial, Field) else None
            with timed("restore"):
                field = _restored(fixed, first.lungs, before, device, motion).to(home)
        # Nothing of the result stays on a GPU that only did the work.
        first, second, before, motions = (
            moved(first, home),
            moved(second, home),
            moved(before, home),
            moved(motions, home),
        )
        *_, motion = motions.values()
        restore = partial(_restored, given, first.lungs, before, device)
        blocks: dict[str, Any] = {name: partial(restore, stage) for name, stage in motions.items()}
        return Estimate(field, motion, first, second, seconds, blocks, motions, before)

    def _motions(
        self,
        comparison: Comparison,
        network: nn.Module | None,
        start: Estimate | Field | np.ndarray | None,
        timed: Callable[[str], AbstractContextManager[None]],
    ) -> dict[str, Motion]:
        """The motion after each stage that runs."""
        fixed, moving, guidance = comparison.fixed, comparison.moving, self.guidance
        if guidance is not None and (fixed.cone_beam or moving.cone_beam):
            guidance, network = None, None  # Its values mislead the organ head, on which the blocks rely.
        if guidance is not None:
            comparison = replace(comparison, map_weights=guidance.map_weights())
        if isinstance(start, Estimate):
            motions = {"neighbour": moved(start.motion, fixed.image.values.device)}
        else:
            with timed("coarse"):
                affine = start if isinstance(start, np.ndarray) else np.eye(4)
                if self.coarse is not None and not isinstance(start, Field):
                    affine = self.coarse(comparison, start, self.stop_after)
                motions = {"coarse": Motion.from_affine(affine, fixed.image)}
            if self.prediction is not None and network is not None and self.stop_after is None:
                with timed("network"), native_precision(fixed.image.values.device):
                    motions |= self.prediction(fixed, moving, network, motions["coarse"])
        if self.refinement is not None and self.stop_after is None:
            *_, motion = motions.values()
            with timed("refine"):
                if guidance is not None:
                    weights = guidance.map_weights() * guidance.strength(fixed, moving, motion)
                    comparison = replace(comparison, map_weights=weights)
                motions["refinement"] = self.refinement(comparison, motion, self.progress)
        return motions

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


def _restored(fixed: Image, lungs: Image | None, initial: Field | None, device: torch.device, motion: Motion) -> Field:
    """The whole transform, made on `device` and returned where `fixed` is."""
    field = moved(motion, device).field(fixed.to(device), moved(lungs, device))
    return (field if initial is None else field.compose(initial.to(device))).to(fixed.values.device)


def _through(initial: Field, grid: Grid, moving: Image, mask: Image | None) -> tuple[Image, Image]:
    """The moving scan carried through an initial field, and the mask of where it is known."""
    field = initial.resampled(grid)
    known = Image(torch.ones_like(moving.values, dtype=torch.uint8), moving.grid, moving.name) if mask is None else mask
    known = field.warp(known, "labels")
    if not known.values.any():
        raise InputError(f"Cannot use the initial field: it carries no point of the fixed scan into {moving.name}.")
    return field.warp(moving, kind_of(moving)), known


@contextmanager
def _timed(seconds: dict[str, float], device: torch.device, stage: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    seconds[stage] = time.perf_counter() - began
