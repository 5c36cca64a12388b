"""The server's scans and labels. These are the only files that a request can make a bundle read."""

from pathlib import Path

from monailabel.config import settings
from monailabel.datastore.local import LocalDatastore
from monailabel.interfaces.utils.app import app_instance

from slipwarp.errors import InputError


def find_scan(name: str, role: str) -> tuple[str, Path]:
    """The id and file of a scan, from either. Names are compared with the datastore's own, and never opened."""
    store = _datastore()
    files = {scan: store.get_image_uri(scan) for scan in store.list_images()}
    found = name if name in files else next((scan for scan, path in files.items() if path == name), None)
    if found is None:
        shown = f" {name!r}" if name else ""
        raise InputError(f"The {role} scan{shown} is not in the datastore. Add it there, and give its id.")
    return found, Path(files[found])


def find_labels(scan: str, tag: str) -> Path:
    if not (path := _datastore().get_label_uri(scan, tag)):
        raise InputError(f"The moving scan {scan!r} has no labels with the tag {tag!r}. Submit its labels first.")
    return Path(path)


def labelled_scans() -> list[str]:
    return sorted(app_instance().datastore().get_labeled_images())


def stated_label_values() -> dict[str, int]:
    """From the server's `--conf labels liver,tumour`, which names the values 1, 2 and so on."""
    names = settings.MONAI_LABEL_APP_CONF.get("labels", "").split(",")
    return {name.strip(): value for value, name in enumerate(names, 1) if name.strip()}


def _datastore() -> LocalDatastore:
    store = app_instance().datastore()
    if type(store) is not LocalDatastore:  # The others fetch a scan just to tell its path.
        raise InputError("Registration needs a datastore that is a folder, not DICOMweb, XNAT or DSA.")
    return store
