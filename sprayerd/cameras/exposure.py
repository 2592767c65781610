"""Automatic exposure with a maximum time that limits motion blur.

Neither UVC nor libcamera can cap its own automatic exposure below the frame time.
"""

from sprayerd.cameras.source import Image

TARGET_BRIGHTNESS = 110
MIN_EXPOSURE_S = 1e-4
DEAD_BAND = 0.15
MAX_STEP_RATIO = 1.5  # a change takes effect after several frames, so a full correction would overshoot


class CappedExposure:
    def __init__(self, max_exposure_s: float) -> None:
        self.time_s = self._max_exposure_s = max_exposure_s

    def adjust_to_image(self, image: Image) -> bool:
        """Return True if `time_s` has changed."""
        ratio = TARGET_BRIGHTNESS / max(float(image[::32, ::32].mean()), 1.0)
        if abs(ratio - 1) < DEAD_BAND:
            return False
        previous_s = self.time_s
        requested_s = previous_s * min(max(ratio, 1 / MAX_STEP_RATIO), MAX_STEP_RATIO)
        self.time_s = min(max(requested_s, MIN_EXPOSURE_S), self._max_exposure_s)
        return self.time_s != previous_s
