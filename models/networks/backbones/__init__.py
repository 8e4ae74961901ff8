"""Backbones: an image in, maps at strides 4, 8, 16 and 32 out."""
