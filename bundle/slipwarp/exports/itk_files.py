"""Fields for ITK, ANTs and 3D Slicer."""

from pathlib import Path

import nibabel as nib
import numpy as np

from slipwarp.geometry import RAS_TO_LPS, Field, Grid


def write_hdf5(field: Field, path: Path) -> None:
    """A composite of one displacement field, which is how ANTs stores its own."""
    import itk

    image = itk.image_view_from_array(np.ascontiguousarray(field.vectors_mm.permute(3, 2, 1, 0)), is_vector=True)
    image.SetSpacing(field.grid.spacing_mm.tolist())
    image.SetOrigin(field.grid.origin_mm.tolist())
    image.SetDirection(itk.matrix_from_array(np.ascontiguousarray(field.grid.direction)))
    displacement, composite = itk.DisplacementFieldTransform[itk.F, 3].New(), itk.CompositeTransform[itk.F, 3].New()
    displacement.SetDisplacementField(image)
    composite.AddTransform(displacement)
    writer = itk.TransformFileWriterTemplate[itk.F].New(FileName=str(path))
    writer.SetTransformIO(itk.HDF5TransformIOTemplate[itk.F].New())  # Which takes a suffix in upper case too.
    writer.SetInput(composite)
    try:
        writer.Update()
    except RuntimeError as error:
        raise OSError("ITK could not write the transform; the disk may be full") from error


def write_displacement_nifti(field: Field, path: Path) -> None:
    """With intent 1006 and vectors in RAS. Slicer warns of any other NIfTI field."""
    vectors = field.vectors_mm.movedim(0, -1).unsqueeze(3).numpy() * RAS_TO_LPS.diagonal()[:3].astype(np.float32)
    write_nifti(vectors, field.grid, path, "displacement vector")


def write_nifti(array: np.ndarray, grid: Grid, path: Path, intent: str = "none") -> None:
    """For layouts other than ITK's own, which `write_field` writes."""
    image = nib.Nifti1Image(array, RAS_TO_LPS @ grid.affine)
    image.set_qform(image.affine, "scanner")
    image.set_sform(image.affine, "scanner")
    image.header.set_xyzt_units("mm")
    image.header.set_intent(intent)
    nib.save(image, path)
