import numpy as np
import pytest

from uavkernels.data.splits import DataSet
from uavkernels.data.survey import survey
from uavkernels.errors import DataWarning, InputError

from .ground_sets import (
    UTM,
    feature,
    grid,
    painted,
    place,
    polygons,
    ring,
    write_labels,
    write_raster,
)

BOXES = np.array([[10.0, 20, 40, 44], [70, 60, 100, 100]])
CENTRE = place(50, 50)


@pytest.fixture
def folder(tmp_path):
    write_raster(tmp_path / "ortho.tif", painted(BOXES, 128))
    return tmp_path


def checked(data, format=None):
    (only,) = survey(data, format).splits
    return only


def names(data, format=None):
    split = checked(data, format).split
    return [split.classes[label].name for label in split.labels]


@pytest.mark.parametrize(
    ("crs", "stated"),
    [(UTM, UTM), (UTM, None), ("EPSG:4326", None), ("EPSG:3857", "urn:ogc:def:crs:EPSG::3857")],
)
@pytest.mark.parametrize("turn", [0, 30])
def test_labels_land_on_their_pixels_in_any_projection(tmp_path, crs, stated, turn):
    write_raster(tmp_path / "ortho.tif", painted(BOXES, 128), grid(turn=turn))
    file = write_labels(tmp_path / "a.geojson", polygons(BOXES, grid(turn=turn), crs), stated)
    for data in (tmp_path, file, tmp_path / "ortho.tif"):
        np.testing.assert_allclose(checked(data).split.boxes, BOXES, atol=0.01)


def test_every_kind_of_shape_becomes_a_box(folder):
    features = [
        feature("MultiPolygon", [[ring((0, 0, 10, 10))], [ring((11, 0, 20, 10))]]),
        feature("MultiPolygon", [[ring((0, 20, 5, 25))], [ring((100, 100, 105, 105))]]),
        feature("LineString", ring((30, 0, 40, 10))),
        feature("Point", CENTRE, Radius_m="1"),
        feature("Point", place(80, 50), width_m=2, height_m=2.0),
        feature("Point", place(50, 80)),
        {"type": "Feature", "properties": None, "geometry": None},
    ]
    result = checked(write_labels(folder / "a.geojson", features))
    expected = [[0, 0, 20, 10], [0, 20, 5, 25], [100, 100, 105, 105], [30, 0, 40, 10]]
    expected += [[40, 40, 60, 60], [70, 40, 90, 60], [40, 70, 60, 90]]
    np.testing.assert_allclose(result.split.boxes, expected, atol=0.02)
    assert "1 points have no size" in str(result.notes())
    assert "no geometry; the first is feature 7" in str(result.notes())


@pytest.mark.parametrize(
    ("first", "second", "format", "expected"),
    [
        ({"Label": "oak", "name": "a"}, {"Label": "elm", "name": "b"}, None, ["oak", "elm"]),
        ({"class": None, "species": "oak"}, {"species": " Oak"}, None, ["oak", "oak"]),
        ({"name": "oak"}, {"name": None}, None, ["oak", "oak"]),
        ({"class_id": 3.0}, {"class_id": "7"}, None, ["3", "7"]),
        ({"fid": 1}, {"fid": 2}, None, ["trees", "trees"]),
        ({"class": "a", "art": "b"}, {"class": "a", "art": "c"}, "geojson:art", ["b", "c"]),
        ({"class": "a"}, {"class": "b"}, "geojson:none", ["object", "object"]),
    ],
)
def test_the_class_comes_from_a_property_or_the_files_name(folder, first, second, format, expected):
    features = polygons(BOXES[:1], **first) + polygons(BOXES[1:], **second)
    write_labels(folder / "ortho_trees_2.geojson", features)
    assert [name.lower() for name in names(folder, format)] == expected


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ([feature("Point", CENTRE)], "feature 1: it is a point.*diameter_m"),
        ([feature("Point", CENTRE, diameter_m="1,5")], "feature 1: its size is '1,5'"),
        ([feature("LineString", ring(BOXES[0])[:3])], "feature 1: it is a line"),
        (polygons(BOXES, label="tree", species="oak"), "label or species.*geojson:label"),
        ([*polygons(BOXES, label="a"), *polygons(BOXES, label="b"), *polygons(BOXES)], "feature 5"),
        ([polygons(BOXES, name=f"tree {n}")[0] for n in range(30)], "every feature has another"),
        (polygons(BOXES, grid(shift=(5000, 0))), "no feature .* longitude -81.9.*projection"),
        (polygons([(0, 0, 5000, 50)]), "5,000 pixels long.*'labelled area'"),
    ],
)
def test_unclear_labels_are_refused_by_name(folder, features, message):
    with pytest.raises(InputError, match=rf"(?=.*a\.geojson).*{message}"):
        DataSet(write_labels(folder / "a.geojson", features))


