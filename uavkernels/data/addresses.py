"""Recognises the addresses of streams and cameras, and shows them without their secrets."""

import os
import re
from urllib.parse import parse_qsl

# A `Path` turns the two slashes into one.
_ADDRESS = re.compile(r"([a-z][a-z0-9+.-]+)://?(.*)", re.IGNORECASE | re.DOTALL)
_CAMERA = re.compile(r"/dev/(video\d+|v4l/.+)")
# Some cameras take a password in the query, or even in the path. Of a query, only the fields that
# choose a camera's picture are shown.
_SECRET_IN_PATH = re.compile(r"((?:pass[a-z]*|pwd|token|key|secret|auth)=).*", re.I | re.DOTALL)
_HARMLESS_FIELDS = {"action", "camera", "channel", "resolution", "stream", "subtype"}


def is_address(text: str) -> bool:
    """Return whether a text is a URL of any scheme, and not the name of a file."""
    return _ADDRESS.fullmatch(text) is not None and not os.path.exists(text)


def camera_device(text: str) -> str | None:
    """Return the device that a text such as "/dev/video0" or "0" names, or None if it is none."""
    if re.fullmatch(r"[0-9]{1,3}", text) and not os.path.exists(text):
        return f"/dev/video{int(text)}"
    return text if _CAMERA.fullmatch(text) else None


def without_secrets(address: str) -> str:
    """Return a URL without its user and password, and with *** for what else may be secret."""
    match = _ADDRESS.fullmatch(address)
    assert match is not None
    scheme, rest = match.groups()
    # A password may hold any character, so all before the last @ is taken for it.
    before, _, rest = rest.rpartition("@")
    if "=" in before and ("?" in before or "/" in before):  # That @ may be inside a password.
        return f"{scheme}://***"
    place, _, query = rest.partition("#")[0].partition("?")
    fields = [
        f"{name}={value if name.lower() in _HARMLESS_FIELDS and value.isalnum() else '***'}"
        for name, value in parse_qsl(query)
    ]
    place = _SECRET_IN_PATH.sub(r"\1***", place)
    return f"{scheme}://{place}?{'&'.join(fields)}".removesuffix("?")
