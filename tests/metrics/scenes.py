"""Labels and detections with no images behind them."""

from pathlib import Path

import numpy as np

from uavkernels.data.checks import check_labels
from uavkernels.data.dataset import DetectionArrays
from uavkernels.data.formats.labels import ImageLabels, Labels
from uavkernels.data.formats.layout import Part
from uavkernels.data.formats.visdrone import CLASSES


def split_of(images, protocol="coco", side=1000):
    """Each image is rows of x0, y0, x1, y1, class index and Kind."""
    tables = [np.array(rows, dtype=float).reshape(-1, 6) for rows in images]
    labelled = [
        ImageLabels(
            Path(f"{number}.jpg"),
            Path("labels"),
            np.arange(len(table)),
            table[:, :4],
            *table[:, 4:].T.astype(int),
            size=(side, side),
        )
        for number, table in enumerate(tables)
    ]
    part = Part("val", Path("labels"), None)
    return check_labels(part, Labels(labelled, CLASSES, protocol), decode=False).split


def found_of(images):
    """Each image is rows of x0, y0, x1, y1, class index and score."""
    tables = [np.array(rows, dtype=float).reshape(-1, 6) for rows in images]
    return [DetectionArrays(table[:, :4], table[:, 5], table[:, 4].astype(int)) for table in tables]


def random_scenes(random, images=5, objects=12, detections=40, kinds=(0, 0, 0, 0, 2)):
    """Whole pixels and rounded scores, so that there are ties and exact thresholds."""
    truth, found = [], []
    for _ in range(images):
        corners = random.integers(0, 120, (random.integers(1, objects + 1), 2))
        sides = random.choice([4, 8, 16, 20, 32, 40, 96, 120], corners.shape)
        labels = random.integers(0, 3, (len(corners), 1))
        rows = np.hstack([corners, corners + sides, labels, random.choice(kinds, labels.shape)])
        guesses = rows[random.integers(len(rows), size=random.integers(detections))].astype(float)
        guesses[:, :4] += random.integers(-1, 2, (len(guesses), 4)) * random.choice([0, 1, 1.5])
        guesses[random.random(len(guesses)) < 0.2, 4] = random.integers(4)
        guesses[:, 5] = random.random(len(guesses)).round(2)
        truth.append(rows)
        found.append(guesses[np.argsort(-guesses[:, 5], kind="stable")])
    return truth, found


def by_pycocotools(split, found, caps=None, sizes=None):
    """Returns a call that gives its evaluator, once that has accumulated."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def row(image, box, label):
        sides = [*box[:2], box[2] - box[0], box[3] - box[1]]
        return {"image_id": image, "category_id": int(label), "bbox": sides}

    truth, images = COCO(), np.arange(len(split)).repeat(np.diff(split.starts)).tolist()
    objects = zip(images, split.boxes.tolist(), split.labels, split.areas, split.crowd, strict=True)
    truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(split))],
        "categories": [{"id": label} for label in range(len(split.classes))],
        "annotations": [
            row(*own) | {"id": id, "area": area, "iscrowd": int(crowd)}
            for id, (*own, area, crowd) in enumerate(objects, start=1)
        ],
    }
    truth.createIndex()
    results = truth.loadRes(
        [
            row(image, box, label) | {"score": score}
            for image, own in enumerate(found)
            for box, score, label in zip(*(array.tolist() for array in own), strict=True)
        ]
    )

    def run():
        evaluator = COCOeval(truth, results, "bbox")
        evaluator.params.maxDets = caps or evaluator.params.maxDets
        evaluator.params.areaRng = sizes or evaluator.params.areaRng
        evaluator.evaluate()
        evaluator.accumulate()
        return evaluator

    return run
