"""The map position of any point of the machine at any time of a job.

The odometry path is rotated to the headings that the GNSS fixes give, then translated onto the fixes. Headings are
estimated as in the controller's `Locator`, but from the path both before and after each time.
"""

import numpy as np
from numpy.typing import NDArray

from sprayerd.core.geofence.map_projection import MapProjection
from sprayerd.core.odometry.track import Points
from sprayerd.export.job_time_series import JobTimeSeries

FloatArray = NDArray[np.float64]

GRID_M = 0.25
# Half-width of the heading averaging window along the path; wider if the odometry measures yaw.
HEADING_RADIUS_M, HEADING_RADIUS_WITH_YAW_M = 2.5, 6.0
MIN_PATH_M = 0.5
# Half-width of the window that smooths noise and rounding in the fixes, and the largest jump treated as noise.
SMOOTHING_RADIUS_S, MAX_JITTER_M = 0.5, 0.1
EXTRAPOLATION_S = 2.0  # the last spray lands after the last pose
# The maximum length and yaw of one straight segment, and its minimum length.
MAX_SEGMENT_M, MAX_SEGMENT_RAD, MIN_SEGMENT_M = 10.0, np.radians(2), 0.5
GNSS_ONLY_SEGMENT_M, MIN_GNSS_ONLY_SPEED_MPS = 2.0, 0.5


