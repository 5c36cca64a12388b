"""DICOM scans, structure sets and doses as planning systems write them, and the programs that check ours."""

import json
import shutil
import subprocess

import numpy as np
import pydicom
import pytest
from pydicom import uid

from slipwarp.data import read_image, write_field, write_image
from slipwarp.data.stored import described

PLAN = "1.2.3.77"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, errors="replace", **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def validator_errors(path):
    done = subprocess.run(["dciodvfy", str(path)], capture_output=True, text=True, errors="replace")
    lines = done.stderr.splitlines()
    assert {"RTStructureSet", "RTDose", "DeformableSpatialRegistration"} & set(lines), done.stderr
    return [line for line in lines if "Error" in line]


def entry(**attributes):
    dataset = pydicom.Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def text(values):
    return [f"{value:.6f}" for value in np.ravel(values)]


def save(path, sop_class, modality, scan, **attributes):
    """`scan` is a number, from which the UIDs of the study and of the frame of reference follow."""
    common = {
        "SpecificCharacterSet": "ISO_IR 100",
        "PatientName": "Müller^Jörg",
        "PatientID": "P1",
        "StudyInstanceUID": f"1.2.3.{scan}.1",
        "FrameOfReferenceUID": f"1.2.3.{scan}.2",
        "SeriesInstanceUID": uid.generate_uid(),
        "SOPInstanceUID": uid.generate_uid(),
    }
    dataset = entry(SOPClassUID=sop_class, Modality=modality, **(common | attributes))
    dataset.save_as(path, implicit_vr=True, little_endian=True, enforce_file_format=True)
    return path


def pixels(array, grid):
    return {
        "ImageOrientationPatient": text(grid.direction.T[:2]),
        "PixelSpacing": text(grid.spacing_mm[[1, 0]]),
        "Rows": grid.shape[1],
        "Columns": grid.shape[0],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 8 * array.itemsize,
        "BitsStored": 8 * array.itemsize,
        "HighBit": 8 * array.itemsize - 1,
        "PixelRepresentation": int(array.dtype.kind == "i"),
        "PixelData": array.T.tobytes(),
    }


def write_ct(folder, image, scan, slices=None, **attributes):
    folder.mkdir(parents=True)
    for k in range(image.grid.shape[2]) if slices is None else slices:
        own = {
            "SeriesInstanceUID": f"1.2.3.{scan}.3",
            "SOPInstanceUID": f"1.2.3.{scan}.4.{k}",
            "InstanceNumber": k + 1,
            "ImagePositionPatient": text(image.grid.to_world([0, 0, k])),
            "SliceThickness": text(image.grid.spacing_mm[2])[0],
            "RescaleSlope": 1,
            "RescaleIntercept": 0,
            **pixels(image.values[:, :, k].round().short().numpy(), image.grid),
        }
        save(folder / f"CT{k}.dcm", uid.CTImageStorage, "CT", scan, **(own | attributes))
    return folder


def write_rtdose(path, image, scan, scaling=1e-6, kind="<u4", beam=None, plan=PLAN, **attributes):
    grid = image.grid
    named = entry(ReferencedSOPClassUID=uid.RTPlanStorage, ReferencedSOPInstanceUID=plan)
    if beam:
        group = entry(ReferencedFractionGroupNumber=1, ReferencedBeamSequence=[entry(ReferencedBeamNumber=beam)])
        named.ReferencedFractionGroupSequence = [group]
    own = {
        **pixels(np.rint(image.values.double().numpy() / scaling).astype(kind), grid),
        "ImagePositionPatient": text(grid.origin_mm),
        "NumberOfFrames": grid.shape[2],
        "GridFrameOffsetVector": text(np.arange(grid.shape[2]) * grid.spacing_mm[2] * np.linalg.det(grid.direction)),
        "DoseGridScaling": f"{scaling:.6g}",
        "DoseUnits": "GY",
        "DoseType": "PHYSICAL",
        "DoseSummationType": "BEAM" if beam else "PLAN",
        "ReferencedRTPlanSequence": [named],
    }
    return save(path, uid.RTDoseStorage, "RTDOSE", scan, **(own | attributes))


def write_rtstruct(path, structures, scan, series=None):
    """From names and their contours: (N, 3) points, or pairs of a geometric type and points."""
    frame, numbered = f"1.2.3.{scan}.2", list(enumerate(structures.items(), 1))

    def contour(given):
        kind, points = given if isinstance(given, tuple) else ("CLOSED_PLANAR", given)
        return entry(ContourGeometricType=kind, NumberOfContourPoints=len(points), ContourData=text(points))

    study = entry(RTReferencedSeriesSequence=[entry(SeriesInstanceUID=series or f"1.2.3.{scan}.3")])
    return save(
        path,
        uid.RTStructureSetStorage,
        "RTSTRUCT",
        scan,
        StructureSetLabel="Planning thorax",
        ApprovalStatus="APPROVED",
        ReferencedFrameOfReferenceSequence=[entry(FrameOfReferenceUID=frame, RTReferencedStudySequence=[study])],
        StructureSetROISequence=[
            entry(ROINumber=n, ROIName=name, ReferencedFrameOfReferenceUID=frame, ROIVolume=1)
            for n, (name, _) in numbered
        ],
        ROIContourSequence=[
            entry(ReferencedROINumber=n, ROIDisplayColor=[n, 2, 3], ContourSequence=list(map(contour, contours)))
            for n, (_, contours) in reversed(numbered)
        ],
        RTROIObservationsSequence=[
            entry(ObservationNumber=n, ReferencedROINumber=n, RTROIInterpretedType="ORGAN") for n, _ in numbered
        ],
    )


def contours_in(path):
    """Each structure's name, with the geometric type and points of its contours."""
    dataset = pydicom.dcmread(path)
    names = {roi.ROINumber: roi.ROIName for roi in dataset.StructureSetROISequence}
    return {
        names[roi.ReferencedROINumber]: [
            (contour.ContourGeometricType, np.array(contour.ContourData, float).reshape(-1, 3))
            for contour in roi.get("ContourSequence", [])
        ]
        for roi in dataset.ROIContourSequence
    }


def write_result(folder, field, fixed, moving, **record):
    """A result folder for a known field between two scans on disk."""
    scans = {"fixed": read_image(fixed), "moving": read_image(moving)}
    folder.mkdir()
    write_field(field, folder / "field.nii.gz")
    write_image(field.warp(scans["moving"]), folder / "warped.nii.gz")
    inputs = {side: described(scan) for side, scan in scans.items()}
    record = {"format_version": 1, "fixed": str(fixed), "moving": str(moving), "inputs": inputs} | record
    (folder / "result.json").write_text(json.dumps({"failure": None} | record))
    return folder
