"""Users' names for cases, phases and structures, as the names of files."""

import re
import unicodedata

_LONGEST_BYTES = 200


def file_name(name: str) -> str:
    """One visible entry of a folder on any system, so that no name leads out of that folder."""
    safe = re.sub(r'[\x00-\x1f/\\:*?"<>|]|^[. ]|[. ]$', "_", name)
    return safe.encode(errors="replace")[:_LONGEST_BYTES].decode(errors="ignore")


def folded(name: str) -> str:
    """As the file systems of macOS and Windows compare names."""
    return unicodedata.normalize("NFC", name).casefold()
