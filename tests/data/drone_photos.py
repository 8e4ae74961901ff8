"""Writes photos with the tags that a DJI drone gives them."""

import math

from PIL import Image
from PIL.ExifTags import GPS, IFD, Base


def save_photo(path, pixels=None, at=(10, 50), exif=(), gps=(), as_elements=False, **dji):
    """By default it looks straight down from 40 m, north up, at 0.1 m a pixel. None drops a tag."""
    image = Image.new("RGB", (400, 300)) if pixels is None else Image.fromarray(pixels)
    longitude, latitude = ((abs(own) // 1, abs(own) % 1 * 60, 0) for own in at)
    place = {GPS.GPSLongitude: longitude, GPS.GPSLongitudeRef: "EW"[at[0] < 0]}
    place |= {GPS.GPSLatitude: latitude, GPS.GPSLatitudeRef: "NS"[at[1] < 0]}
    tags = Image.Exif()
    tags[IFD.GPSInfo] = stated(place | dict(gps))
    lens = stated({Base.FocalLengthIn35mmFilm: 35} | dict(exif))
    tags.update({tag: lens.pop(tag) for tag in (Base.Orientation, Base.Software) if tag in lens})
    tags[IFD.Exif] = lens
    usual = {"RelativeAltitude": "+40.00", "CalibratedFocalLength": 400}
    usual |= {"GimbalYawDegree": 0, "GimbalPitchDegree": -90, "GimbalRollDegree": "+0.00"}
    values = {f"drone-dji:{name}": value for name, value in stated(usual | dji).items()}
    if as_elements:
        text = ">" + "".join(f"\n<{name}>{value}</{name}>" for name, value in values.items())
    else:
        text = "".join(f'\n {name}="{value}"' for name, value in values.items()) + ">"
    xmp = f"<rdf:Description{text}\n</rdf:Description>".encode()
    image.save(path, exif=tags, xmp=xmp, quality=100, subsampling=0)
    return path


def stated(tags):
    return {tag: value for tag, value in tags.items() if value is not None}


def east_and_north(positions, origin):
    """Metres from the origin, by the ellipsoid's two radii and so apart from the product's way."""
    latitude, squared = math.radians(origin[1]), 0.00669438
    across = 6378137 / math.sqrt(1 - squared * math.sin(latitude) ** 2)
    along = across**3 * (1 - squared) / 6378137**2
    degrees = (positions - origin + 180) % 360 - 180
    return degrees * (across * math.cos(latitude), along) * math.pi / 180
