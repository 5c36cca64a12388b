"""From radiotherapy files to radiotherapy files, masks or dose images."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from slipwarp.data import file_names, itk_formats, nifti, read_image, write_image
from slipwarp.data.dicom.slices import leniently
from slipwarp.data.dicom_objects import DicomScan, check_replaceable
from slipwarp.data.images import naming
from slipwarp.data.labels import header_names
from slipwarp.data.outputs import check_writable, staged
from slipwarp.errors import InputError
from slipwarp.geometry import Image
from slipwarp.radiotherapy import structure_warping as warping
from slipwarp.radiotherapy.dose_warping import dose_grid, summed
from slipwarp.radiotherapy.doses import check_distinct, check_summable, read_dose, write_dose
from slipwarp.radiotherapy.files import modality
from slipwarp.radiotherapy.route import Route
from slipwarp.radiotherapy.structure_warping import Shape
from slipwarp.radiotherapy.structures import read_structures, write_structures

_IMAGE_SUFFIXES = (*nifti.SUFFIXES, *itk_formats.IMAGE_SUFFIXES)
_EMPTY = "Empty on the destination scan"


def involves_radiotherapy(inputs: Sequence[Path], output: Path) -> bool:
    """Whether `carry_files` is the one to call. Files are told by their content."""
    return _is_dicom(output) or any((modality(path) or "").startswith("RT") for path in _files(inputs))


def carry_files(
    route: Route, inputs: Sequence[Path], output: Path, add: Sequence[Path] = (), scale: float = 1.0
) -> list[str]:
    """Write one structure set or label map, or the sum of some doses, on the destination scan. Returns notes to show.

    Args:
        inputs: An RTSTRUCT, a label map, or RTDOSE files or folders of them.
        output: A .dcm file or an image; for an RTSTRUCT also a folder, which gets a mask of each structure.
        add: RTDOSE files that lie on the destination already, and join the sum as they are.
        scale: Multiplies the carried doses.
    """
    if isinstance(scale, bool) or not isinstance(scale, int | float) or not 0 < scale < math.inf:
        raise InputError(f"Cannot use the scale {scale!r}: it must be a positive number.")
    inputs = _files(inputs)
    kind = modality(inputs[0])
    is_dose = kind == "RTDOSE" or len(inputs) > 1 or add or scale != 1
    to_folder = not is_dose and (output.is_dir() or not output.suffix)
    if not (_is_dicom(output) or _is_image(output) or to_folder):
        raise InputError(f"Cannot write {output}: end its name in .dcm for DICOM, or in .nii.gz, .mha or .nrrd.")
    if not to_folder:
        check_writable(output.parent, file_names(output), [*inputs, *add])
        check_replaceable(output)
    with leniently():
        if is_dose:
            return _carry_doses(route, inputs, output, add, scale)
        if (kind or "").startswith("RT"):
            return _carry_structures(route, inputs[0], output)
        return _outline_labels(route, inputs[0], output)


def _is_dicom(output: Path) -> bool:
    return output.suffix.lower() == ".dcm"


def _is_image(output: Path) -> bool:
    return output.name.lower().endswith(_IMAGE_SUFFIXES)


def _files(inputs: Iterable[Path]) -> list[Path]:
    """A folder stands for its doses, unless it holds a scan too."""
    files = []
    for path in inputs:
        doses = []
        for file in sorted(path.iterdir()) if path.is_dir() else ():
            if (kind := modality(file)) == "RTDOSE":
                doses.append(file)
            elif kind and not kind.startswith("RT"):
                doses = []
                break
        files += doses or [path]
    return files


def _carry_doses(route: Route, inputs: Sequence[Path], output: Path, add: Sequence[Path], scale: float) -> list[str]:
    carried, added, notes = list(map(read_dose, inputs)), list(map(read_dose, add)), []
    for dose in carried:
        notes += route.check_start(dose.image.name, list(filter(None, [dose.header.get("FrameOfReferenceUID")])))
    for dose in added:
        route.check_end(dose.image.name, dose.header.get("FrameOfReferenceUID"))
    check_summable([*carried, *added])
    check_distinct(carried)
    images = [dose.image for dose in carried], [dose.image for dose in added]
    total = summed(route, *images, scale, dose_grid(route, *images) if _is_dicom(output) else route.field.grid)
    with staged(output.parent, file_names(output)) as scratch:
        if _is_dicom(output):
            write_dose(
                total, [*carried, *added], scale, route.destination(carried[0].header).header, scratch / output.name
            )
        else:
            write_image(total, scratch / output.name)
    unit = "Gy" if carried[0].header.DoseUnits == "GY" else "(relative)"
    count = len(carried) + len(added)
    return [
        *notes[:1],
        f"The {f'sum of {count} doses' if count > 1 else 'dose'} peaks at {total.values.max():.4g} {unit}.",
    ]


def _carry_structures(route: Route, path: Path, output: Path) -> list[str]:
    given = read_structures(path)
    notes = route.check_start(path, given.frames, given.series)
    shapes = warping.shapes_of_contours(route, given.structures, route.was_drawn_on_source(given.series))
    outside = {shape: warping.share_outside(route, shape) for shape in shapes if shape.solid or shape.marks}
    if not outside:
        raise InputError(f"Cannot use {path}: none of its contours encloses anything.")
    if min(outside.values()) == 1:
        raise InputError(f"Cannot use {path}: all of its structures lie outside the registered scans.")
    notes += _about("Partly beyond the destination scan", [shape for shape in outside if 0 < outside[shape] < 1])
    if _is_dicom(output):
        label = str(given.header.get("StructureSetLabel") or "")
        return notes + _write_contours(route, shapes, path, output, route.destination(given.header), label)
    notes += _about("Points and lines, which only a .dcm output keeps", [shape for shape in shapes if shape.marks])
    solids = [shape for shape in shapes if shape.solid]
    return notes + (_write_label_map if _is_image(output) else _write_masks)(route, solids, path, output)


def _outline_labels(route: Route, path: Path, output: Path) -> list[str]:
    if not route.scan:
        raise InputError(f"Cannot write {output}: {path} is no RTSTRUCT or RTDOSE, and the destination is not DICOM.")
    labels = read_image(path)
    if route.check_side:
        route.check_side(labels)
    with naming(str(path)):
        shapes = warping.shapes_of_labels(route, labels, dict(header_names(path)))
    if all(warping.share_outside(route, shape) == 1 for shape in shapes):
        raise InputError(f"Cannot use {path}: all of its labels lie outside the registered scans.")
    return _write_contours(route, shapes, path, output, route.scan, "labels")


def _write_contours(
    route: Route, shapes: list[Shape], path: Path, output: Path, scan: DicomScan, label: str
) -> list[str]:
    with naming(str(path)):
        structures = [warping.redrawn(route, shape) for shape in shapes]
    with staged(output.parent, file_names(output)) as scratch:
        write_structures(structures, scan, label, scratch / output.name)
    lost = [shape for shape, new in zip(shapes, structures, strict=True) if shape.solid and not new.contours]
    return _about(_EMPTY, lost)


def _write_masks(route: Route, shapes: list[Shape], path: Path, folder: Path) -> list[str]:
    """Numbers keep structures apart whose names are the same, or differ only in what a file name cannot hold."""
    plain = [re.sub(r"[^\w+-]+", "_", shape.structure.name).strip("_")[:48] for shape in shapes]
    names = [f"{shape.structure.number}_{name}.nii.gz" for shape, name in zip(shapes, plain, strict=True)]
    check_writable(folder, names, [path])
    lost = []
    with staged(folder, names) as scratch:
        for shape, name in zip(shapes, names, strict=True):
            with naming(str(path)):
                mask = warping.filled(route, shape)
            write_image(mask, scratch / name)
            lost += [] if mask.values.any() else [shape]
    return _about(_EMPTY, lost)


def _write_label_map(route: Route, shapes: list[Shape], path: Path, output: Path) -> list[str]:
    """Voxels take the ROI number, and where structures overlap that of the smallest."""
    if any(not 0 < shape.structure.number < 2**15 for shape in shapes):
        raise InputError(f"Cannot write {output}: an ROI number of {path} is no label. Give a folder for the masks.")
    labels, sizes = torch.zeros(route.field.grid.shape, dtype=torch.int16), torch.zeros(2**15, dtype=torch.int32)
    sizes[0] = 2**31 - 1
    for shape in shapes:
        with naming(str(path)):
            mask = warping.filled(route, shape).values
        number, held = shape.structure.number, labels[mask]
        sizes[number] = len(held)
        labels[mask] = held.masked_fill(sizes[held.int()] > len(held), number)
    with staged(output.parent, file_names(output)) as scratch:
        write_image(Image(labels, route.field.grid), scratch / output.name)
    key = ", ".join(f"{shape.structure.number} {shape.structure.name!r}" for shape in shapes)
    lost = [shape for shape in shapes if not sizes[shape.structure.number]]
    return [f"Labels, the smallest on top: {key}.", *_about(_EMPTY, lost)]


def _about(remark: str, shapes: Sequence[Shape]) -> list[str]:
    return [f"{remark}: {', '.join(repr(shape.structure.name) for shape in shapes)}."] if shapes else []
