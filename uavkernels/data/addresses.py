"""Recognises the addresses of streams and cameras, and shows them without their secrets."""

import os
import re

# A `Path` turns the two slashes into one.
_ADDRESS = re.compile(r"([a-z][a-z0-9+.-]+)://?(.*)", re.IGNORECASE | re.DOTALL)
_CAMERA = re.compile(r"/dev/(video\d+|v4l/.+)")
# Cameras take passwords in the query and even in the path, under many names. So only the fields
# that choose a camera's picture are shown.
_HARMLESS_FIELD = re.compile(
    r"(action|cam|camera|channel|id|profile|resolution|src|stream|subtype)=[\w.-]*", re.IGNORECASE
)


def is_address(text: str) -> bool:
    """Return whether a text is a URL of any scheme, and not the name of a file."""
    return _ADDRESS.fullmatch(text) is not None and not os.path.exists(text)


def camera_device(text: str) -> str | None:
    """Return the device that a text such as "/dev/video0" or "0" names, or None if it is none."""
    if re.fullmatch(r"[0-9]{1,3}", text) and not os.path.exists(text):
        return f"/dev/video{int(text)}"
    return text if _CAMERA.fullmatch(text) else None


def without_secrets(address: str) -> str:
    """Return a URL without its user and password, and without what else may be secret."""
    match = _ADDRESS.fullmatch(address)
    assert match is not None
    scheme, rest = match.groups()
    # A password may hold any character, so all before the last @ is taken for it.
    before, _, rest = rest.rpartition("@")
    if "=" in before and ("?" in before or "/" in before):  # That @ may be inside a password.
        return f"{scheme}://***"
    place, _, query = rest.partition("#")[0].partition("?")
    fields = filter(_HARMLESS_FIELD.fullmatch, query.split("&"))
    return f"{scheme}://{re.sub(r'(?s)=.*', '=***', place)}?{'&'.join(fields)}".removesuffix("?")


def has_misplaced_at(address: str) -> bool:
    """Return whether a URL has an @ after a /, ? or #, so that it is unclear which is its host."""
    return re.search(r"://.*[/?#].*@", address, re.DOTALL) is not None


def without_login(text: str) -> str:
    """Return a text that may be a mistyped URL, less what may be a user and password."""
    return re.sub(r"(?s)[^/]*:.*@", "***@", text)
