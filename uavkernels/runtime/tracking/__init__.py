"""Follows objects from frame to frame, and tells the detector where to look.

For each frame, the `tracker` asks `camera` how the picture has moved, and has `association` move
each track on by its `motion`. Then `looks` chooses the windows that the network is run on, and
`association` gives the detections to the `tracks`, which decide their class and when to alert.
"""
