"""Runs a trained model: prediction, graph replay, export, heatmaps and profiling."""
