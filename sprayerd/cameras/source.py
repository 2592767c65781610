"""The protocol that every frame source implements."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from sprayerd.errors import SprayerError

Image = NDArray[np.uint8]  # height × width × BGR
DEFAULT_FPS = 30.0  # if neither the source nor its table specifies a rate


class DamagedFrameError(SprayerError):
    """One frame is empty, truncated or undecodable. Later frames can still be read."""


class CameraSource(Protocol):
    """Opening and reading raise SprayerError on failure."""

    @property
    def is_recorded(self) -> bool:
        """True if timestamps are relative to the first frame, False if they are on the monotonic clock."""

    @property
    def size_px(self) -> tuple[int, int]: ...

    @property
    def fps(self) -> float: ...

    def grab(self) -> float | None:
        """Advance one frame without decoding. Return its mid-exposure time, or None at the end of a recording."""

    def decode(self) -> Image:
        """Decode the last grabbed frame. Raises DamagedFrameError."""

    def close(self) -> None: ...
