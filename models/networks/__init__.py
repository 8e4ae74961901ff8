"""The two detectors as PyTorch modules, with their backbones, necks, decoders and losses."""
