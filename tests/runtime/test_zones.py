"""Objects are counted in the polygons that they lie in."""

import json

import numpy as np
import pytest

from uavkernels.errors import InputError
from uavkernels.runtime.geo.zones import Zones


def ring(west, south, east, north):
    return [[west, south], [east, south], [east, north], [west, north], [west, south]]


def save_zones(path, *zones, kind="Polygon", crs=None):
    """Each zone is its properties and its coordinates."""
    features = [
        {"type": "Feature", "properties": own, "geometry": {"type": kind, "coordinates": rings}}
        for own, rings in zones
    ]
    named = crs and {"type": "name", "properties": {"name": crs}}
    path.write_text(json.dumps({"type": "FeatureCollection", "crs": named, "features": features}))
    return path


def test_holes_overlaps_and_zones_in_several_pieces(tmp_path):
    path = save_zones(
        tmp_path / "a.geojson",
        ({"name": "A"}, [ring(0, 0, 4, 4), ring(1, 1, 2, 2)]),
        ({"name": "B"}, [ring(3, 0, 6, 4)[::-1]]),
        ({"name": "A"}, [ring(0, 3, 1, 9)]),
    )
    positions = np.array([(3.5, 1), (1.5, 1.5), (0.5, 3.5), (0.5, 8), (7, 1)])
    counts = Zones(path).count(positions, ["both", "hole", "twice", "piece", "far"])
    inside = [("A", "both"), ("B", "both"), ("A", "twice"), ("A", "piece")]
    assert counts == dict.fromkeys([*inside, ("(outside)", "hole"), ("(outside)", "far")], 1)


def test_a_zone_across_the_180th_meridian(tmp_path):
    field = {"name": "A"}, [ring(810_000, 8_130_000, 830_000, 8_150_000)]
    zones = Zones(save_zones(tmp_path / "a.geojson", field, crs="EPSG:32760"))
    positions = np.array([(179.99, -16.8), (-179.99, -16.8), (0, -16.8)])
    assert zones.count(positions, ["x"] * 3) == {("A", "x"): 2, ("(outside)", "x"): 1}


@pytest.mark.parametrize(
    ("properties", "names"),
    [
        ([{"id": 1, "crop": "rye", "NAME": "Über"}, {"NAME": None}], ["Über", "feature 2"]),
        ([{"fid": 4, "name": None, "field": "007"}], ["007"]),
        ([{"area": 2.5, "id": 0}], ["0"]),
        ([None, {}], ["feature 1", "feature 2"]),
    ],
)
def test_zones_are_named_by_a_property(tmp_path, properties, names):
    path = save_zones(tmp_path / "a.geojson", *((own, [ring(0, 0, 1, 1)]) for own in properties))
    assert Zones(path).names == [*names, "(outside)"]


def test_a_file_without_polygons_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"a\.geojson has no polygons"):
        Zones(save_zones(tmp_path / "a.geojson"))
    with pytest.raises(InputError, match="feature 1 is no polygon"):
        Zones(save_zones(tmp_path / "a.geojson", ({}, ring(0, 0, 1, 1)), kind="LineString"))
