"""Runs another registration tool on one pair. It needs the peers' environment, and imports nothing of slipwarp.

    python peers.py TOOL SETTINGS_JSON CASE_DIR FIELD

CASE_DIR holds fixed.nii.gz, moving.nii.gz, and any masks that the settings name. The last line printed has the
seconds from reading the scans to having the field in memory.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

Settings = dict[str, Any]
_AIR_HU, _DENSEST_HU = -1024, 3071
# Otherwise elastix spends time on an image that is not asked for, and gives up on scans that overlap in part.
_FOR_EVERY_STAGE = {"WriteResultImage": ["false"], "RequiredRatioOfValidSamples": ["0.05"], "ErodeMask": ["false"]}


@dataclass(frozen=True)
class Pair:
    """The scans count from air as 0, because these tools fill with 0 beyond a scan."""

    fixed: sitk.Image
    moving: sitk.Image
    folder: Path
    scratch: Path

    @classmethod
    def read(cls, folder: Path, scratch: Path) -> "Pair":
        scans = (sitk.ReadImage(folder / f"{side}.nii.gz", sitk.sitkFloat32) for side in ("fixed", "moving"))
        fixed, moving = (sitk.Clamp(scan, sitk.sitkFloat32, _AIR_HU, _DENSEST_HU) - _AIR_HU for scan in scans)
        return cls(fixed, moving, folder, scratch)

    def files(self) -> list[str]:
        paths = [str(self.scratch / name) for name in ("fixed.nii", "moving.nii")]
        sitk.WriteImage(self.fixed, paths[0])
        sitk.WriteImage(self.moving, paths[1])
        return paths

    def field(self, *transforms: sitk.Transform) -> sitk.Image:
        """The transforms as one field on the fixed grid. The last one moves a point first."""
        sampler = sitk.TransformToDisplacementFieldFilter()
        sampler.SetReferenceImage(self.fixed)
        return sampler.Execute(sitk.CompositeTransform(list(transforms)))


def greedy() -> Callable[[Pair, Settings], sitk.Image]:
    """Settings: the options of the `affine` and the `deformable` run, in which {case} is the masks' folder."""
    from picsl_greedy import Greedy3D

    def register(pair: Pair, settings: Settings) -> sitk.Image:
        tool, (fixed, moving) = Greedy3D(), pair.files()
        affine, warp, whole = (pair.scratch / name for name in ("affine.mat", "warp.nii", "whole.nii"))
        for command in (
            f'-a -i "{fixed}" "{moving}" -o "{affine}" {settings["affine"]}',
            f'-i "{fixed}" "{moving}" -it "{affine}" -o "{warp}" {settings["deformable"]}',
            f'-rf "{fixed}" -r "{warp}" "{affine}" -rc "{whole}"',
        ):
            tool.execute("-V 0 " + command.replace("{case}", str(pair.folder)))
        return sitk.ReadImage(whole)

    return register


def elastix() -> Callable[[Pair, Settings], sitk.Image]:
    """Settings: `stages`, each the name of a `default` parameter map with changes to it, and perhaps a `mask`."""
    import itk

    itk.ParameterObject.New()  # itk loads its libraries on first use.

    def register(pair: Pair, settings: Settings) -> sitk.Image:
        fixed, moving = (itk.imread(path, itk.F) for path in pair.files())
        stages = itk.ParameterObject.New()
        for stage in settings["stages"]:
            changes = {key: str(value).split() for key, value in stage.items() if key != "default"}
            stages.AddParameterMap(dict(stages.GetDefaultParameterMap(stage["default"])) | _FOR_EVERY_STAGE | changes)
        mask = {"fixed_mask": itk.imread(pair.folder / settings["mask"], itk.UC)} if "mask" in settings else {}
        found = itk.elastix_registration_method(fixed, moving, parameter_object=stages, **mask)[1]
        vectors = itk.transformix_deformation_field(moving, found, output_directory=str(pair.scratch))
        return _on_grid_of(pair.fixed, itk.array_from_image(vectors))

    return register


def ants() -> Callable[[Pair, Settings], sitk.Image]:
    """Settings: the keywords of ANTsPy's `registration`."""
    import ants as antspy

    def register(pair: Pair, settings: Settings) -> sitk.Image:
        scans = map(antspy.image_read, pair.files())
        warp, affine = antspy.registration(*scans, outprefix=f"{pair.scratch}/", **settings)["fwdtransforms"]
        vectors = sitk.ReadImage(warp, sitk.sitkVectorFloat64)
        return pair.field(sitk.ReadTransform(affine), sitk.DisplacementFieldTransform(vectors))

    return register


def convexadam() -> Callable[[Pair, Settings], sitk.Image]:
    """Settings: `spacing_mm` of the one grid that it needs for both scans, whose centres are laid on each other."""
    import torch
    from convexAdam.convex_adam_MIND import convex_adam_pt

    def register(pair: Pair, settings: Settings) -> sitk.Image:
        step = settings["spacing_mm"]
        grid = sitk.Image(
            [round(n * s / step) for n, s in zip(pair.fixed.GetSize(), pair.fixed.GetSpacing(), strict=True)],
            sitk.sitkUInt8,
        )
        grid.SetOrigin(pair.fixed.GetOrigin())
        grid.SetDirection(pair.fixed.GetDirection())
        grid.SetSpacing([step] * 3)
        shift = sitk.TranslationTransform(3, (_centre(pair.moving) - _centre(pair.fixed)).tolist())
        scans = sitk.Resample(pair.fixed, grid), sitk.Resample(pair.moving, grid, shift)
        steps_zyx = convex_adam_pt(*(torch.from_numpy(sitk.GetArrayFromImage(s)) for s in scans), dtype=torch.float32)
        edges_mm = step * np.reshape(grid.GetDirection(), (3, 3))
        vectors = np.einsum("ij,...j->...i", edges_mm[:, ::-1], steps_zyx)
        return pair.field(shift, sitk.DisplacementFieldTransform(_on_grid_of(grid, vectors)))

    return register


def _centre(image: sitk.Image) -> np.ndarray:
    return np.array(image.TransformContinuousIndexToPhysicalPoint([(n - 1) / 2 for n in image.GetSize()]))


def _on_grid_of(image: sitk.Image, vectors: np.ndarray) -> sitk.Image:
    field = sitk.GetImageFromArray(vectors, isVector=True)
    field.CopyInformation(image)
    return field


def main(tool: str, settings: str, case_dir: str, field_path: str) -> None:
    register = {loader.__name__: loader for loader in (greedy, elastix, ants, convexadam)}[tool]()
    with tempfile.TemporaryDirectory() as scratch:
        began, cpu_began = time.perf_counter(), time.process_time()
        field = register(Pair.read(Path(case_dir), Path(scratch)), json.loads(settings))
        figures = {"seconds": time.perf_counter() - began, "cpu_seconds": time.process_time() - cpu_began}
    sitk.WriteImage(sitk.Cast(field, sitk.sitkVectorFloat32), field_path)
    print(f"\n{json.dumps(figures)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