class Trajectory:
    """Without fixes, `projection` is None and the points are in the odometry frame."""

    def __init__(self, time_series: JobTimeSeries, projection: MapProjection | None = None) -> None:
        rig, poses = time_series.job.rig, time_series.poses
        if len(poses) < 2:
            poses = np.array([[time_series.run_start.start_s + offset_s, 0, 0, 0, 0] for offset_s in (0, 1)], float)
        poses = np.vstack(
            [poses, poses[-1] + (poses[-1] - poses[-2]) * EXTRAPOLATION_S / (poses[-1, 0] - poses[-2, 0])]
        )
        self.times_s, self._heading_rad, self._travel_m = (poses[:, column].copy() for column in (0, 3, 4))
        self._axle, self._map_heading_rad = poses[:, 1] + 1j * poses[:, 2], self._heading_rad
        self._behind_axle_m = rig.behind_axle_m
        self._path_m = _accumulate_steps(np.abs(np.diff(self._travel_m)))
        self.projection: MapProjection | None = None
        self._fix_s, self._fix_path_m, self._corrections = self.times_s[:1], np.zeros(1), np.zeros(1, complex)
        if len(fixes := time_series.fixes):
            self._align_to_fixes(
                fixes, complex(rig.antenna.ahead_m, rig.antenna.right_m), projection or MapProjection(*fixes[0, 1:3])
            )
        step_m, yaw_step_rad = np.diff(self._path_m), np.abs(np.diff(self._map_heading_rad))
        segment_counts = np.minimum(step_m / MAX_SEGMENT_M + yaw_step_rad / MAX_SEGMENT_RAD, step_m / MIN_SEGMENT_M)
        # Where the odometry had no speed, only the fixes give the path, so segments are short.
        gnss_only_m = np.abs(np.diff(np.interp(self.times_s, self._fix_s, self._corrections))) * (step_m == 0)
        gnss_only_m *= gnss_only_m > MIN_GNSS_ONLY_SPEED_MPS * np.diff(self.times_s)
        self._driven_m = self._path_m + _accumulate_steps(gnss_only_m)
        self.cumulative_segments = _accumulate_steps(segment_counts + gnss_only_m / GNSS_ONLY_SEGMENT_M)  # at `times_s`

    def to_map(self, at_s: FloatArray, machine_points: Points | complex) -> Points:
        """Return one row per time. `machine_points` are relative to the nozzle line's centre, along the last axis."""
        axle = np.interp(at_s, self.times_s, self._axle) + np.interp(at_s, self._fix_s, self._corrections)
        rotation = np.exp(1j * np.interp(at_s, self.times_s, self._map_heading_rad))
        return np.asarray(axle[:, None] + (machine_points - self._behind_axle_m) * rotation[:, None])

    def get_travel_m(self, at_s: FloatArray, right_m: FloatArray | float = 0.0) -> FloatArray:
        """Return the odometry distance of the boom point at `right_m`."""
        travel_m, heading_rad = (
            np.interp(at_s, self.times_s, values) for values in (self._travel_m, self._heading_rad)
        )
        return np.asarray(travel_m - right_m * heading_rad)

    def measure_length_m(self, start_s: FloatArray, end_s: FloatArray) -> FloatArray:
        """Return the length of the path between two times."""
        start_m, end_m = (np.interp(at_s, self.times_s, self._driven_m) for at_s in (start_s, end_s))
        return np.asarray(end_m - start_m)

    def get_fix_distance_m(self, at_s: FloatArray) -> FloatArray:
        """Return the path distance to the nearest fix."""
        path_m, fixes_m = np.interp(at_s, self.times_s, self._path_m), self._fix_path_m
        next_index = np.minimum(np.searchsorted(fixes_m, path_m), len(fixes_m) - 1)
        return np.asarray(
            np.minimum(abs(fixes_m[next_index] - path_m), abs(fixes_m[np.maximum(next_index - 1, 0)] - path_m))
        )

    def _align_to_fixes(self, fixes: FloatArray, antenna: complex, projection: MapProjection) -> None:
        fix_s, map_points = fixes[:, 0].copy(), projection.to_metres(fixes[:, 1], fixes[:, 2])
        steps = np.diff(self.to_map(fix_s, antenna)[:, 0])
        if np.abs(steps).sum() >= MIN_PATH_M and np.abs(map_points - map_points[0]).max() >= MIN_PATH_M / 2:
            heading_offset_rad = np.interp(
                self.times_s, fix_s, self._estimate_heading_offsets(np.diff(map_points), steps, antenna)
            )
        elif len(courses := fixes[np.isfinite(fixes[:, 3])]):
            heading_rad = np.interp(courses[-1, 0], self.times_s, self._heading_rad)
            heading_offset_rad = np.full(len(self.times_s), np.radians(courses[-1, 3]) - heading_rad)
        else:
            return
        self._map_heading_rad = self._heading_rad + heading_offset_rad
        self._axle = _accumulate_steps(
            np.diff(self._axle) * np.exp(0.5j * (heading_offset_rad[1:] + heading_offset_rad[:-1]))
        )
        self._corrections = _smooth_corrections(map_points - self.to_map(fix_s, antenna)[:, 0], fix_s)
        self.projection, self._fix_s, self._fix_path_m = projection, fix_s, np.interp(fix_s, self.times_s, self._path_m)

    def _estimate_heading_offsets(self, map_steps: Points, odometer_steps: Points, antenna: complex) -> FloatArray:
        """Return the rotation from the odometry frame to the map at each fix, from the antenna's steps in both."""
        path_m = _accumulate_steps(np.abs(odometer_steps))
        correlation = _accumulate_steps(map_steps * odometer_steps.conj() / np.maximum(np.abs(odometer_steps), 1e-9))
        grid_m = np.arange(0, path_m[-1] + GRID_M, GRID_M)
        radius_cells = round((HEADING_RADIUS_WITH_YAW_M if np.ptp(self._heading_rad) else HEADING_RADIUS_M) / GRID_M)
        weights = 1 - np.linspace(-1, 1, 2 * radius_cells + 1) ** 2  # least-squares weights for a line's slope
        smoothed = np.convolve(np.diff(np.interp(grid_m, path_m, correlation)), weights)[radius_cells:-radius_cells]
        # An antenna ahead of the axle enters a turn earlier than the axle, by its longitudinal offset.
        axle_path_m = path_m - (antenna.real - self._behind_axle_m)
        return np.asarray(np.interp(axle_path_m, grid_m[1:] - GRID_M / 2, np.unwrap(np.angle(smoothed))))


def _smooth_corrections(corrections: Points, times_s: FloatArray) -> Points:
    if len(corrections) < 3:
        return corrections
    index, sums = np.arange(len(corrections)), _accumulate_steps(corrections)
    interval_s = float(np.median(np.diff(times_s)))
    samples_to_end = np.minimum(index, index[::-1])
    radius_samples = np.minimum(int(SMOOTHING_RADIUS_S / interval_s), samples_to_end)
    mean = (sums[index + radius_samples + 1] - sums[index - radius_samples]) / (2 * radius_samples + 1)
    is_jitter = np.abs(corrections[index + radius_samples] - corrections[index - radius_samples]) < 2 * MAX_JITTER_M
    return np.where(is_jitter, mean, corrections)


def _accumulate_steps[Number: (np.float64, np.complex128)](steps: NDArray[Number]) -> NDArray[Number]:
    return np.concatenate([np.zeros(1, steps.dtype), np.cumsum(steps)])
