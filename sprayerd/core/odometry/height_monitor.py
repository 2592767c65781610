"""A camera's mean height, which sets its footprint and places the frames that are not tracked."""

import math
import statistics
from collections import deque

from sprayerd.core.events import CameraPose, GroundDisplacement, SpeedSample
from sprayerd.core.mapping.camera import Camera
from sprayerd.core.odometry.odometer import Odometry

# Fractions of the nominal height.
NOMINAL_TOLERANCE = 0.05  # covers ruts, stubble and speed error
RECOVERY_TOLERANCE = 0.03
MIN_HEIGHT_CHANGE = 0.006
PLAUSIBLE_RATIO_RANGE = (0.65, 1.35)  # outside this range the boom is folded or the reading is invalid

MIN_READING_COUNT, MAX_READING_COUNT = 3, 5
RECOVERY_READING_COUNT = 2
MAX_RELATIVE_SPEED_NOISE = 0.04  # fraction of the speed
MAX_PENDING_COUNT = 8
READING_INTERVAL_S, RECENT_HEIGHT_COUNT = 0.25, 10
MAX_BOUNCE = 0.12  # fraction of the height; it applies until there are that many readings
MAX_SCALE_NOISE = 0.035


class HeightMonitor:
    def __init__(self, nominal_camera: Camera, tolerance_m: float) -> None:
        self.height_m = nominal_camera.height_m
        self._nominal_camera = nominal_camera
        self._tolerance = max(NOMINAL_TOLERANCE, tolerance_m / nominal_camera.height_m)
        self._pending: deque[CameraPose | GroundDisplacement] = deque(maxlen=MAX_PENDING_COUNT)
        self._recent_heights_m: deque[float] = deque(maxlen=RECENT_HEIGHT_COUNT)
        self._reading_s = -math.inf
        self._ratios: list[float] = []

    @property
    def has_deviation(self) -> bool:
        return self.height_m != self._nominal_camera.height_m

    def add_measurement(self, measurement: CameraPose | GroundDisplacement) -> None:
        if isinstance(measurement, CameraPose):
            is_due = measurement.exposure_s >= self._reading_s + READING_INTERVAL_S
            if not (is_due and 0 < measurement.scale_noise < MAX_SCALE_NOISE):
                return
            self._reading_s = measurement.exposure_s
            self._recent_heights_m.append(measurement.height_m)
        self._pending.append(measurement)

    def update_height(self, odometry: Odometry, speed: SpeedSample | None) -> None:
        """Process the pending measurements that the pose history covers. `speed` is from the active source."""
        while self._pending and (height_m := self._compute_height_m(self._pending[0], odometry)) is not None:
            self._pending.popleft()
            ratio = height_m / self._nominal_camera.height_m
            if (
                speed
                and _is_reliable_ground_speed(speed)
                and PLAUSIBLE_RATIO_RANGE[0] < ratio < PLAUSIBLE_RATIO_RANGE[1]
            ):
                self._add_reading(ratio)

    def _compute_height_m(self, measurement: CameraPose | GroundDisplacement, odometry: Odometry) -> float | None:
        if isinstance(measurement, CameraPose):
            # A boom that bounces through its nominal height is not set wrongly.
            heights_m, nominal_m = self._recent_heights_m, self._nominal_camera.height_m
            bounce_m = MAX_BOUNCE * nominal_m * (len(heights_m) < RECENT_HEIGHT_COUNT)
            is_bounce = min(heights_m) - bounce_m < nominal_m < max(heights_m) + bounce_m
            return nominal_m if is_bounce else measurement.height_m
        if measurement.end_s > odometry.motion.at_s:
            return None
        if not odometry.has_pose_at(measurement.start_s):
            return math.nan
        travel_m = odometry.get_pose_at(measurement.end_s).travel_m - odometry.get_pose_at(measurement.start_s).travel_m
        camera = self._nominal_camera
        return camera.height_m * (travel_m - measurement.yaw_rad * camera.right_m) / measurement.displacement_m

    def _add_reading(self, ratio: float) -> None:
        ratios = self._ratios = [*self._ratios, ratio][-MAX_READING_COUNT:]
        if all(abs(reading - 1) < RECOVERY_TOLERANCE for reading in ratios[-RECOVERY_READING_COUNT:]):
            self.height_m = self._nominal_camera.height_m
        elif len(ratios) >= MIN_READING_COUNT:
            median_ratio = statistics.median(ratios)
            change = abs(median_ratio - self.height_m / self._nominal_camera.height_m)
            # On a bouncing boom, the range of the readings exceeds their offset from the current height.
            if change > max(MIN_HEIGHT_CHANGE if self.has_deviation else self._tolerance, max(ratios) - min(ratios)):
                self.height_m = round(median_ratio * self._nominal_camera.height_m, 3)


def _is_reliable_ground_speed(speed: SpeedSample) -> bool:
    """Driven wheels slip, and a fallback source may be a fixed speed or the camera itself."""
    return (
        speed.source == 0
        and speed.basis != "drive"
        and speed.noise_mps <= MAX_RELATIVE_SPEED_NOISE * abs(speed.speed_mps)
    )
