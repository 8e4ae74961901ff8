"""Label formats, images, augmentation and tiling."""
