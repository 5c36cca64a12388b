"""The structures of TotalSegmentator's task "total", in the order of their values from 1."""


def _sides(*names: str) -> list[str]:
    return [f"{name}_{side}" for name in names for side in ("left", "right")]


_FIRST = ["spleen", "kidney_right", "kidney_left", "gallbladder", "liver", "stomach"]
_ADRENALS = ["adrenal_gland_right", "adrenal_gland_left"]
_LOBES = [
    *(f"lung_{lobe}_lobe_left" for lobe in ("upper", "lower")),
    *(f"lung_{lobe}_lobe_right" for lobe in ("upper", "middle", "lower")),
]
_VERTEBRAE = [f"vertebrae_{part}{n}" for part, count in (("L", 5), ("T", 12), ("C", 7)) for n in range(count, 0, -1)]
_RIBS = [f"rib_{side}_{n}" for side in ("left", "right") for n in range(1, 13)]
_ILIAC = _sides("iliac_artery", "iliac_vena")
_BONES = _sides("humerus", "scapula", "clavicula", "femur", "hip")
_MUSCLES = _sides("gluteus_maximus", "gluteus_medius", "gluteus_minimus", "autochthon", "iliopsoas")

# fmt: off
VERSIONS = {
    "totalsegmentator_v1": (
        *_FIRST, "aorta", "inferior_vena_cava", "portal_vein_and_splenic_vein", "pancreas", *_ADRENALS, *_LOBES,
        *_VERTEBRAE, "esophagus", "trachea", "heart_myocardium", "heart_atrium_left", "heart_ventricle_left",
        "heart_atrium_right", "heart_ventricle_right", "pulmonary_artery", "brain", *_ILIAC, "small_bowel", "duodenum",
        "colon", *_RIBS, *_BONES, "sacrum", "face", *_MUSCLES, "urinary_bladder",
    ),
    "totalsegmentator_v2": (
        *_FIRST, "pancreas", *_ADRENALS, *_LOBES, "esophagus", "trachea", "thyroid_gland", "small_bowel", "duodenum",
        "colon", "urinary_bladder", "prostate", *_sides("kidney_cyst"), "sacrum", "vertebrae_S1", *_VERTEBRAE, "heart",
        "aorta", "pulmonary_vein", "brachiocephalic_trunk", "subclavian_artery_right", "subclavian_artery_left",
        "common_carotid_artery_right", "common_carotid_artery_left", *_sides("brachiocephalic_vein"),
        "atrial_appendage_left", "superior_vena_cava", "inferior_vena_cava", "portal_vein_and_splenic_vein", *_ILIAC,
        *_BONES, "spinal_cord", *_MUSCLES, "brain", "skull", *_RIBS, "sternum", "costal_cartilages",
    ),
}
# fmt: on
