"""A transform parameter file, for transformix or as elastix's initial transform."""

import re
from pathlib import Path

from slipwarp.geometry import Grid

_UNPARSABLE = re.compile(r'[,;!@#$%&|<>?"()\n\t]')


def field_name(parameter_file: Path) -> str:
    return f"{_UNPARSABLE.sub('_', parameter_file.stem)}_field.nii.gz"


def parameters(field_path: Path, grid: Grid, fill: float) -> str:
    """elastix looks for the field from its working folder, so the path is absolute if elastix can parse that."""
    place = field_path.resolve().as_posix()
    entries: dict[str, str | list] = {
        "Transform": "DeformationFieldTransform",
        "DeformationFieldFileName": field_path.name if _UNPARSABLE.search(place) else place,
        "DeformationFieldInterpolationOrder": [1],
        "NumberOfParameters": [0],
        "InitialTransformParametersFileName": "NoInitialTransform",
        "HowToCombineTransforms": "Compose",
        "FixedImageDimension": [3],
        "MovingImageDimension": [3],
        "FixedInternalImagePixelType": "float",
        "MovingInternalImagePixelType": "float",
        "Size": list(grid.shape),
        "Index": [0, 0, 0],
        "Spacing": grid.spacing_mm.tolist(),
        "Origin": grid.origin_mm.tolist(),
        "Direction": grid.direction.T.ravel().tolist(),
        "UseDirectionCosines": "true",
        "ResampleInterpolator": "FinalBSplineInterpolator",  # Debian's build lacks the linear one.
        "FinalBSplineInterpolationOrder": [1],
        "Resampler": "DefaultResampler",
        "DefaultPixelValue": [fill],
        "ResultImageFormat": "nii.gz",
        "ResultImagePixelType": "float",
    }
    words = {key: [f'"{value}"'] if isinstance(value, str) else map(str, value) for key, value in entries.items()}
    return "".join(f"({key} {' '.join(value)})\n" for key, value in words.items())
