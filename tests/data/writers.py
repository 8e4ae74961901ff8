"""Writes the same small scenes in each label format, as that format's data sets lay them out."""

import json

import numpy as np
from PIL import Image

WIDTH, HEIGHT = 160, 96
SIDES = [WIDTH, HEIGHT] * 2
# Each image's objects, as a class name and corners.
SCENES = [
    [("car", (10, 20, 30, 32)), ("bus", (80, 8, 120, 56))],
    [],
    [("car", (0, 60, 16, 96)), ("car", (100, 40, 160, 52))],
]
NAMES = ["bus", "car"]


def save(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")


def save_rows(file, rows, separator=" "):
    save(file, "".join(f"{separator.join(map(str, row))}\n" for row in rows))


def with_images(folder, split, suffix=".jpg"):
    """Yields each scene's number, file stem and objects, having saved its image."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, objects in enumerate(SCENES, start=1):
        image = Image.new("RGB", (WIDTH, HEIGHT), (len(split) * 9, number * 40, 0))
        for _, box in objects:
            image.paste("white", box)
        stem = f"{number:06}" if folder.name == "img1" else f"{split} é{number}"
        stem = stem.replace(" ", "") if suffix == ".png" else stem
        image.save(folder / f"{stem}{suffix}")
        yield number, stem, objects


def as_sides(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def coco(root, split):
    scenes = list(with_images(root / split, split))
    content = {
        "images": [{"id": number, "file_name": f"{stem}.jpg"} for number, stem, _ in scenes],
        "annotations": [
            {"image_id": number, "category_id": NAMES.index(name), "bbox": as_sides(box)}
            for number, _, objects in scenes
            for name, box in objects
        ],
        "categories": [{"id": id, "name": name} for id, name in enumerate(NAMES)],
    }
    save(root / "annotations" / f"instances_{split}.json", json.dumps(content, indent=1))


def visdrone(root, split):
    folder = root / f"VisDrone2019-DET-{split}"
    for _, stem, objects in with_images(folder / "images", split):
        rows = [[*as_sides(box), 1, {"car": 4, "bus": 9}[name], 0, 0] for name, box in objects]
        save_rows(folder / "annotations" / f"{stem}.txt", rows, ",")


def voc_file(file, objects):
    items = "".join(
        f"<object>\n<name>{name}</name>\n<bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin>\n"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox>\n</object>\n"
        for name, (x0, y0, x1, y1) in objects
    )
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    save(file, f"<annotation>\n<path>C:\\elsewhere.jpg</path>{size}\n{items}</annotation>\n")


def voc(root, split):
    scenes = list(with_images(root / "JPEGImages", split))
    for _, stem, objects in scenes:
        voc_file(root / "Annotations" / f"{stem}.xml", objects)
    save_rows(root / "ImageSets" / "Main" / f"{split}.txt", [[stem] for _, stem, _ in scenes])


def dut(root, split):
    for _, stem, objects in with_images(root / split / "img" / "010", split):
        voc_file(root / split / "xml" / "010" / f"{stem}.xml", objects)


def yolo(root, split):
    for _, stem, objects in with_images(root / "images" / split, split):
        rows = [
            [NAMES.index(name), *np.divide([(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0], SIDES)]
            for name, (x0, y0, x1, y1) in objects
        ]
        if rows:
            save_rows(root / "labels" / split / f"{stem}.txt", rows)
    stale = "path: /another/machine\ntrain: images/train\nval: images/val\n"
    save(root / "data.yaml", f"{stale}names: {NAMES}\n")


def dota(root, split):
    for _, stem, objects in with_images(root / split / "images", split, ".png"):
        diamonds = [
            [x0, y0 + 1, x0 + 1, y1, x1, y1 - 1, x1 - 1, y0, name, 0]
            for name, (x0, y0, x1, y1) in objects
        ]
        header = [["imagesource:GoogleEarth"], ["gsd:0.1"]]
        save_rows(root / split / "labelTxt" / f"{stem}.txt", header + diamonds)


def mot(root, split):
    folder = root / split / "swarm-01"
    rows = [
        [number, track, *as_sides(box), 1, NAMES.index(name) + 1, 1]
        for number, _, objects in with_images(folder / "img1", split)
        for track, (name, box) in enumerate(objects)
    ]
    save_rows(folder / "gt" / "gt.txt", sorted(rows, key=lambda row: row[1]), ",")
    save_rows(folder / "det" / "det.txt", [[1, -1, 1, 1, 5, 5, 0.9]], ",")
    info = f"[Sequence]\nimDir=img1\nseqLength=3\nimWidth={WIDTH}\nimHeight={HEIGHT}\n"
    save(folder / "seqinfo.ini", info)


WRITERS = {writer.__name__: writer for writer in (coco, visdrone, voc, dut, yolo, dota, mot)}


def write_set(root, layout, splits=("train", "val")):
    for split in splits:
        WRITERS[layout](root, split)
    return root
