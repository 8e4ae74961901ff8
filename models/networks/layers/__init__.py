"""Building blocks that several parts of the detectors share."""
