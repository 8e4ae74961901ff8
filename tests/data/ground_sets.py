"""Small rasters with GeoJSON labels."""

import json

import numpy as np
import rasterio
from rasterio import Affine, warp

UTM = "EPSG:32617"


def grid(metres=0.1, turn=0, shift=(0, 0)):
    cos, sin = metres * np.cos(np.radians(turn)), metres * np.sin(np.radians(turn))
    return Affine(cos, sin, 404000 + shift[0], sin, -cos, 3285000 + shift[1])


def place(x, y, transform=None):
    a, b, c, d, e, f = (transform or grid())[:6]
    return [a * x + b * y + c, d * x + e * y + f]


def own_places(side=512):
    """Pixels whose colours say where they are."""
    y, x = np.indices((side, side))
    return np.dstack([x % 256, y % 256, 1 + x // 256 + 8 * (y // 256)]).astype(np.uint8)


def places_in(image):
    """The x and y of the pixels of `own_places` that an image shows."""
    red, green, blue = np.asarray(image).reshape(-1, 3).astype(int).T
    shown = blue != 114
    return (red + 256 * ((blue - 1) % 8))[shown], (green + 256 * ((blue - 1) // 8))[shown]


def painted(boxes, side=512):
    """Red boxes on grey."""
    pixels = np.full((side, side, 3), 60, np.uint8)
    for x0, y0, x1, y1 in np.round(boxes).astype(int):
        pixels[y0:y1, x0:x1] = 255, 0, 0
    return pixels


def lattice(start=8, stop=500, pitch=40, side=24):
    corners = np.stack(np.meshgrid(*[np.arange(start, stop - side, pitch)] * 2), -1).reshape(-1, 2)
    return np.hstack([corners, corners + side]).astype(float)


def write_raster(path, pixels, transform=None, crs=UTM, **profile):
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, count = pixels.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, crs, transform or grid(), pixels.dtype, **profile
    ) as raster:
        raster.write(np.moveaxis(pixels, -1, 0))
    return path


def ring(box, transform=None, crs=UTM):
    x0, y0, x1, y1 = box
    corners = [place(*at, transform) for at in ((x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0))]
    if crs != UTM:
        corners = zip(*warp.transform(UTM, crs, *zip(*corners, strict=True)), strict=True)
    return list(map(list, corners))


def feature(kind, coordinates, /, **properties):
    geometry = {"type": kind, "coordinates": coordinates}
    return {"type": "Feature", "properties": properties, "geometry": geometry}


def polygons(boxes, transform=None, crs=UTM, **properties):
    return [feature("Polygon", [ring(box, transform, crs)], **properties) for box in boxes]


def write_labels(path, features, crs=UTM):
    content = {"type": "FeatureCollection", "features": features}
    if crs is not None:
        content["crs"] = {"type": "name", "properties": {"name": crs}}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path
