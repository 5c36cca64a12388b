"""DICOM images, through pydicom: slices, the volumes that they form, and their voxels."""

from slipwarp.data.dicom.choice import find_phases, find_stack
from slipwarp.data.dicom.slices import Slice, is_dicom
from slipwarp.data.dicom.stacks import Stack

__all__ = ["Slice", "Stack", "find_phases", "find_stack", "is_dicom"]
