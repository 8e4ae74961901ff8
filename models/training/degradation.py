"""Makes a training input look as if it was taken from further away, or by a worse camera."""

import io

import numpy as np
from PIL import Image, ImageFilter

CONTRASTS = (0.35, 0.85)  # The share of an object's contrast that haze or fading leaves.
HAZE_LEVELS = (110, 230)
FADING_RADIUS = 12  # In pixels. Smaller things fade into the colour around them, as far ones do.
BLUR_RADII = (0.3, 1.0)  # In pixels. More would erase the smallest objects.
NOISE_LEVELS = (1.0, 6.0)  # Standard deviations, in grey levels.
JPEG_QUALITIES = (30, 85)


def degrade(pixels: np.ndarray, chance: float, random: np.random.Generator) -> np.ndarray:
    """Return uint8 pixels (H, W, 3) after some faults, each of which has this chance."""
    if random.random() < chance:
        pixels = _blend(pixels, random.uniform(*HAZE_LEVELS), random)
    if random.random() < chance:
        around = Image.fromarray(pixels).filter(ImageFilter.BoxBlur(FADING_RADIUS))
        pixels = _blend(pixels, np.asarray(around), random)
    if random.random() < chance:
        blur = ImageFilter.GaussianBlur(random.uniform(*BLUR_RADII))
        pixels = np.array(Image.fromarray(pixels).filter(blur))
    if random.random() < chance:
        noise = random.standard_normal(pixels.shape, np.float32) * random.uniform(*NOISE_LEVELS)
        pixels = (pixels + noise).round().clip(0, 255).astype(np.uint8)
    if random.random() < chance:
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG", quality=int(random.integers(*JPEG_QUALITIES)))
        pixels = np.array(Image.open(file))
    return pixels


def _blend(
    pixels: np.ndarray, other: np.ndarray | float, random: np.random.Generator
) -> np.ndarray:
    share = np.float32(random.uniform(*CONTRASTS))
    return (share * pixels + (1 - share) * other).round().astype(np.uint8)
