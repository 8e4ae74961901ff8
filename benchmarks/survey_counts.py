"""Counts the objects of simulated photo surveys, whose tags err as a drone's do.

Run it as `python benchmarks/survey_counts.py`. It prints the table in docs/surveys.md.
"""

import argparse
from dataclasses import replace

import numpy as np

from uavkernels.data.camera import Camera
from uavkernels.data.projections import from_geocentric
from uavkernels.runtime import Detection, Result
from uavkernels.runtime.geo.overlap import count_once

# From 40 m it shows 69 by 52 m.
CAMERA = Camera(-91.99, 46.84, 40, 0, -90, 0, focal_length=2311, width=4000, height=3000)
FORWARD, SIDEWAYS = 13, 24  # Metres between photos, for overlaps of 75% and 65%.
# Standard deviations of each photo's own errors: metres along each axis, and degrees.
GPS_ERROR, ALTITUDE_ERROR, YAW_ERROR, TILT_ERROR = 1.5, 0.5, 2.0, 0.5
BOX_ERROR = 3  # Pixels.


def on_ground(north_east: np.ndarray) -> np.ndarray:
    """Return the ground points that lie so many metres (N, 2) north and east of the first photo."""
    return CAMERA.eye + np.insert(north_east, 2, CAMERA.altitude, axis=1) @ CAMERA.north_east_down


def moved(north: float, east: float, **changes: float) -> Camera:
    """Return the camera so many metres from the first photo."""
    ((longitude, latitude),) = from_geocentric(on_ground(np.array([[north, east]]))).tolist()
    return replace(CAMERA, longitude=longitude, latitude=latitude, **changes)


def photograph(
    objects: np.ndarray,
    lines: int,
    photos: int,
    rng: np.random.Generator,
    pitch: float = -90,
    recall: float = 1,
) -> list[Result]:
    """Fly to and fro over objects (N, 2), and return each photo's result with its erring tags."""
    positions, results = from_geocentric(on_ground(objects)), []
    for line, step in np.ndindex(lines, photos):
        north, east, yaw = step * FORWARD, line * SIDEWAYS, 180 * (line % 2)
        near = np.abs(objects - (north, east)).max(axis=1) < 150
        pixels = moved(north, east, yaw=yaw, pitch=pitch).to_pixels(positions[near])
        pixels = pixels[((pixels > 0) & (pixels < (CAMERA.width, CAMERA.height))).all(axis=1)]
        pixels = rng.normal(pixels[rng.random(len(pixels)) < recall], BOX_ERROR)
        tags = moved(
            *rng.normal((north, east), GPS_ERROR),
            altitude=rng.normal(CAMERA.altitude, ALTITUDE_ERROR),
            yaw=rng.normal(yaw, YAW_ERROR),
            pitch=rng.normal(pitch, TILT_ERROR),
            roll=rng.normal(0, TILT_ERROR),
        )
        boxes = np.hstack([pixels - 10, pixels + 10]).tolist()
        found = [Detection("sheep", 0, 0.9, tuple(box), 0) for box in boxes]
        size = CAMERA.width, CAMERA.height
        results.append(Result(f"{line}-{step}.jpg", 0, 0, *size, found, georeference=tags))
    return results


def scene(kind: str, extent: tuple[float, float], rng: np.random.Generator) -> np.ndarray:
    """Return the metres (N, 2) north and east of the objects in a field."""
    if kind == "orchard":
        grid = np.stack(np.meshgrid(*(np.arange(0, side, 5) for side in extent)), axis=-1)
        return rng.normal(grid.reshape(-1, 2) + rng.uniform(0, 5, 2), 0.2)
    if kind == "herds":
        return rng.normal(np.repeat(rng.uniform(0, extent, (5, 2)), 40, axis=0), 3)
    places = rng.uniform(0, extent, (20 if kind == "sparse" else 100, 2))
    return np.vstack([places, np.add(places, 0.35)]) if kind == "pairs" else places


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flights", type=int, default=10, help="for each row")
    flights = parser.parse_args().flights
    lines, photos = 5, 10
    extent = (photos - 1) * FORWARD, (lines - 1) * SIDEWAYS
    rows = [(kind, -90, 1.0) for kind in ("sparse", "pairs", "herds", "orchard")]
    rows += [("pairs", -60, 1.0), ("pairs", -90, 0.9)]
    print("| scene | pitch | recall | objects | boxes | bias | mean error | worst error |")
    for kind, pitch, recall in rows:
        totals = []
        for rng in map(np.random.default_rng, range(flights)):
            objects = scene(kind, extent, rng)
            results = photograph(objects, lines, photos, rng, pitch, recall)
            seen, counted = (
                sum(len(result.detections) for result in own)
                for own in (results, count_once(results))
            )
            totals.append((len(objects), seen, counted / len(objects) - 1))
        true, boxes, errors = np.transpose(totals)
        print(
            f"| {kind} | {pitch} | {recall} | {true.mean():.0f} | {boxes.mean():.0f} | "
            f"{errors.mean():+.1%} | {np.abs(errors).mean():.1%} | {np.abs(errors).max():.1%} |"
        )


if __name__ == "__main__":
    main()
