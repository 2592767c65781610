"""Raises a camera's image-quality faults from its observations."""

import math

import numpy as np

from sprayerd.core.detection_result import THRESHOLD_SCORE
from sprayerd.core.events import Observation
from sprayerd.core.faults import Fault, FaultRegistry

# Identical frames over more travel than this mean a frozen camera.
FROZEN_AFTER_M = 0.05
# A single unusable observation, such as a flash of glare, is not a fault.
FAULT_OBSERVATION_COUNT = 2
ALL_TARGET_FRACTION = 0.9
ALL_TARGET_AFTER_M = 20.0
_QUALITY_FAULTS = {"dark": Fault.CAMERA_DARK, "glare": Fault.CAMERA_GLARE, "featureless": Fault.CAMERA_FEATURELESS}


class ImageQualityMonitor:
    def __init__(self, camera_index: int, faults: FaultRegistry) -> None:
        self.needs_frame = False  # the next frame must be processed, regardless of the stride
        self._camera_index, self._faults = camera_index, faults
        self._unusable_count = 0
        self._fingerprint: int | None = None
        self._fingerprint_at_m = 0.0
        self._all_target_since_m = math.inf

    def check_observation(self, observation: Observation, travel_m: float) -> bool:
        """Update the faults, and return whether `observation` is usable for planning."""
        if (
            observation.fingerprint is None
            or observation.fingerprint != self._fingerprint
            or observation.image_quality != "clear"
        ):
            self._fingerprint, self._fingerprint_at_m = observation.fingerprint, travel_m
        is_frozen = abs(travel_m - self._fingerprint_at_m) > FROZEN_AFTER_M
        self._faults.set_active(Fault.CAMERA_FROZEN, is_frozen, self._camera_index)

        target = observation.detection.target
        # A featureless image is usable if the detector finds a target in it.
        is_unusable = observation.image_quality != "clear" and not (
            observation.image_quality == "featureless" and target.max() >= THRESHOLD_SCORE
        )
        self._unusable_count = self._unusable_count + 1 if is_unusable else 0
        self.needs_frame = 0 < self._unusable_count < FAULT_OBSERVATION_COUNT
        for image_quality, fault in _QUALITY_FAULTS.items():
            self._faults.set_active(
                fault,
                self._unusable_count >= FAULT_OBSERVATION_COUNT and observation.image_quality == image_quality,
                self._camera_index,
            )
        if is_frozen or is_unusable:
            return False

        self._faults.set_active(Fault.ROWS_NOT_FOUND, observation.detection.has_no_rows, self._camera_index)
        sample = target[:: 1 + len(target) // 16, :: 1 + target.shape[1] // 16]
        is_all_target = np.count_nonzero(sample >= THRESHOLD_SCORE) > ALL_TARGET_FRACTION * sample.size
        self._all_target_since_m = min(self._all_target_since_m, travel_m) if is_all_target else math.inf
        self._faults.set_active(
            Fault.ALL_TARGET, travel_m - self._all_target_since_m > ALL_TARGET_AFTER_M, self._camera_index
        )
        return True
