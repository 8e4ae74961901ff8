"""Reads where a photo was taken and how its camera pointed, from EXIF and DJI's XMP."""

import bisect
import functools
import math
import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL.ExifTags import GPS, IFD, Base
from PIL.JpegImagePlugin import JpegImageFile

from uavkernels.data.camera import Camera, Unplaced

# DJI writes attributes, and programs that save a photo again may make elements of them.
_DJI_TAG = re.compile(rb"""drone-dji:(\w{1,40})\s*(?:=\s*["']|>)([^"'<]*)""")
_FILM_DIAGONAL = math.hypot(36, 24)  # Millimetres.
# A 35 mm equivalent is of the whole sensor. These sizes are cut from DJI's one-inch sensor of 3:2.
_SENSOR_OF_SIZE = {(5472, 3078): (5472, 3648), (4864, 3648): (5472, 3648)}
_LEAST_ALTITUDE = 1  # Metres. A barometer drifts by as much.
_TURNING_VIEWER = "Windows Photo Viewer"  # Turning a picture is the only edit that it offers.
_DAMAGE = OSError, SyntaxError, ValueError, TypeError, struct.error  # What Pillow raises for it.

Tags = dict[Any, Any]


class _Unusable(Exception):
    """Says why the tags do not place a photo."""


def read_camera(path: Path) -> Camera | Unplaced | None:
    """Read a photo's georeference from its header.

    One that a program has saved again is compared with the photos next to it in its folder, to
    learn whether it was turned.

    Args:
        path: Any image file.

    Returns:
        None unless it is a JPEG with GPS or DJI tags. Otherwise its camera, or why it has none.
    """
    camera = _stated_camera(path)
    if not isinstance(camera, Camera) or camera.editor is None:
        return camera
    from uavkernels.data.half_turn import right_way_up  # SciPy's filters are slow to import.

    for file in _neighbours(path):
        if isinstance(other := _stated_camera(file), Camera):
            with suppress(*_DAMAGE):
                if (found := right_way_up((path, camera), (file, other))) is not None:
                    return replace(found, editor=None)
    if _TURNING_VIEWER in camera.editor:
        return Unplaced(
            f"{_TURNING_VIEWER} has turned the picture, and no overlapping photo next to it in "
            "its folder shows which way up it is; use the camera's own file"
        )
    return camera


def _neighbours(path: Path) -> Iterator[Path]:
    """Yield the JPEGs that come just after and before a file by name, as a flight's photos do."""
    with suppress(OSError):
        names = _jpeg_names(path.parent.absolute(), path.parent.stat().st_mtime_ns)
        place = bisect.bisect_left(names, path.name)
        for step in (1, -1, 2, -2):  # A drone with two cameras saves their photos in turns.
            if 0 <= place + step < len(names):
                yield path.with_name(names[place + step])


@functools.lru_cache(maxsize=1)  # Or each photo of a large folder would list it again.
def _jpeg_names(folder: Path, version: int) -> list[str]:
    files = (entry.name for entry in os.scandir(folder) if entry.is_file())
    return sorted(name for name in files if name.lower().endswith((".jpg", ".jpeg")))


def _stated_camera(path: Path) -> Camera | Unplaced | None:
    try:
        with JpegImageFile(path) as image:
            exif, stored = image.getexif(), image.size
            found = _DJI_TAG.findall(image.info.get("xmp", b""))
            gps = exif.get_ifd(IFD.GPSInfo)
            if not gps and not found:
                return None
            tags = {**exif, **exif.get_ifd(IFD.Exif)}
    except _DAMAGE:
        return None
    # Closing tags match too, with nothing but space after them.
    dji = {name.decode(): value.strip() for name, value in found if value.strip()}
    try:
        return _camera(gps, tags, dji, stored)
    except _Unusable as error:
        return Unplaced(str(error))


