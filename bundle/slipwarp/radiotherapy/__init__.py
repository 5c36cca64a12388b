"""DICOM RTSTRUCT and RTDOSE, carried from one scan to another."""

from slipwarp.radiotherapy.carrying import carry_files, involves_radiotherapy
from slipwarp.radiotherapy.doses import read_dose
from slipwarp.radiotherapy.route import Route
from slipwarp.radiotherapy.structures import read_structures

__all__ = ["Route", "carry_files", "involves_radiotherapy", "read_dose", "read_structures"]
