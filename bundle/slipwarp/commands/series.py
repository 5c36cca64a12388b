"""`slipwarp series`."""

from typing import Any

from fire.decorators import SetParseFn
from fire.parser import DefaultParseValue

from slipwarp.errors import InputError


# Paths and phases such as 00 stay text, however many there are. Only the config's entries are values.
@SetParseFn(str)
def series(
    phases: str,
    out_dir: str,
    *more: str,
    reference: str = "",
    contour: str = "",
    model: str = "auto",
    preset: str = "best",
    lung_mask: str = "",
    overlay: str = "",
    report: bool = True,
    **config: str,
) -> None:
    """Register the phases of a 4D-CT to one of them, and write their fields, ventilation and the mid-position image.

    The exit status is 1 if a phase fails its self-check.

    Args:
        phases: A folder of scans or of DICOM, or one 4D file.
        out_dir: The folder for the results.
        more: With more paths, each but the last is a phase, in the order of the breath, and the last is the folder.
        reference: The fixed phase, by its name or the number in it. The first by default.
        contour: A mask, label map or RTSTRUCT on the reference, whose union over the phases is written.
        model: lung, body, or auto: lung for chest scans, else body.
        preset: best, fast, network, refine (no weights; also for MR and PET) or paper.
        lung_mask: The reference's lungs, in place of the automatic mask.
        overlay: A JSON or YAML file to lay over the config.
        report: With --noreport or --report false, each phase's report.html is left out.
        config: Any entry of the config, such as --device or --weights.
    """
    from slipwarp.phases import register_series
    from slipwarp.pipeline import is_on

    paths = [phases, out_dir, *more]
    sources, folder = paths[:-1], paths[-1]
    given = {"reference": reference, "contour": contour, "lung_mask": lung_mask, "overlays": overlay}
    options: dict[str, Any] = {name: value for name, value in given.items() if value}
    options["report"] = is_on(config.pop("_report", report), "report")
    options |= {key: text if key == "weights" else DefaultParseValue(text) for key, text in config.items()}
    found = register_series(sources if more else phases, folder, model, preset, on_phase=_show, **options)
    print(*found.notes, f"Wrote {len(found.phases)} phases, registered to {found.reference}, to {folder}", sep="\n")
    if found.failure:
        raise InputError(f"Registering the phases of {phases} failed, so no maps were written: {found.failure}.")


def _show(name: str, result: Any) -> None:
    print(f"{name}: {'the reference.' if result.moving is result.fixed else result}", flush=True)