def _camera(gps: Tags, exif: Tags, dji: Tags, stored: tuple[int, int]) -> Camera:
    longitude = _degrees(gps.get(GPS.GPSLongitude), gps.get(GPS.GPSLongitudeRef), "E", "W")
    latitude = _degrees(gps.get(GPS.GPSLatitude), gps.get(GPS.GPSLatitudeRef), "N", "S")
    if not (abs(longitude) <= 180 and abs(latitude) <= 90):
        raise _Unusable("EXIF has no valid GPS latitude and longitude")
    if longitude == latitude == 0 or dji.get("GpsStatus") == b"Invalid":
        raise _Unusable("the GPS had no fix")
    altitude = _required(dji, "RelativeAltitude", "relative altitude")
    if altitude < _LEAST_ALTITUDE:
        raise _Unusable(f"the relative altitude is under {_LEAST_ALTITUDE} m")
    yaw, pitch, roll = _gimbal_angles(dji)
    focal_length = _focal_length(exif, dji, stored)
    editor = _editor(exif)
    if editor is not None and stored[0] < stored[1]:
        raise _Unusable(f"{editor} saved the picture on its side, and no tag says which")
    stated = _number(exif.get(Base.Orientation))
    orientation = int(stated) if stated in range(1, 9) else 1
    size = stored if orientation <= 4 else (stored[1], stored[0])
    return Camera(
        longitude, latitude, altitude, yaw, pitch, roll, focal_length, *size, orientation, editor
    )


def _number(value: Any) -> float:
    """Return a tag's value, or NaN if it is missing or is no finite number."""
    try:
        number = float(value)
    except (TypeError, ValueError, ZeroDivisionError):
        return math.nan
    return number if math.isfinite(number) else math.nan


def _required(dji: Tags, name: str, meaning: str) -> float:
    if math.isnan(value := _number(dji.get(name))):
        raise _Unusable(f"XMP has no {meaning} (drone-dji:{name})")
    return value


def _degrees(parts: Any, side: Any, positive: str, negative: str) -> float:
    """Return degrees, minutes and seconds as one number, or NaN if the hemisphere is not known."""
    if not isinstance(parts, tuple):
        return math.nan
    sign = {positive: 1, negative: -1}.get(str(side).strip("\0 ").upper(), math.nan)
    return sign * sum(abs(_number(part)) / 60**place for place, part in enumerate(parts[:3]))


def _gimbal_angles(dji: Tags) -> list[float]:
    names = "Yaw", "Pitch", "Roll"
    angles = [_required(dji, f"Gimbal{name}Degree", f"gimbal {name.lower()}") for name in names]
    aircraft_is_turned = any(abs(_number(dji.get(f"Flight{name}Degree"))) > 0 for name in names)
    if not any(angles) and aircraft_is_turned:  # As in every photo of a Mini 2.
        raise _Unusable("the gimbal angles are all 0, so the drone did not record them")
    return angles


def _focal_length(exif: Tags, dji: Tags, stored: tuple[int, int]) -> float:
    """Return the focal length in the pixels of this copy, which may have been resized."""
    if _number(exif.get(Base.DigitalZoomRatio)) > 1.01:
        raise _Unusable("digital zoom was used, which the stated focal length may not include")
    taken = _number(exif.get(Base.ExifImageWidth)), _number(exif.get(Base.ExifImageHeight))
    width, height = taken if taken[0] > 0 and taken[1] > 0 else stored
    scale = stored[0] / width
    if not math.isclose(height * scale, stored[1], rel_tol=0.01, abs_tol=1):
        raise _Unusable("the picture was cropped or turned, as its shape is not the one in EXIF")
    calibrated = _number(dji.get("CalibratedFocalLength"))
    # An editor may have changed EXIF's size, but leaves the centre in the camera's own pixels.
    centre = _number(dji.get("CalibratedOpticalCenterX"))
    if calibrated > 0:
        return calibrated * (stored[0] / (2 * centre) if centre > 0 else scale)
    equivalent = _number(exif.get(Base.FocalLengthIn35mmFilm))
    if not equivalent > 0:
        raise _Unusable("EXIF has no 35 mm focal length, and XMP has no calibrated one")
    return equivalent / _FILM_DIAGONAL * _sensor_diagonal(width, height) * scale


def _sensor_diagonal(width: float, height: float) -> float:
    long, short = round(max(width, height)), round(min(width, height))
    if (long, short) in _SENSOR_OF_SIZE:
        return math.hypot(*_SENSOR_OF_SIZE[long, short])
    if long > 1.7 * short:  # A picture of 16:9 has the whole width of a sensor of 4:3.
        return math.hypot(long, long * 3 / 4)
    return math.hypot(long, short)


def _editor(exif: Tags) -> str | None:
    """Return the name in the Software tag, where a camera puts only its firmware's number."""
    software = "".join(filter(str.isprintable, str(exif.get(Base.Software, ""))[:80])).strip()
    return software if re.search("[A-Za-z]{4}", software) else None
