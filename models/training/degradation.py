"""Makes a training input look as if a worse camera had taken it."""

import io

import numpy as np
from PIL import Image, ImageFilter

BLUR_RADII = (0.3, 1.0)  # In pixels. More would erase the smallest objects.
NOISE_LEVELS = (1.0, 6.0)  # Standard deviations, in grey levels.
JPEG_QUALITIES = (30, 85)


def degrade(pixels: np.ndarray, chance: float, random: np.random.Generator) -> np.ndarray:
    """Return uint8 pixels (H, W, 3) after blur, noise and compression, each with this chance."""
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
