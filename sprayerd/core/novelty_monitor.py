"""Raises `unfamiliar_field` when a camera's frames keep differing from the model's training images."""

import numpy as np
from numpy.typing import NDArray

from sprayerd.core.faults import Fault, FaultRegistry

MAX_FAMILIAR_NOVELTY = 1.0
# The excess of unfamiliar over familiar travel that raises the fault. A track or a puddle is shorter.
UNFAMILIAR_AFTER_M = 5.0
MAX_OBSERVATION_M = 2.0  # the most travel that one frame is evidence for


class NoveltyMonitor:
    def __init__(self, camera_index: int, faults: FaultRegistry) -> None:
        self._camera_index, self._faults = camera_index, faults
        self._previous_travel_m: float | None = None
        self._excess_m = 0.0

    def check_novelty(
        self, novelty: float | None, travel_m: float, near_m: NDArray[np.float64], is_armed: bool
    ) -> bool:
        """Update the fault. Roads and yards, crossed while disarmed, do not count.

        Return whether unfamiliar ground has reached the nozzles, which are `near_m` behind the camera's view. That
        happens before the fault is raised.
        """
        previous_m, self._previous_travel_m = self._previous_travel_m, travel_m
        if is_armed and previous_m is not None:
            distance_m = min(abs(travel_m - previous_m), MAX_OBSERVATION_M)
            is_unfamiliar = novelty is not None and novelty > MAX_FAMILIAR_NOVELTY
            self._excess_m = min(
                max(self._excess_m + (distance_m if is_unfamiliar else -distance_m), 0), UNFAMILIAR_AFTER_M
            )
            if self._excess_m in (0, UNFAMILIAR_AFTER_M):
                self._faults.set_active(Fault.UNFAMILIAR_FIELD, self._excess_m > 0, self._camera_index)
        has_reached_nozzles = bool((self._excess_m > near_m.clip(0)).any())
        return has_reached_nozzles or self._faults.is_active(Fault.UNFAMILIAR_FIELD, self._camera_index)
