"""Scoring protocols, their plots and their result files."""
