"""Updates each nozzle's spans from the observations and the motion."""

from dataclasses import replace

from sprayerd.core.events import CameraPose, Observation, PlantHeights
from sprayerd.core.mapping.camera import Camera
from sprayerd.core.mapping.camera_tracks import CameraTracks
from sprayerd.core.mapping.footprint import Footprint
from sprayerd.core.mapping.ground_map import GroundMap
from sprayerd.core.mapping.margins import MarginCalculator
from sprayerd.core.mapping.spans import SpanBuilder
from sprayerd.core.odometry.odometer import Odometry
from sprayerd.core.rig import Rig
from sprayerd.core.scheduling.plan import Spans

# Minimum pulses and gaps are sized for the speed this far ahead, and resized once it changes by this fraction.
SPEED_LOOKAHEAD_S = 0.3
REBUILD_SPEED_FRACTION = 0.05
REBUILD_MARGIN_M = 0.004
# Tracked poses update the margins at least this often, as a speed source may be much slower.
MAX_MARGIN_AGE_S = 0.15


class Planner:
    def __init__(self, rig: Rig, odometry: Odometry) -> None:
        self.tracks = CameraTracks(rig, odometry)
        self.ground_map = GroundMap(rig, odometry, self.tracks)
        self.footprints = [Footprint(camera, rig.nozzles) for camera in rig.cameras]
        self.spans: Spans = ((),) * len(rig.nozzles)
        self.margin_calculator = MarginCalculator(rig, odometry, self.footprints, self.tracks)
        self.margins = self.margin_calculator.compute_margins(0.0, 0.0)
        self._rig, self._odometry = rig, odometry
        self._span_builder = SpanBuilder(rig.nozzles, rig.rules, self.ground_map.grid)
        self._spans_speed_mps = self._updated_s = 0.0

    @property
    def is_strict(self) -> bool:
        return self._rig.rules.crop_protection == "strict" or self.ground_map.has_keep_out

    def add_observation(self, observation: Observation) -> None:
        camera = self.footprints[observation.camera].camera
        if camera.size_px != observation.size_px:
            camera = replace(camera, size_px=observation.size_px)
            self._set_camera(observation.camera, camera)
        score_pixel_m = camera.m_per_px * observation.size_px[0] / observation.detection.target.shape[1]
        grid = self.ground_map.grid
        if grid.column_m > max(score_pixel_m, grid.cell_m):
            self.ground_map.narrow_columns()
            self._span_builder = SpanBuilder(self._rig.nozzles, self._rig.rules, self.ground_map.grid)
        self.ground_map.add_observation(observation)
        self.update_spans(observation.at_s)

    def add_pose(self, pose: CameraPose) -> None:
        odometer = self.tracks.odometers[pose.camera]
        odometer.add_pose(pose)
        self.margin_calculator.monitors[pose.camera].measure_errors()
        if odometer.is_rigid:
            return
        if self.ground_map.update_poses(pose.at_s, [pose.camera]) or pose.at_s > self._updated_s + MAX_MARGIN_AGE_S:
            self.update_spans(pose.at_s)

    def add_plant_heights(self, heights: PlantHeights) -> None:
        self.ground_map.set_plant_heights(heights)
        self.update_spans(heights.at_s)

    def check_tracking(self, now_s: float) -> None:
        """Call on every tick."""
        for odometer in self.tracks.odometers:
            is_stale = odometer.check_timeout(now_s) or now_s > self._updated_s + 2 * MAX_MARGIN_AGE_S
            if is_stale and not odometer.is_rigid:
                self.update_spans(now_s)

    def get_height_m(self, camera_index: int) -> float:
        """Return the camera's mean height."""
        return self.footprints[camera_index].camera.height_m

    def set_height(self, camera_index: int, height_m: float) -> None:
        self._set_camera(camera_index, replace(self.footprints[camera_index].camera, height_m=height_m))

    def _set_camera(self, camera_index: int, camera: Camera) -> None:
        self.footprints[camera_index] = Footprint(camera, self._rig.nozzles)
        self.tracks.odometers[camera_index].camera = camera
        self.margin_calculator.set_footprints(self.footprints)

    def drop_observations(self, now_s: float, camera_index: int | None = None) -> None:
        self.ground_map.drop_observations(camera_index)
        self.update_spans(now_s)

    def update_spans(self, now_s: float) -> None:
        self._updated_s = now_s
        self.ground_map.update_poses(now_s, range(len(self.footprints)))
        dirty_columns = self.ground_map.project_observations()
        motion = self._odometry.motion
        speed_mps = max(0.0, motion.predict_speed_mps(now_s), motion.predict_speed_mps(now_s + SPEED_LOOKAHEAD_S))
        margins = self.margin_calculator.compute_margins(now_s, speed_mps)
        if abs(speed_mps - self._spans_speed_mps) > REBUILD_SPEED_FRACTION * speed_mps or (
            margins != self.margins and margins.compute_change_m(self.margins) > REBUILD_MARGIN_M
        ):
            self._spans_speed_mps = speed_mps
            self.margins = margins
            dirty_columns = range(self.ground_map.grid.column_count)
        # Only the affected lanes are rebuilt, so the cost per frame is independent of the boom's width.
        if dirty_columns and (lanes := self._span_builder.find_affected_lanes(dirty_columns, margins)):
            masks = self.ground_map.build_cell_masks(self._span_builder.get_lane_columns(lanes, margins))
            new_spans = self._span_builder.build_spans(masks, lanes, self.tracks, speed_mps, margins)
            self.spans = (*self.spans[: lanes.start], *new_spans, *self.spans[lanes.stop :])
