"""One camera's history of poses: tracked from its frames where possible, and from the speed source elsewhere.

A pose is that of the axle which a rigid boom would have, given where this camera is.
"""

import bisect
import cmath
import math
from collections import deque
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

from sprayerd.core.events import CameraPose
from sprayerd.core.mapping.camera import Camera
from sprayerd.core.odometry.odometer import HISTORY_S, Odometry, limit_curvature
from sprayerd.core.odometry.track import Pose
from sprayerd.core.scheduling.motion import Motion

# A tracked pose is extrapolated for this many frame intervals after it arrives, within these limits.
POSE_TIMEOUT_INTERVAL_COUNT, MIN_TIMEOUT_S, MAX_TIMEOUT_S = 2.5, 0.09, 0.3
CURVATURE_SMOOTHING_M = 2.0
# A pose shows the direction at another time only if this deceleration could not have reversed it.
MIN_DIRECTION_SPEED_MPS, MAX_DECELERATION_MPS2 = 0.08, 4.0
MAX_DIRECTION_AGE_S = 0.3
MAX_GAP_COUNT = 16


@dataclass
class TrackedPose:
    exposure_s: float
    event: CameraPose
    pose: Pose
    machine_pose: Pose  # by the speed source, at the same time
    is_continuous: bool  # with the previous tracked pose


class TrackingGap(NamedTuple):
    duration_s: float
    end_travel_m: float  # the machine's


