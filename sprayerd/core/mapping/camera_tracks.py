"""The predicted path of each camera's part of the boom, which ties its poses to the rows of the ground map."""

from collections.abc import Sequence

import numpy as np

from sprayerd.core.odometry.camera_odometer import CameraOdometry
from sprayerd.core.odometry.odometer import Odometry
from sprayerd.core.odometry.track import Metres, Pose, Track
from sprayerd.core.rig import Rig
from sprayerd.core.scheduling.motion import Motion

# Half a frame interval: a tracked path is fitted at the mean landing time of the edges that are planned from it.
PLAN_AGE_S = 0.017
MAX_TRACKED_DEVIATION_M = 0.004
# Two cameras that see the same ground may disagree on its row by about this much.
MAX_ROW_DRIFT_M = 0.02


class CameraTracks:
    def __init__(self, rig: Rig, odometry: Odometry) -> None:
        self.odometers = [CameraOdometry(odometry, camera, rig.behind_axle_m) for camera in rig.cameras]
        self.tracks = [Track(Pose(), 0.0, rig.behind_axle_m)] * len(rig.cameras)
        self._odometry, self._right_m = odometry, np.array([nozzle.right_m for nozzle in rig.nozzles])
        # A boom flexes, so each nozzle moves with the nearest tracked camera.
        candidates = np.array(rig.tracked_cameras or [0])
        camera_right_m = np.array([rig.cameras[index].right_m for index in candidates])
        self.lane_cameras: list[int] = candidates[abs(self._right_m[:, None] - camera_right_m).argmin(axis=1)].tolist()
        self.camera_lanes = [np.flatnonzero(np.equal(self.lane_cameras, index)) for index in range(len(rig.cameras))]
        self.lead_s = max(nozzle.on_lag_s for nozzle in rig.nozzles) + PLAN_AGE_S
        self._half_width_m = float(abs(self._right_m).max()) + abs(rig.behind_axle_m)
        self._motions: list[Motion] = []
        self._lane_motions: tuple[Motion, ...] = ()
        self._tolerance_m = rig.rules.cell_m / 2
        self._ends_m = [np.array([min(sides), max(sides)]) for sides in (camera.outline.imag for camera in rig.cameras)]

    @property
    def has_tracked_poses(self) -> bool:
        return any(odometer.has_own_frame for odometer in self.odometers)

    def get_lane_track(self, lane: int) -> Track:
        return self.tracks[self.lane_cameras[lane]]

    @property
    def lane_motions(self) -> tuple[Motion, ...]:
        """The same object until a camera's motion changes."""
        if self.has_tracked_poses and (motions := [odometer.motion for odometer in self.odometers]) != self._motions:
            self._motions, self._lane_motions = motions, tuple([motions[camera] for camera in self.lane_cameras])
        return self._lane_motions

    def compute_lane_offsets_m(self, at_s: float) -> Metres:
        """Return how far each lane is ahead of a rigid boom's at `at_s`."""
        return self.compute_lane_rows_m(at_s) - self._odometry.get_pose_at(at_s).travel_m

    def compute_lane_rows_m(self, at_s: float) -> Metres:
        """Return the ground map's travel at which each lane crosses the boom at `at_s`."""
        rows_m = np.empty(len(self._right_m))
        for odometer, track, lanes in zip(self.odometers, self.tracks, self.camera_lanes, strict=True):
            pose, right_m = odometer.get_pose_at(at_s), self._right_m[lanes]
            scale, offset_m = track.get_travel_transform(right_m)
            rows_m[lanes] = (pose.travel_m - right_m * pose.heading_rad - offset_m) / np.maximum(scale, 1e-3)
        return rows_m

    def update_tracks(self, now_s: float, range_m: float, cameras: Sequence[int]) -> bool:
        """Refit all tracks if that of one of `cameras` deviates within `range_m`. Return whether they changed.

        Fitting them all at one time keeps the rows of neighbouring cameras aligned while the boom swings.
        """
        if not any(self._has_deviation(index, now_s, range_m) for index in cameras):
            return False
        at_s = now_s + self.lead_s * any(odometer.uses_tracking for odometer in self.odometers)
        travel_m = self._odometry.get_pose_at(at_s).travel_m
        for index, odometer in enumerate(self.odometers):
            pose = odometer.get_pose_at(at_s)
            start, behind_axle_m = pose._replace(travel_m=travel_m), self.tracks[index].behind_axle_m
            self.tracks[index] = Track(start, odometer.curvature_per_m, behind_axle_m, pose.travel_m - travel_m)
        return True

    def _has_deviation(self, index: int, now_s: float, range_m: float) -> bool:
        odometer, track = self.odometers[index], self.tracks[index]
        at_s = now_s + self.lead_s * odometer.uses_tracking
        pose = odometer.get_pose_at(at_s)
        travel_m = pose.travel_m - track.travel_offset_m
        if abs(travel_m - self._odometry.get_pose_at(at_s).travel_m) > MAX_ROW_DRIFT_M:
            return True
        if odometer.uses_tracking:
            # Each nozzle's own travel follows a swing of the boom, so only a drift across the lanes needs a refit.
            right_m = self._ends_m[index]
            rows_m, lanes_m = track.to_track_coordinates(pose, 1j * right_m)
            scale, offset_m = track.get_travel_transform(right_m)
            along_m = scale * rows_m + offset_m - pose.travel_m + right_m * pose.heading_rad
            return bool(np.hypot(along_m, lanes_m - right_m).max() > MAX_TRACKED_DEVIATION_M)
        new_track = track._replace(start=pose._replace(travel_m=travel_m), curvature_per_m=odometer.curvature_per_m)
        # Only the near track must be exact: the rest is reprojected before the boom reaches it.
        return any(
            new_track.get_pose_at(row_m).compute_deviation_m(track.get_pose_at(row_m), self._half_width_m)
            > self._tolerance_m
            for row_m in (travel_m, travel_m + range_m / 2)
        )
