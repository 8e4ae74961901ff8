"""Matching of predictions to objects, and the losses on the matches."""
