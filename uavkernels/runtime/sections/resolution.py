"""Brings a raster to the scale at which a model knows its objects."""

import warnings

from uavkernels.data.frames import MOST_ENLARGEMENT, EnlargedFrame, Frame
from uavkernels.errors import DataWarning, InputError
from uavkernels.runtime.card import InferenceSettings


def may_need_sections(frame: Frame, settings: InferenceSettings) -> bool:
    """Return False if `scene_of` is sure to give None. Unlike that, it never warns."""
    is_resampled = settings.ground_resolution is not None and frame.pixel_size() is not None
    return frame.block is not None or is_resampled


class Resolution:
    """Chooses each raster's scale, and gives notice of each new resolution once."""

    def __init__(self, settings: InferenceSettings) -> None:
        self._settings = settings
        self._noted: set[str] = set()

    def scene_of(self, frame: Frame) -> Frame | None:
        """Return the picture that the finest pass scans, or None if the frame needs no sections.

        Raises:
            InputError: The raster is far too coarse for the model.
        """
        settings = self._settings
        if not settings.tiled:
            if frame.block is None:
                return None
            height, width = settings.size
            self._note(
                frame,
                f"is shrunk to {width}x{height}, as the model was trained on whole pictures; "
                "give a scale, such as 1, to scan it in tiles",
            )
            return frame.resized((width, height))
        size = self._size_on_the_ground(frame)
        if size == frame.size and frame.block is None:
            return None
        width, height = (max(1, round(side * settings.scale)) for side in size)
        if frame.block is None and (width > frame.size[0] or height > frame.size[1]):
            return EnlargedFrame(frame, (width, height))
        return frame.resized((width, height))

    def _size_on_the_ground(self, frame: Frame) -> tuple[int, int]:
        wanted = self._settings.ground_resolution
        if wanted is None:
            return frame.size
        trained = f"the model was trained on pixels of {wanted:.3g} m"
        if (metres := frame.pixel_size()) is None:
            # A patch that is being scored, which is no whole file, has been resampled already.
            if frame.is_whole_file or frame.block is not None:
                self._note(frame, f"states no ground resolution and is not resampled; {trained}")
            return frame.size
        size = frame.size_at(wanted)
        own = " by ".join(dict.fromkeys(f"{side:.3g}" for side in metres))
        advice = "give a scale to choose the factor yourself"
        if max(metres) > MOST_ENLARGEMENT * wanted:
            raise InputError(
                f"{frame.path} has pixels of {own} m and {trained}, which is over "
                f"{MOST_ENLARGEMENT} times finer; {advice}"
            )
        if size != frame.size:
            self._note(frame, f"has pixels of {own} m and is resampled, as {trained}; {advice}")
        return size

    def _note(self, frame: Frame, notice: str) -> None:
        """Name the first file that a notice is true of, as a folder may have a thousand."""
        if notice not in self._noted:
            self._noted.add(notice)
            warnings.warn(f"{frame.path} {notice}", DataWarning, stacklevel=2)
