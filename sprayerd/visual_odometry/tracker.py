"""Tracks one camera's pose from frame to frame."""

import cmath
import math
from functools import partial
from typing import NamedTuple

import numpy as np

from sprayerd.core.events import CameraPose, SpeedSample, TrackingFailure
from sprayerd.core.mapping.camera import Camera
from sprayerd.core.odometry.track import Points
from sprayerd.visual_odometry.birds_eye_view import BirdsEyeView, FloatValues, RenderedView, Uint8Image
from sprayerd.visual_odometry.image_registration import GroundMatcher, TileMatches
from sprayerd.visual_odometry.jitter import JitterMeter
from sprayerd.visual_odometry.pose_filter import (
    ACCEL,
    AHEAD,
    HEIGHT,
    KEYFRAME,
    PITCH,
    RADIAL,
    RATE,
    RIGHT,
    ROLL,
    YAW,
    LearnedParameters,
    PoseFilter,
    compute_rays,
    project_rays,
)
from sprayerd.visual_odometry.readout import ReadoutEstimator
from sprayerd.visual_odometry.speed_fusion import SpeedFusion

# Frames are matched against a keyframe until one of these limits is exceeded, so that errors cancel at low speed.
MAX_KEYFRAME_CELLS = 12
MAX_KEYFRAME_WARP = 0.02  # radians, or relative zoom
MAX_KEYFRAME_AGE_S = 0.25
MAX_STEP_S = 1.0
# A frame is skipped if the next one comes within this time, and this fraction of the view.
MAX_SKIPPED_STEP_S, MAX_SKIPPED_FRACTION = 0.04, 0.2
# The same while the boom is rigid: its poses are then needed only to detect a swing.
MAX_RIGID_STEP_S, MAX_RIGID_FRACTION = 0.17, 0.36
SETTLING_S = 0.2
# After a failure the keyframe is kept for this long, as the next frame may match it.
MAX_BRIDGED_S = 0.11
# The expected displacement is accepted without a search if it keeps this fraction of the recent support.
CONFIDENT_SUPPORT_FRACTION = 0.6
MIN_TILE_SIGMA_CELLS, MAX_TILE_SIGMA_CELLS = 0.04, 0.6
# While the machine moves, a smaller fraction of the expected displacement is a shadow, a wheel or dirt on the lens.
MIN_MOVING_FRACTION, MIN_MOVING_CELLS = 0.3, 4.0
PLAUSIBLE_HEIGHT_RANGE = (0.4, 2.0)  # fractions of the nominal height
UNKNOWN_HEIGHT_SIGMA, ASSUMED_HEIGHT_SIGMA = 0.1, 0.02  # fractions of the height, with and without a measured speed
# Leaves are nearer to the lens than the soil, and move in the wind. They are masked if they cover less than this range
# of the view, and tracked if they cover more. Within it, each failure switches to the other.
LEAF_FRACTION_RANGE = (0.4, 0.85)
MAX_TILT_RAD = 0.3
UNKNOWN_RADIAL_SIGMA, CALIBRATED_RADIAL_SIGMA, MAX_RADIAL_CORRECTION = 0.05, 0.01, 0.8
MEAN_HEIGHT_DISTANCE_M = 10.0

NO_MATCH = "the ground is blurred, hidden, or moves too far between frames"
INCOHERENT = "the surface moves, as leaves or water do"
IMPLAUSIBLE = "the image does not move as the speed source says"


class TrackedFrame(NamedTuple):
    """A frame and its pose, in a coordinate frame that lasts while `segment_id` is the same."""

    exposure_s: float
    segment_id: int
    view: RenderedView
    pose: FloatValues  # the filter's six axes
    scan: FloatValues  # their change from the frame's top row to its bottom row
    radial_correction: float

    @property
    def position(self) -> complex:
        return complex(self.pose[AHEAD], self.pose[RIGHT])


