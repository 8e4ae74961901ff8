"""Pastes scaled, recoloured pieces of images into one training input."""

from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import Field, model_validator

from uavkernels.data.cutouts import LEAST_SIDE
from uavkernels.data.images import BACKGROUND
from uavkernels.settings import InputSize, Settings

MIN_VISIBLE_SHARE = 0.25
MIN_SIDE = 1.0  # Pixels.
LEAST_ZOOMED_SIDE = 4  # `zoom_range` makes no object smaller than this many pixels.
LARGE_WINDOW = 2**17  # Pixels. From here, reducing by torch's vector code repays a copy.
_LUMA = np.array([0.299, 0.587, 0.114])


class Augmentation(Settings):
    """Holds the settings that turn labelled images into training inputs. `Recipe` includes them."""

    size: InputSize = Field(
        default=(640, 640),
        description="The network input's side, or its height and width, from 64 to 8192 pixels.",
    )
    tiled: bool = Field(
        default=False,
        description="Whether to train on crops at the images' own resolution, and predict in "
        "tiles. Otherwise each whole image is stretched to `size`. If neither this nor "
        "`scene_tile` is set, it is turned on where stretching would ruin the objects.",
    )
    scene_tile: int | None = Field(
        default=None,
        ge=0,
        le=32768,
        description="The side of the tiles that large scenes are cut into, each of which is then "
        "used as an image. 0 turns that off. By default it is off, except for DOTA, "
        "where it is 1024 or `size` if that is larger.",
    )
    scene_overlap: int = Field(
        default=200,
        ge=0,
        description="The least overlap between neighbouring scene tiles, in pixels.",
    )
    background_share: float = Field(
        default=0.15,
        ge=0,
        le=1,
        description="The share of `tiled` crops that are placed with no regard to objects.",
    )
    balance: bool = Field(
        default=True,
        description="Whether `tiled` crops come more often from the rare classes. Without it, an "
        "object that could be of either class is more often given the common one.",
    )
    by_area: bool = Field(
        default=False,
        description="Whether `tiled` crops come more often from images that are larger than most, "
        "which hold more background to learn.",
    )
    mosaic: float = Field(
        default=1.0, ge=0, le=1, description="The chance that an input joins four images."
    )
    zoom: float = Field(
        default=0.5,
        ge=0,
        lt=1,
        description="How much images are scaled at random: by a factor from `1 - zoom` to `1 + "
        "zoom`.",
    )
    zoom_range: float = Field(
        default=1.0,
        ge=1,
        le=16,
        description="The most by which a `tiled` crop or a pasted object is further enlarged or "
        "reduced. Small changes are the likeliest, and objects stay visible and fit the crop.",
    )
    paste: float = Field(
        default=0.0,
        ge=0,
        le=100,
        description="About how many objects are pasted into each input. They are cut from "
        "training images in which they lie on a plain background, such as sky.",
    )
    paste_turn: float = Field(
        default=0.0,
        ge=0,
        le=180,
        description="The most degrees by which some of the pasted objects are turned.",
    )
    paste_specks: float = Field(
        default=0.0,
        ge=0,
        le=1,
        description="The share of pasted objects that are reduced to 3 to 8 pixels. They are put "
        "on plain backgrounds only.",
    )
    degrade: float = Field(
        default=0.0,
        ge=0,
        le=1,
        description="The chance of each of haze, fading of small things, blur, noise and JPEG "
        "compression.",
    )
    shift: float = Field(
        default=0.1,
        ge=0,
        le=0.5,
        description="How far a whole image that is not in a mosaic may move, as a share of the "
        "input's side.",
    )
    flip: float = Field(
        default=0.5,
        ge=0,
        le=1,
        description="The chance that an input is flipped from left to right.",
    )
    hue: float = Field(
        default=0.015,
        ge=0,
        le=0.5,
        description="The largest random change of hue, as a share of the colour circle.",
    )
    saturation: float = Field(
        default=0.7,
        ge=0,
        le=1,
        description="The largest random change of saturation, as a share of its value.",
    )
    brightness: float = Field(
        default=0.4,
        ge=0,
        le=1,
        description="The largest random change of brightness, as a share of its value.",
    )

    @model_validator(mode="after")
    def _check_tiles(self) -> Self:
        if self.scene_tile and self.tiled:
            raise ValueError("scene_tile replaces the random crops of tiled; also set tiled=false")
        if self.scene_tile and self.scene_tile < max(*self.size, self.scene_overlap / 0.75):
            raise ValueError("scene_tile must be at least size, and 4/3 of scene_overlap")
        return self


class Sample(NamedTuple):
    pixels: np.ndarray  # (H, W, 3) uint8
    boxes: np.ndarray  # (N, 4) corners in pixels
    labels: np.ndarray


class Piece(NamedTuple):
    """The part of a labelled image that shows in `region` once it is scaled and moved."""

    image: np.ndarray  # (H, W, 3) uint8
    boxes: np.ndarray
    labels: np.ndarray
    scale: np.ndarray  # x, y
    offset: np.ndarray  # Where the image's corner lands.
    region: np.ndarray  # x0, y0, x1, y1


