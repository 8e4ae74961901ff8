"""Scoring protocols."""
