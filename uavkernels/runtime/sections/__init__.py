"""Scans a raster of any size a section at a time, so that memory does not grow with it."""