def compose(pieces: list[Piece], settings: Augmentation, random: np.random.Generator) -> Sample:
    height, width = settings.size
    canvas = Image.new("RGB", (width, height), (BACKGROUND,) * 3)
    least = LEAST_SIDE if settings.zoom_range > 1 else 0
    pasted = [_paste(canvas, piece, colour_matrix(settings, random), least) for piece in pieces]
    boxes, labels = (np.concatenate(arrays) for arrays in zip(*pasted, strict=True))
    if random.random() < settings.flip:
        canvas = canvas.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
    return Sample(np.array(canvas), boxes.astype(np.float32), labels)


def draw_zoom(
    settings: Augmentation, random: np.random.Generator, side: float | None = None, room: float = 0
) -> float:
    """Return a factor within `zoom_range`, for a background or an object with this long `side`.

    It does not enlarge the object beyond `room`.
    """
    if settings.zoom_range == 1:
        return 1.0
    zoom = float(settings.zoom_range ** random.triangular(-1, 0, 1))
    if side is None:
        return zoom
    return min(max(zoom, min(1, LEAST_ZOOMED_SIDE / side)), max(1, room / side))


def stitch(samples: list[Sample]) -> Sample:
    """Return four inputs of one size as the quarters of one input."""
    height, width, _ = samples[0].pixels.shape
    rows = [np.hstack([left.pixels, right.pixels]) for left, right in (samples[:2], samples[2:])]
    corners = np.array([[0, 0], [width, 0], [0, height], [width, height]], np.float32)
    boxes = [own.boxes + np.tile(corner, 2) for own, corner in zip(samples, corners, strict=True)]
    labels = [own.labels for own in samples]
    return Sample(np.vstack(rows), np.concatenate(boxes), np.concatenate(labels))


def _paste(
    canvas: Image.Image, piece: Piece, colours: np.ndarray, least_side: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes and labels that show. Reducing takes no box's side below `least_side`."""
    image, boxes, labels, scale, offset, region = piece
    size = image.shape[1::-1]
    low = np.maximum(region[:2], np.ceil(offset - 1e-6)).astype(int)
    high = np.minimum(region[2:], np.floor(offset + scale * size + 1e-6)).astype(int)
    if (high <= low).any():
        return boxes[:0], labels[:0]
    window = ((np.array([low, high]) - offset) / scale).clip(0, size)
    if scale.max() < 1 and (window[1] - window[0]).prod() >= LARGE_WINDOW:
        window = np.array([np.floor(window[0]), np.ceil(window[1])])  # torch takes whole pixels.
        scale = (high - low) / (window[1] - window[0])
        offset = low - window[0] * scale
        patch = _reduced(_cut(image, window), *(high - low).tolist())
    else:
        reach = 1 + np.maximum(1, 1 / scale)  # Of Pillow's filter, beyond the window.
        around = np.array([np.floor(window[0] - reach).clip(0), np.ceil(window[1] + reach)])
        patch = Image.fromarray(_cut(image, around)).resize(
            tuple(high - low), Image.Resampling.BILINEAR, tuple((window - around[0]).ravel())
        )
    without_offsets = np.hstack([colours, np.zeros((3, 1))])
    canvas.paste(patch.convert("RGB", tuple(without_offsets.ravel().tolist())), tuple(low.tolist()))

    whole = boxes.reshape(-1, 2, 2).clip(0, size) * scale + offset
    # Blur keeps a reduced object wider than its scale says.
    wanted = np.minimum(boxes[:, 2:] - boxes[:, :2], least_side)
    lack = np.maximum(wanted - (whole[:, 1] - whole[:, 0]), 0)
    whole = whole + np.stack([-lack, lack], axis=1) / 2
    shown = whole.clip(low, high)
    whole_sides, sides = whole[:, 1] - whole[:, 0], shown[:, 1] - shown[:, 0]
    # An object larger than the region counts if it fills enough of it.
    possible = np.minimum(whole_sides, high - low).prod(1)
    keep = (sides >= MIN_SIDE).all(1) & (sides.prod(1) >= MIN_VISIBLE_SHARE * possible)
    return shown[keep].reshape(-1, 4), labels[keep]


def _cut(image: np.ndarray, corners: np.ndarray) -> np.ndarray:
    (left, top), (right, bottom) = corners.astype(int)
    return image[top:bottom, left:right]


def _reduced(image: np.ndarray, width: int, height: int) -> Image.Image:
    """Return what Pillow's bilinear `resize` gives, up to rounding, several times faster."""
    pixels = torch.from_numpy(image).unsqueeze(0).permute(0, 3, 1, 2)
    reduced = F.interpolate(pixels, (height, width), mode="bilinear", antialias=True)
    return Image.fromarray(reduced[0].permute(1, 2, 0).numpy())


def colour_matrix(settings: Augmentation, random: np.random.Generator) -> np.ndarray:
    """Return random changes of hue, saturation and brightness as one linear map."""
    hue, saturation, brightness = random.uniform(-1, 1, 3)
    angle = 2 * np.pi * settings.hue * hue
    about_grey = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)
    turn = np.cos(angle) * np.eye(3) + np.sin(angle) * about_grey + (1 - np.cos(angle)) / 3
    matrix = _LUMA + (1 + settings.saturation * saturation) * (turn - _LUMA)
    return matrix * (1 + settings.brightness * brightness)
