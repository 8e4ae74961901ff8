"""Necks: they mix the backbone's maps across scales."""
