"""MetaImage, NRRD, DICOM and transform files, through ITK, which is slow to import and so loaded on first use."""

from pathlib import Path
from typing import Any

import numpy as np

from slipwarp.geometry import Grid

IMAGE_SUFFIXES = (".mha", ".mhd", ".nrrd", ".nhdr")
TRANSFORM_SUFFIXES = (".tfm", ".txt", ".mat", ".h5")


def affine_lps_mm(image: Any) -> np.ndarray:
    import itk

    if image.GetImageDimension() < 3:
        raise ValueError("it is a 2D image, and a 3D scan is needed")
    direction = itk.array_from_matrix(image.GetDirection())[:3, :3]
    return Grid.regular((1, 1, 1), list(image.GetSpacing())[:3], list(image.GetOrigin())[:3], direction).affine


def voxels(image: Any) -> np.ndarray:
    """(X, Y, Z), then any further axes, then the components of a vector."""
    import itk

    array = itk.array_from_image(image)
    return np.moveaxis(array.T, 0, -1) if array.ndim > image.GetImageDimension() else array.T


def load(path: Path) -> Any:
    import itk

    # Naming the reader spares loading every other one, and accepts suffixes in upper case.
    reader = itk.MetaImageIO if path.suffix.lower() in (".mha", ".mhd") else itk.NrrdImageIO
    return itk.imread(str(path), imageio=reader.New())


def load_dicom(folder: Path) -> Any:
    """The folder's one series. ITK would stack anything, so the slices' positions are checked first."""
    import itk

    itk.Object.GlobalWarningDisplayOff()
    finder = itk.GDCMSeriesFileNames.New()
    finder.SetUseSeriesDetails(False)
    finder.SetDirectory(str(folder))
    series = [names for uid in finder.GetSeriesUIDs() if len(names := finder.GetFileNames(uid)) > 1]
    if not series:
        raise ValueError("it holds no DICOM series of two or more slices")
    if len(series) > 1:
        sizes = ", ".join(str(len(names)) for names in series)
        raise ValueError(f"it holds {len(series)} DICOM series (of {sizes} slices); put the one to use in a folder")
    reader = itk.ImageSeriesReader[itk.Image[itk.F, 3]].New(ImageIO=itk.GDCMImageIO.New())
    reader.SetFileNames(_stacked(series[0]))
    reader.Update()
    return reader.GetOutput()


def _stacked(names: tuple[str, ...]) -> list[str]:
    """The files in slice order, if they form an even, upright stack."""
    import itk

    header, origins, normals = itk.GDCMImageIO.New(), [], []
    for name in names:
        header.SetFileName(name)
        header.ReadImageInformation()
        origins.append([header.GetOrigin(axis) for axis in range(3)])
        normals.append(list(header.GetDirection(2)))
    if not np.allclose(normals, normals[0], atol=1e-3):
        raise ValueError("its slices are not parallel; remove any localiser image from the folder")
    order = np.argsort(np.array(origins) @ normals[0])
    steps = np.diff(np.array(origins)[order], axis=0)
    gaps = steps @ normals[0]
    if gaps.min() < 1e-3:
        raise ValueError("several slices share a position, as with two acquisitions or phases; put one in a folder")
    if np.abs(np.cumsum(gaps - gaps.mean())).max() > 0.1 * gaps.min():
        raise ValueError(f"its slices are {gaps.min():.3g} to {gaps.max():.3g} mm apart; one may be missing")
    if np.linalg.norm(np.cross(steps.sum(0), normals[0])) > 2e-3 * gaps.sum():
        raise ValueError("its slices are sheared by a gantry tilt; resample it first, for example with dcm2niix")
    return [names[index] for index in order]


def read_affine(path: Path) -> np.ndarray:
    """A linear ITK transform as a 4x4 matrix."""
    import itk

    transforms = itk.transformread(str(path))
    if len(transforms) != 1 or not transforms[0].IsLinear() or transforms[0].GetInputSpaceDimension() != 3:
        raise ValueError("it does not hold exactly one linear 3D transform; give anything else as a displacement field")
    origin, *units = (np.array(transforms[0].TransformPoint(p.tolist())) for p in np.eye(4, 3, k=-1))
    return np.vstack([np.column_stack([*(unit - origin for unit in units), origin]), [0, 0, 0, 1]])