class PoseTracker:
    def __init__(self, camera_index: int, camera: Camera, *, has_measured_speed: bool = False) -> None:
        """`camera.size_px` must equal the frame size. Without `has_measured_speed`, its height gives the scale."""
        self.view = BirdsEyeView(camera)
        self.frame: TrackedFrame | None = None  # the newest, if it was tracked
        self.matched_cells: Points = np.zeros(0, complex)  # the tiles of the last tracked frame, in its keyframe
        self.last_view: RenderedView  # set by the first frame
        self.is_tracking = False
        self.jitter = JitterMeter()
        self._camera_index, self._camera, self._has_measured_speed = camera_index, camera, has_measured_speed
        self._matcher = GroundMatcher(self.view.valid_mask)
        self._mean_height_m = camera.height_m
        self._readout = ReadoutEstimator() if camera.readout_s is None else None
        self._keyframe: RenderedView | None = None
        self._keyframe_s = self._tracked_s = self._filter_s = self._restarted_s = -math.inf
        self._support, self._masks_leaves = 0.0, True
        self._segment_id, self._position, self._heading_rad = 0, 0j, 0.0
        self._learned = LearnedParameters(
            (CALIBRATED_RADIAL_SIGMA if camera.lens.distortion else UNKNOWN_RADIAL_SIGMA) ** 2
        )

    @property
    def readout_s(self) -> float:
        return self._readout.readout_s if self._readout else self._camera.readout_s or 0.0

    def set_occlusion(self, occluded_cells: Uint8Image) -> None:
        """Exclude `occluded_cells` of the view, as a tile on a static edge would bias the height and the tilt."""
        self._matcher.set_valid_mask(self.view.valid_mask & (occluded_cells == 0))

    def can_skip_frame(self, exposure_s: float, interval_s: float, *, is_rigid: bool = False) -> bool:
        """`interval_s` is the time until the next frame."""
        step_s = exposure_s + interval_s - self._tracked_s
        is_rigid &= self._tracked_s - self._restarted_s > SETTLING_S
        max_step_s, max_fraction = (
            (MAX_RIGID_STEP_S, MAX_RIGID_FRACTION) if is_rigid else (MAX_SKIPPED_STEP_S, MAX_SKIPPED_FRACTION)
        )
        if not self.is_tracking or step_s > max_step_s:
            return False
        length_m = self.view.shape[0] * self.view.ray_per_cell * self._filter.state[HEIGHT]
        return bool(abs(self._filter.state[RATE]) * step_s < max_fraction * length_m)

    def process_frame(
        self, exposure_s: float, image: Uint8Image, at_s: float, speed: SpeedSample | None = None
    ) -> CameraPose | TrackingFailure | None:
        """`speed` is the newest sample of the active source. Return None for a frame that cannot be compared yet."""
        view, self.frame = self.view.render_view(image), None
        if self._keyframe is None or not 0 < exposure_s - self._filter_s <= MAX_STEP_S:
            self._restart(view, exposure_s)
            return None
        if self._filter.state[RATE] ** 2 > 0.01 and np.array_equal(view.texture, self.last_view.texture):
            return None  # a duplicate frame is not a standstill
        self.last_view = view
        self._filter.predict(exposure_s - self._filter_s, self.jitter.sigma_s)
        self._filter_s = exposure_s
        speed = speed if speed and speed.basis != "camera" else None
        matches = self._match_keyframe(self._keyframe, view, exposure_s, speed)
        cause = self._update_filter(matches, exposure_s, speed) if matches else NO_MATCH
        if not matches or cause:
            self._masks_leaves = not self._masks_leaves
            if matches or not self.is_tracking or exposure_s - self._tracked_s > MAX_BRIDGED_S:
                self._restart(view, exposure_s)
            return TrackingFailure(at_s, self._camera_index, exposure_s, cause)

        pose = self._build_pose(exposure_s, at_s, speed)
        self.is_tracking, self._tracked_s, self._support = True, exposure_s, matches.support
        state, self._learned, self.matched_cells = self._filter.state, self._filter.learned, matches.starts
        self._position += cmath.rect(1, self._heading_rad) * complex(pose.step_ahead_m, pose.step_right_m)
        self._heading_rad += pose.step_yaw_rad
        scan_step = cmath.rect(pose.readout_s, self._heading_rad) * complex(pose.speed_mps, pose.lateral_speed_mps)
        self.frame = TrackedFrame(
            exposure_s,
            self._segment_id,
            view,
            np.array([self._position.real, self._position.imag, self._heading_rad, *state[HEIGHT:RATE]]),
            np.array([scan_step.real, scan_step.imag, *(pose.readout_s * state[RATE + YAW : ACCEL])]),
            pose.radial_correction,
        )
        if (
            abs(matches.shift) > MAX_KEYFRAME_CELLS
            or max(abs(state[YAW]), abs(state[HEIGHT] / state[KEYFRAME + HEIGHT] - 1)) > MAX_KEYFRAME_WARP
            or exposure_s - self._keyframe_s > MAX_KEYFRAME_AGE_S
        ):
            self._filter.set_keyframe()
            self._keyframe, self._keyframe_s = view, exposure_s
        self._tracked_axes = self._filter.state[:HEIGHT].tolist()
        self._tracked_scale_m = self._filter.scale_m
        return pose

    def _restart(self, view: RenderedView, exposure_s: float) -> None:
        min_ray_sigma = MIN_TILE_SIGMA_CELLS * self.view.ray_per_cell
        self._filter = PoseFilter(self._mean_height_m, min_ray_sigma, self._learned)
        scale_sigma = UNKNOWN_HEIGHT_SIGMA if self._has_measured_speed else ASSUMED_HEIGHT_SIGMA
        self._fusion = SpeedFusion(self._filter, exposure_s, scale_sigma, self._camera.right_m, self._readout)
        self._matcher.set_valid_mask(self.view.valid_mask)  # in case the occlusion left too few tiles
        self._keyframe = self.last_view = view
        self._keyframe_s = self._tracked_s = self._filter_s = self._restarted_s = exposure_s
        self.is_tracking, self._segment_id = False, self._segment_id + 1
        self._tracked_axes, self._tracked_scale_m = [0.0] * 3, self._mean_height_m
        self._position, self._heading_rad = 0j, 0.0

    def _match_keyframe(
        self, keyframe: RenderedView, view: RenderedView, exposure_s: float, speed: SpeedSample | None
    ) -> TileMatches | None:
        state, matches = self._filter.state, None
        predict_cells = partial(self._predict_cells, elapsed_s=exposure_s - self._keyframe_s)
        if not LEAF_FRACTION_RANGE[0] < view.leaf_fraction < LEAF_FRACTION_RANGE[1]:
            self._masks_leaves = view.leaf_fraction <= LEAF_FRACTION_RANGE[0]
        old_texture, new_texture = (
            rendered.soil_texture if self._masks_leaves else rendered.texture for rendered in (keyframe, view)
        )
        if self.is_tracking:
            matches = self._matcher.match_tiles(old_texture, new_texture, predict_cells)
        if not matches or matches.support < CONFIDENT_SUPPORT_FRACTION * self._support:
            distance_m = abs(speed.speed_mps) * (exposure_s - self._keyframe_s) if speed else 0.0
            moved_cells = distance_m / state[HEIGHT] / self.view.ray_per_cell
            min_cells = MIN_MOVING_FRACTION * moved_cells if moved_cells > MIN_MOVING_CELLS else 0.0
            searched = self._matcher.search_matches(old_texture, new_texture, predict_cells, min_cells)
            matches = max(filter(None, (matches, searched)), key=lambda candidate: candidate.support, default=None)
        return None if matches and abs(matches.shift) < 1 and self.view.is_blank(view) else matches

    def _predict_cells(self, cells: Points, elapsed_s: float) -> Points:
        """Return where the ground at `cells` of the keyframe is expected in the current view."""
        state, view = self._filter.state, self.view
        points = project_rays(state[KEYFRAME:], view.correct_rays(cells, state[RADIAL]))
        predicted = view.find_cells(compute_rays(state, points), state[RADIAL])
        if not self.readout_s:
            return predicted
        delays_s = self.readout_s * (view.get_scan_phases(predicted) - view.get_scan_phases(cells))
        return cells + (predicted - cells) / np.maximum(1 - delays_s / elapsed_s, 0.5)

    def _update_filter(self, matches: TileMatches, exposure_s: float, speed: SpeedSample | None) -> str:
        """Return the cause of a failure, or an empty string."""
        pose_filter, cells = self._filter, np.array([matches.starts, matches.ends])
        scan_phases = self.view.get_scan_phases(cells)
        pose_filter.update_rays(
            self.view.to_rays(cells),
            self.view.get_radial_gradients(cells),
            self.readout_s * scan_phases,
            matches.support,
        )
        if pose_filter.ray_sigma > MAX_TILE_SIGMA_CELLS * self.view.ray_per_cell:
            return INCOHERENT
        step_m, yaw_rad = self._compute_step()
        scan_rate_hz = float(np.diff(scan_phases, axis=0).mean()) / (exposure_s - self._keyframe_s)
        # Along the mean heading, as a turn would shorten the chord.
        self._fusion.record_step(exposure_s, (step_m * cmath.rect(1, -yaw_rad / 2)).real, yaw_rad, scan_rate_hz)
        gives_scale = self._gives_scale(speed)
        if speed and not self._fusion.fuse_sample(speed, gives_scale=gives_scale):
            return IMPLAUSIBLE
        state, distance_m = pose_filter.state, abs(pose_filter.state[RATE]) * (exposure_s - self._tracked_s)
        lowest_m, highest_m = (fraction * self._camera.height_m for fraction in PLAUSIBLE_HEIGHT_RANGE)
        if not (lowest_m < state[HEIGHT] < highest_m and math.hypot(state[PITCH], state[ROLL]) < MAX_TILT_RAD):
            return IMPLAUSIBLE
        if abs(state[RADIAL]) > MAX_RADIAL_CORRECTION:
            return INCOHERENT
        if gives_scale:
            self._mean_height_m += (state[HEIGHT] - self._mean_height_m) * min(1, distance_m / MEAN_HEIGHT_DISTANCE_M)
        else:
            self._fusion.assume_height(self._mean_height_m, distance_m, exposure_s - self._tracked_s)
        return ""

    def _gives_scale(self, speed: SpeedSample | None) -> bool:
        """Only source 0 does, as a fallback source has a different scale, and not from driven wheels, which slip."""
        return self._has_measured_speed and speed is not None and speed.source == 0 and speed.basis != "drive"

    def _compute_step(self) -> tuple[complex, float]:
        """Return the displacement and the yaw since the last tracked frame, in its directions."""
        previous_ahead_m, previous_right_m, previous_yaw_rad = self._tracked_axes
        ahead_m, right_m, yaw_rad = self._filter.state[:HEIGHT].tolist()
        previous_m = complex(previous_ahead_m, previous_right_m) * self._filter.scale_m / self._tracked_scale_m
        return (complex(ahead_m, right_m) - previous_m) * cmath.rect(1, -previous_yaw_rad), yaw_rad - previous_yaw_rad

    def _build_pose(self, exposure_s: float, at_s: float, speed: SpeedSample | None) -> CameraPose:
        state, variances = self._filter.state.tolist(), self._filter.covariance.diagonal().clip(0).tolist()
        step, yaw_rad = self._compute_step()
        rotation = cmath.rect(1, -state[YAW])
        velocity, accel = (complex(state[index], state[index + RIGHT]) * rotation for index in (RATE, ACCEL))
        scale_noise = self._fusion.scale.sigma if self._gives_scale(speed) else 0.0
        return CameraPose(
            at_s,
            self._camera_index,
            exposure_s,
            self._tracked_s,
            *(
                round(value, 6)  # keeps recordings small
                for value in (
                    step.real,
                    step.imag,
                    yaw_rad,
                    *state[HEIGHT:RATE],
                    velocity.real,
                    velocity.imag,
                    state[RATE + YAW],
                    state[RATE + PITCH],
                    state[RATE + ROLL],
                    accel.real,
                    accel.imag,
                    state[ACCEL + YAW],
                    self.readout_s,
                    scale_noise,
                    math.sqrt(variances[PITCH]),
                    math.sqrt(variances[ROLL]),
                    self.jitter.sigma_s,
                    state[RADIAL],
                )
            ),
        )
