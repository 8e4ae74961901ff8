"""Rasters and GeoJSON files come to the same place, whatever their projection."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from uavkernels.data.geojson import read_features
from uavkernels.data.georeference import RasterGeoreference
from uavkernels.data.sources import read_file
from uavkernels.errors import InputError

# Zone 17's central meridian, 81 degrees west, meets the equator at (500000, 0).
UTM = RasterGeoreference((0.1, 0, 500_000, 0, -0.1, 0), "EPSG:32617")
SQUARE = [[500_000, 0], [500_100, 0], [500_100, 100], [500_000, 100], [500_000, 0]]


@pytest.mark.parametrize(
    ("transform", "crs", "corner", "metres"),
    [
        (UTM.transform, UTM.crs, (-81, 0), (0.1 / 0.9996,) * 2),
        ((0.06, 0.16, 500_000, 0.08, -0.12, 1e7), "EPSG:32756", (153, 0), (0.10004, 0.20008)),
        ((1e-6, 0, 10, 0, -1e-6, 60), "EPSG:4326", (10, 60), (0.0558, 0.11141)),
        ((1e-6, 0, 190, 0, -1e-6, 60), "EPSG:4326", (-170, 60), (0.0558, 0.11141)),
        ((1, 0, 984_250, 0, -1, 0), "EPSG:2263", (-74, 40 + 1 / 6), (0.3048, 0.3048)),  # Feet.
        ((1, 0, 0, 0, -1, 8_399_737.89), "EPSG:3857", (0, 60), (0.5013, 0.5004)),
    ],
)
def test_a_raster_is_placed_and_measured_on_the_ground(transform, crs, corner, metres):
    georeference = RasterGeoreference(transform, crs)
    assert georeference.to_map(np.zeros((1, 2)))[0] == pytest.approx(corner, abs=1e-7)
    assert georeference.metres_per_pixel((0, 0)) == pytest.approx(metres, rel=3e-4)
    pixels = np.array([[3.5, 900], [7000, 20]])
    assert georeference.to_pixels(georeference.to_map(pixels)) == pytest.approx(pixels, abs=1e-3)


def test_a_scaled_copy_stays_in_place():
    turned = RasterGeoreference((0.06, 0.16, 500_000, 0.08, -0.12, 0), UTM.crs)
    moved = turned.scaled(0.5, 2).to_map(np.array([[10, 10]]))
    assert moved == pytest.approx(turned.to_map(np.array([[20, 5]])), abs=1e-11)


def test_a_point_outside_the_projection_costs_no_other():
    positions = UTM.to_map(np.array([[0, 0], [1e12, 0], [np.nan, 0], [0, 0]]))
    np.testing.assert_allclose(positions, [[-81, 0], [np.nan] * 2, [np.nan] * 2, [-81, 0]])


def test_proj_stays_off_the_network_whatever_the_environment_says():
    script = (
        "import ctypes, rasterio;"
        "ask = ctypes.CDLL(rasterio._base.__file__).OSRGetPROJEnableNetwork;"
        "print(ask()); import uavkernels.data.projections; print(ask())"
    )
    environment = os.environ | {"PROJ_NETWORK": "ON"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.stdout.split() == [b"1", b"0"]


def save(folder, geometries, crs="EPSG:32617", encoding="utf-8"):
    features = [{"type": "Feature", "properties": None, "geometry": own} for own in geometries]
    content = {"type": "FeatureCollection", "features": features}
    if crs is not None:
        content["crs"] = {"type": "name", "properties": {"name": crs}}
    (folder / "a.geojson").write_text(json.dumps(content), encoding)
    return folder / "a.geojson"


@pytest.mark.parametrize(
    ("crs", "point"),
    [
        (None, [-81, 0]),
        ("urn:ogc:def:crs:OGC:1.3:CRS84", [-81, 0, 12.5]),
        ("urn:ogc:def:crs:EPSG::4326", [-81, 0]),
        ("urn:ogc:def:crs:EPSG::32617", SQUARE[0]),
        ("urn:ogc:def:crs,crs:EPSG::32617,crs:EPSG::5703", [*SQUARE[0], 3]),
        ("http://www.opengis.net/def/crs/EPSG/0/32617", SQUARE[0]),
        ("epsg:32617", SQUARE[0]),
    ],
)
def test_each_spelling_of_a_projection_is_read(tmp_path, crs, point):
    path = save(tmp_path, [{"type": "Point", "coordinates": point}], crs, "utf-8-sig")
    assert read_features(path)[0].points[0][0] == pytest.approx([-81, 0])


def test_each_kind_of_geometry_is_read(tmp_path):
    line = {"type": "LineString", "coordinates": SQUARE}
    many = {"type": "MultiPolygon", "coordinates": [[SQUARE, SQUARE], [SQUARE]]}
    empty = {"type": "Polygon", "coordinates": []}
    both = {"type": "GeometryCollection", "geometries": [line, many]}
    features = read_features(save(tmp_path, [None, empty, many, both]))
    assert [len(feature.arrays()) for feature in features] == [0, 0, 3, 4]
    assert [len(rings) for rings in features[2].polygons] == [2, 1]
    assert features[3].lines[0][2] == pytest.approx([-80.9991, 0.0009], abs=1e-5)


def test_a_projection_is_assumed_only_when_asked(tmp_path):
    path = save(tmp_path, [{"type": "Point", "coordinates": SQUARE[0]}], None)
    assert read_features(path, UTM.crs)[0].points[0][0] == pytest.approx([-81, 0])
    with pytest.raises(InputError, match="names no crs"):
        read_features(path)


def test_a_crs_that_names_a_file_is_not_opened(tmp_path):
    (tmp_path / "a.prj").write_text("+proj=utm +zone=17 +datum=WGS84")
    with pytest.raises(InputError, match="has no code"):
        read_features(save(tmp_path, [], str(tmp_path / "a.prj")))


@pytest.mark.parametrize(
    ("geometry", "crs", "cause"),
    [
        ({"type": "Point", "coordinates": [1, 2]}, "EPSG:999999", "is unknown"),
        ({"type": "Point", "coordinates": [1e12, 2]}, "EPSG:32617", "feature 1 lies outside"),
        ({"type": "Point", "coordinates": SQUARE[2]}, "EPSG:4326", "feature 1 lies outside"),
        ({"type": "Point", "coordinates": [1, None]}, None, "feature 1 is malformed"),
        ({"type": "Polygon", "coordinates": [[1, 2]]}, None, "feature 1 is malformed"),
        ({"type": "Circle", "coordinates": [1, 2]}, None, "no type of geometry"),
        ({"type": "Polygon"}, None, "lacks the member 'coordinates'"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_cause(tmp_path, capfd, geometry, crs, cause):
    with pytest.raises(InputError, match=f"a.geojson.*{cause}"):
        read_features(save(tmp_path, [geometry], crs))
    assert capfd.readouterr().err == ""


def test_a_geotiff_with_an_unknown_code_has_no_position_and_one_with_cut_keys_is_named(tmp_path):
    def frames(stated_keys):
        keys = 1, 1, 0, stated_keys, 1024, 0, 1, 1, 3072, 0, 1, 1234
        tags = {33550: (0.1, 0.1, 0.0), 33922: (0.0, 0.0, 0.0, 5.0, 5.0, 0.0), 34735: keys}
        path = tmp_path / f"{stated_keys}.tif"
        Image.new("RGB", (8, 6)).save(path, tiffinfo=tags)
        return list(read_file(path))

    assert [frame.georeference for frame in frames(2)] == [None]
    with pytest.raises(InputError, match=r"9\.tif: it is cut off, damaged"):
        frames(9)
