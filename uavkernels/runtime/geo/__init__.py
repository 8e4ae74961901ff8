"""Puts detections on the map, counts each object once, and counts by zone."""