@pytest.mark.parametrize(("name", "advice"), [("a.gpkg", "export"), ("a.json", "rename")])
def test_other_files_of_shapes_get_advice(folder, name, advice):
    write_labels(folder / name, polygons(BOXES))
    with pytest.raises(InputError, match=advice):
        DataSet(folder)


@pytest.mark.filterwarnings("ignore")
def test_a_raster_without_a_place_is_named(tmp_path):
    write_raster(tmp_path / "plain.tif", painted(BOXES, 128), crs=None)
    with pytest.raises(InputError, match=r"plain\.tif holds no coordinate system"):
        DataSet(write_labels(tmp_path / "a.geojson", polygons(BOXES)))


def test_labels_off_the_raster_on_no_data_or_outside_the_area_are_listed(tmp_path):
    pixels = painted(BOXES, 128)
    pixels[:50, 60:] = 255
    write_raster(tmp_path / "ortho.tif", pixels, nodata=255)
    strays = [(200, 0, 210, 10), (90, 10, 100, 20), (10, 115, 20, 125)]
    write_labels(tmp_path / "a.geojson", polygons([*BOXES, *strays]))
    write_labels(tmp_path / "labeled_area.geojson", polygons([(0, 0, 128, 110)]))
    result = checked(tmp_path / "a.geojson")
    assert len(result.split.boxes) == 2
    assert {row.where[-9:]: row.why for row in result.dropped} == {
        "feature 3": "lies outside its image",
        "feature 4": "has no data",
        "feature 5": "lies outside the labelled area",
    }


def test_a_cut_off_raster_is_reported(folder):
    raster = folder / "ortho.tif"
    raster.write_bytes(raster.read_bytes()[:20000])
    with pytest.raises(InputError, match=r"ortho\.tif"):
        DataSet(write_labels(folder / "a.geojson", polygons(BOXES))).for_scoring(None)


def test_files_find_their_rasters_by_place_and_splits_by_folder(tmp_path):
    east = grid(shift=(100, 0))
    write_raster(tmp_path / "train/west.tif", painted(BOXES, 128))
    write_raster(tmp_path / "train/dsm.tif", np.ones((128, 128, 1), np.float32))
    write_raster(tmp_path / "val/east.tif", painted(BOXES, 128), east)
    write_labels(tmp_path / "trees.geojson", polygons(BOXES) + polygons(BOXES[:1], east))
    write_labels(tmp_path / "cars.geojson", polygons(BOXES[1:], east))
    report = survey(tmp_path).report()
    counts = {
        name: [own["boxes"] for own in split["classes"]] for name, split in report["splits"].items()
    }
    assert counts == {"train": [0, 2], "val": [1, 1]}
    assert report["left_out"] == {"rasters without labels": [str(tmp_path / "train/dsm.tif")]}


def test_corrected_detections_find_their_raster_but_join_no_set_around_them(folder):
    source = str(folder / "ortho.tif")
    found = feature("Point", CENTRE, source=source, width_m=2, height_m=1, **{"class": "tree"})
    added = feature("Point", place(90, 90), source=None, **{"class": None})
    file = write_labels(folder / "runs/predict/detections.geojson", [found, added])
    file.with_name("detections.jsonl").touch()
    assert names(file) == ["tree", "tree"]
    write_labels(folder / "cars.geojson", polygons(BOXES[:1]))
    assert names(folder) == ["cars"]


def test_bands_for_photos_are_not_silently_ignored(dataset):
    with pytest.warns(DataWarning, match="bands apply only to rasters"):
        DataSet(dataset, bands=(1,))


def test_zones_beside_other_labels_change_nothing(dataset):
    write_labels(dataset / "fields.geojson", polygons(BOXES))
    assert DataSet(dataset).format == "coco"
