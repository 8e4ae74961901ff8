"""The scenes, the score and the rivals of `test_tracking.py`."""