class CameraOdometry:
    def __init__(self, odometry: Odometry, camera: Camera, behind_axle_m: float) -> None:
        self.machine = odometry
        self.camera = camera  # at its mean height, which applies to frames that are not tracked
        self.is_tracking = False  # tracked poses are arriving
        # While they agree with the speed source and the nominal camera, they would add only noise and are not used.
        self.is_rigid = True
        self.history: list[TrackedPose] = []
        self.gaps: deque[TrackingGap] = deque(maxlen=MAX_GAP_COUNT)
        self._lever_m = camera.nadir - behind_axle_m
        self._tracked_motion = Motion()
        self._rigid_origin: TrackedPose | None = None  # where the boom last became rigid
        self._curvature_per_m = 0.0
        self._timeout_s = -math.inf

    @property
    def uses_tracking(self) -> bool:
        return self.is_tracking and not self.is_rigid

    @property
    def has_own_frame(self) -> bool:
        """Whether its poses differ from the speed source's."""
        return not self.is_rigid or self._rigid_origin is not None

    @property
    def motion(self) -> Motion:
        if self.uses_tracking:
            return self._tracked_motion
        motion = self.machine.motion
        if (origin := self._rigid_origin if self.is_rigid else self.history[-1]) is None:
            return motion
        pose, machine_pose = origin.pose, origin.machine_pose
        return motion._replace(
            travel_m=motion.travel_m + pose.travel_m - machine_pose.travel_m,
            heading_rad=motion.heading_rad + pose.heading_rad - machine_pose.heading_rad,
        )

    @property
    def curvature_per_m(self) -> float:
        """That of the machine's path, without the boom's swing."""
        return limit_curvature(self._curvature_per_m) if self.uses_tracking else self.machine.motion.curvature_per_m

    def add_pose(self, event: CameraPose) -> None:
        if self.history and event.previous_s < self.history[-1].exposure_s:
            return
        if not self.history or event.previous_s > self.history[-1].exposure_s:
            self._resume_tracking(event)
        previous = self.history[-1].pose
        pose = self._move_camera(previous, complex(event.step_ahead_m, event.step_right_m), event.step_yaw_rad)
        if distance_m := pose.travel_m - previous.travel_m:
            gain = min(1.0, abs(distance_m) / CURVATURE_SMOOTHING_M)
            self._curvature_per_m += gain * (event.step_yaw_rad / distance_m - self._curvature_per_m)
        machine_pose = self.machine.get_pose_at(event.exposure_s)
        self.history.append(TrackedPose(event.exposure_s, event, pose, machine_pose, is_continuous=True))
        del self.history[: max(0, self._find_index(event.exposure_s - HISTORY_S))]
        timeout_s = POSE_TIMEOUT_INTERVAL_COUNT * (event.exposure_s - event.previous_s)
        self.is_tracking, self._timeout_s = True, event.at_s + min(max(timeout_s, MIN_TIMEOUT_S), MAX_TIMEOUT_S)
        self._update_tracked_motion()

    def set_rigid(self, is_rigid: bool) -> None:
        """The newest pose does not change, so each nozzle's travel is continuous. The earlier ones may."""
        newest = replace(self.history[-1])
        if is_rigid:
            self._rigid_origin = newest
        else:
            target = self.get_pose_at(newest.exposure_s)
            for tracked in self.history:
                tracked.pose = target.apply_displacement(newest.pose, tracked.pose)
            self._update_tracked_motion()
        self.is_rigid = is_rigid

    def _update_tracked_motion(self) -> None:
        event, pose = self.history[-1].event, self.history[-1].pose
        right_m, yaw_rate_rps = self._lever_m.imag, event.yaw_rate_rps
        self._tracked_motion = Motion(
            event.exposure_s,
            pose.travel_m,
            event.speed_mps + right_m * yaw_rate_rps,
            event.accel_mps2 + yaw_rate_rps * event.lateral_speed_mps + right_m * event.yaw_accel_rps2,
            pose.heading_rad,
            yaw_rate_rps=yaw_rate_rps,
            yaw_accel_rps2=event.yaw_accel_rps2,
        )

    def _resume_tracking(self, event: CameraPose) -> None:
        """Add the frame from which `event` steps, placed by the speed source."""
        start_s, machine_pose = event.previous_s, self.machine.get_pose_at(event.previous_s)
        if self.history:
            self.gaps.append(TrackingGap(start_s - self.history[-1].exposure_s, machine_pose.travel_m))
        pose = self._get_untracked_pose_at(start_s)
        self.history.append(TrackedPose(start_s, event, pose, machine_pose, is_continuous=False))
        self._curvature_per_m = self.machine.motion.curvature_per_m

    def check_timeout(self, now_s: float) -> bool:
        """Return True if tracking has just timed out."""
        has_timed_out = self.is_tracking and now_s > self._timeout_s
        self.is_tracking &= not has_timed_out
        return has_timed_out

    def correct_machine_poses(self, since_s: float) -> None:
        """Call after a speed sample has corrected the machine's poses from `since_s` on."""
        for tracked in self.history[max(0, self._find_index(since_s)) :]:
            if self.machine.has_pose_at(tracked.exposure_s):
                tracked.machine_pose = self.machine.get_pose_at(tracked.exposure_s)

    def has_pose_at(self, at_s: float) -> bool:
        return self.machine.has_pose_at(at_s) and (self.is_rigid or at_s >= self.history[-1].exposure_s - HISTORY_S)

    def get_pose_at(self, at_s: float) -> Pose:
        if self.is_rigid:
            origin, machine_pose = self._rigid_origin, self.machine.get_pose_at(at_s)
            return origin.pose.apply_displacement(origin.machine_pose, machine_pose) if origin else machine_pose
        index = self._find_index(at_s)
        if index >= 0 and self.history[index].exposure_s == at_s:
            return self.history[index].pose
        if self.is_tracking if index == len(self.history) - 1 else index >= 0 and self.history[index + 1].is_continuous:
            return self.extrapolate_pose(self.history[index], at_s)
        return self._get_untracked_pose_at(at_s)

    def extrapolate_pose(self, tracked: TrackedPose, at_s: float) -> Pose:
        event, elapsed_s = tracked.event, at_s - tracked.exposure_s
        ahead_m = Motion(0, 0, event.speed_mps, event.accel_mps2).predict_travel_m(elapsed_s)
        right_m = (event.lateral_speed_mps + event.lateral_accel_mps2 * elapsed_s / 2) * elapsed_s
        yaw_rad = (event.yaw_rate_rps + event.yaw_accel_rps2 * elapsed_s / 2) * elapsed_s
        return self._move_camera(tracked.pose, complex(ahead_m, right_m), yaw_rad)

    def find_continuous_pose(self, at_s: float) -> TrackedPose:
        """Return the last tracked pose up to `at_s`, or else the first since tracking last failed."""
        poses = self.history[max(0, self._find_index(at_s)) :]
        return next((tracked for tracked in reversed(poses) if not tracked.is_continuous), poses[0])

    def find_event(self, exposure_s: float) -> CameraPose | None:
        index = self._find_index(exposure_s)
        is_tracked = not self.is_rigid and index >= 0 and self.history[index].exposure_s == exposure_s
        return self.history[index].event if is_tracked else None

    def get_speed_mps(self, at_s: float) -> float:
        """Return the speed of the machine's centre line, by the last tracked pose up to `at_s` or else the first."""
        event = self.history[max(0, self._find_index(at_s))].event
        return event.speed_mps + self._lever_m.imag * event.yaw_rate_rps

    def get_direction(self, at_s: float) -> int:
        """Return 1 or -1 if the images show the machine moving forward or backward at about `at_s`, and else 0."""
        if not self.history:
            return 0
        speed_mps = self.get_speed_mps(at_s)
        age_s = abs(self.history[max(0, self._find_index(at_s))].exposure_s - at_s)
        is_certain = (
            age_s < MAX_DIRECTION_AGE_S and abs(speed_mps) > MIN_DIRECTION_SPEED_MPS + MAX_DECELERATION_MPS2 * age_s
        )
        return (1 if speed_mps > 0 else -1) if is_certain else 0

    def _find_index(self, at_s: float) -> int:
        """Return the index of the last tracked pose up to `at_s`, or -1."""
        return bisect.bisect(self.history, at_s, key=attrgetter("exposure_s")) - 1

    def _get_untracked_pose_at(self, at_s: float) -> Pose:
        machine_pose, index = self.machine.get_pose_at(at_s), self._find_index(at_s)
        if not self.history:
            return machine_pose
        tracked = self.history[max(0, index)]
        return tracked.pose.apply_displacement(tracked.machine_pose, machine_pose)

    def _move_camera(self, pose: Pose, step_m: complex, yaw_rad: float) -> Pose:
        half_rotation = cmath.rect(1, yaw_rad / 2)
        axle_step_m = step_m - (half_rotation * half_rotation - 1) * self._lever_m
        position = pose.position + axle_step_m * cmath.rect(1, pose.heading_rad)
        return Pose(position, pose.heading_rad + yaw_rad, pose.travel_m + (axle_step_m / half_rotation).real)


def build_exposure_camera(camera: Camera, tracked: CameraPose | None, speed_mps: float) -> Camera:
    """Return `camera` as it was at one exposure. `speed_mps` applies if that frame was not tracked."""
    if tracked is None:
        return replace(camera, scan_ahead_m=speed_mps * camera.readout_s) if camera.readout_s else camera
    return replace(
        camera,
        height_m=tracked.height_m,
        radial_correction=tracked.radial_correction,
        boom_pitch_rad=tracked.pitch_rad,
        boom_roll_rad=tracked.roll_rad,
        scan_ahead_m=tracked.readout_s * (tracked.speed_mps + tracked.height_m * tracked.pitch_rate_rps),
        scan_right_m=tracked.readout_s * (tracked.lateral_speed_mps + tracked.height_m * tracked.roll_rate_rps),
    )
