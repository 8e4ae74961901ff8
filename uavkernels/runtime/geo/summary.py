"""What a run that saves positions has to say when it ends."""

from collections import Counter

from uavkernels.runtime.geo.notes import PositionNotes
from uavkernels.runtime.geo.survey import is_placed_photo, without_repeats
from uavkernels.runtime.results import Result


class MapSummary:
    """Follows a run's results, and keeps only those of placed photos.

    Args:
        needs_positions: Whether the user asked for a map. If not, pictures that never had a
            position are worth a note only among some that have.
    """

    def __init__(self, needs_positions: bool) -> None:
        self._is_survey = needs_positions
        self._notes = PositionNotes()
        self._photos: list[Result] = []

    def add(self, result: Result) -> None:
        """Look at one result, or one part of a raster's."""
        self._is_survey |= result.georeference is not None
        self._notes.add(result)
        if is_placed_photo(result):
            self._photos.append(result)

    def warn(self) -> None:
        """Say why sources have no position, once for each cause."""
        if self._is_survey:
            self._notes.warn()

    def counted_once(self) -> str | None:
        """Return a line with the photos' objects, or None unless several photos were placed."""
        if len(self._photos) < 2:
            return None
        photos = without_repeats(self._photos)
        counts = Counter(found.label for photo in photos for found in photo.detections)
        found = ", ".join(f"{count} {label}" for label, count in counts.most_common())
        return f"counted once, the {len(photos)} photos on the map show {found or 'nothing'}"
