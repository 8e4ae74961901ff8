"""Gives a video's decoded frames their numbers and times, whatever its time stamps are like."""

import bisect
import math
from collections import deque

_LONGEST_PAUSE = 10.0  # Seconds. FFmpeg, too, takes a longer one in a broadcast stream for a join.
_LEAST_STEP = 0.001  # Seconds.
_HIGHEST_RATE = 250  # A stated rate above it is only the clock's of a variable frame rate.
_MOST_HELD_FRAMES = 17  # How far a decoder's output can lag behind its input.


class FrameClock:
    """Follows one stream. All times are in seconds.

    Frames are counted one by one, so those of a variable frame rate have no gaps in their
    numbers. Only where there is damage does a gap in time stand for lost frames.

    Args:
        step: The stated time from one frame to the next.
        is_broadcast: Whether the format is MPEG's, whose recordings are joined end to end.
        lists_frames: Whether the file lists every frame, even one whose bytes are lost.

    Attributes:
        has_lost_frames: Whether any frame was passed over.
        joins: How often the time stamps started anew.
        stamp: The last frame's own time stamp.
    """

    def __init__(self, step: float, *, is_broadcast: bool, lists_frames: bool) -> None:
        self._stated_step = self._step = step
        self._is_broadcast, self._lists_frames = is_broadcast, lists_frames
        self.has_lost_frames, self.joins, self.stamp = False, 0, 0.0
        self._number, self._seconds, self._origin = -1, 0.0, 0.0
        # For each joined recording, the sorted stamps whose frames have not come yet.
        self._waiting: deque[list[float]] = deque([[]])
        self._highest_stamp = -math.inf
        self._decode_stamp: float | None = None
        self._stamps_fall = self._stamps_are_misplaced = self._stamps_are_sparse = False
        self._packet_joins = 0
        # The seconds and number of the last frame that kept the rate, and how many came since.
        self._last_steady, self._uneven_frames = (0.0, 0), 0
        self._doubtful_frames = 0.0

    def expect(self, stamp: float | None, decode_stamp: float | None) -> None:
        """Note when a packet that goes to the decoder is to be shown, and to be decoded."""
        if decode_stamp is not None:
            if self._decode_stamp is not None and self._is_jump(decode_stamp - self._decode_stamp):
                self._waiting.append([])
                self._packet_joins += 1
            self._decode_stamp = decode_stamp
        if stamp is None:
            self._stamps_are_sparse = True
        else:
            bisect.insort(self._waiting[-1], stamp)
            self._stamps_fall |= stamp < self._highest_stamp
            self._highest_stamp = max(stamp, self._highest_stamp)

    def note_damage(self) -> None:
        """Take gaps for lost frames from now on."""
        self._doubtful_frames = math.inf

    def note_doubt(self) -> None:
        """Take a gap among the next few frames for lost frames."""
        self._doubtful_frames = max(self._doubtful_frames, _MOST_HELD_FRAMES)

    def place(self, stamp: float | None, is_b: bool, overtaken: int) -> tuple[float, int] | None:
        """Return the next frame's seconds and number, or None if damage has made it too late.

        Args:
            stamp: Its time stamp, if it has one.
            is_b: Whether it is a B-frame, which is stored after a frame that is shown later.
            overtaken: How many frames, at most, are stored before it but shown after it.
        """
        if stamp is None:
            stamp = self.stamp + self._stated_step
        # Damage can put a frame out of order, but only a join does so to the packets too.
        is_join = self._packet_joins > self.joins and self._is_jump(stamp - self.stamp)
        if len(self._waiting) > 1 and (is_join or not self._waiting[0]):
            self._waiting.popleft()
        stamp, skipped = self._claim(stamp, is_b, overtaken)
        # A broadcast stream's decoder drops in silence what rests on a lost frame. A single
        # packet with no frame of its own may be the second field of an interlaced one.
        if len(skipped) > 1 and self._is_broadcast and self._number >= 0:
            self.note_doubt()
        in_doubt = self._doubtful_frames > 0
        self._doubtful_frames -= 1

        if self._number < 0:
            skipped = skipped if in_doubt else []
            self._origin = min([stamp, *skipped])
        elif is_join:
            self.joins += 1
            self._origin, skipped = stamp - self._seconds - self._step, []
        elif in_doubt and stamp < self.stamp:
            self.has_lost_frames = True
            return None
        seconds = stamp - self._origin
        if self._number >= 0:
            seconds = max(seconds, self._seconds + _LEAST_STEP)
        self._advance(seconds, self._count_lost(seconds, skipped) if in_doubt else 0)
        self.stamp = stamp
        return seconds, self._number

    def _is_jump(self, gap: float) -> bool:
        if self._is_broadcast:
            return gap < 0 or gap > self._step + _LONGEST_PAUSE
        return gap < -1  # Less is only jitter.

    def _claim(self, stamp: float, is_b: bool, overtaken: int) -> tuple[float, list[float]]:
        """Return a frame's true stamp, and the earlier ones that never got a frame."""
        waiting = self._waiting[0]
        earlier = bisect.bisect_left(waiting, stamp)
        # AVI, and a raw stream that was put into another container, stamp frames in the order in
        # which they are stored. Those are the right times, on the wrong frames. Where only
        # some frames have stamps, these need not fall, but are right.
        self._stamps_are_misplaced |= is_b and not (self._stamps_fall or self._stamps_are_sparse)
        if self._stamps_are_misplaced:
            earlier = max(0, earlier - overtaken)
        skipped = waiting[:earlier]
        del waiting[:earlier]
        if waiting and (self._stamps_are_misplaced or waiting[0] == stamp):
            stamp = waiting.pop(0)
        return stamp, skipped

    def _count_lost(self, seconds: float, skipped: list[float]) -> int:
        """Count by the time where the rate is steady, as a lost packet leaves no stamp."""
        # Damage may show only some frames after its gap, which is then made up for.
        is_steady = self._uneven_frames <= _MOST_HELD_FRAMES and self._step >= 1 / _HIGHEST_RATE
        if self._lists_frames or not is_steady or self._number < 0:
            return len(skipped)
        return max(0, round(self._steps_to(seconds)) - self._number - 1)

    def _steps_to(self, seconds: float) -> float:
        """Return the number that a frame at this time would have at the steady rate."""
        steady_seconds, steady_number = self._last_steady
        return steady_number + (seconds - steady_seconds) / self._step

    def _advance(self, seconds: float, lost: int) -> None:
        self.has_lost_frames |= lost > 0
        self._number += 1 + lost
        self._seconds = seconds
        # The first step is measured, as the stated one may be that of half a frame.
        is_even = self._number == 1 or abs(self._steps_to(seconds) - self._number) < 1 / 3
        if is_even and lost == 0 and self._number > 0:
            self._last_steady, self._step = (seconds, self._number), seconds / self._number
            self._uneven_frames = 0
        else:
            self._uneven_frames += 1
