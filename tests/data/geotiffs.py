"""Writes GeoTIFFs, which are sparse where nothing is placed."""

import numpy as np
import rasterio
from rasterio.transform import Affine

UTM = {"crs": "EPSG:32617", "transform": Affine(0.1, 0, 500_000, 0, -0.1, 3_285_000)}
TILED = {"tiled": True, "blockxsize": 128, "blockysize": 128}


def write_geotiff(path, size, pieces, *, overviews=(), mask=None, **options):
    """`pieces` has the pixels (H, W, bands) that go at each left and top."""
    first = next(iter(pieces.values()))
    shape = {"width": size[0], "height": size[1], "count": first.shape[2], "dtype": first.dtype}
    with rasterio.open(path, "w", "GTiff", sparse_ok=True, **shape, **(UTM | options)) as raster:
        for (left, top), pixels in pieces.items():
            window = (top, top + len(pixels)), (left, left + pixels.shape[1])
            raster.write(np.moveaxis(pixels, -1, 0), window=window)
        if mask is not None:
            raster.write_mask(mask)
        if overviews:
            raster.build_overviews(list(overviews), rasterio.enums.Resampling.average)
    return path


def write_whole(path, pixels, **options):
    return write_geotiff(path, pixels.shape[1::-1], {(0, 0): pixels}, **options)
