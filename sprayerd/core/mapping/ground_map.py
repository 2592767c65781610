"""Recent observations, fused into ground cells.

Observations are buffered with their poses and reprojected when the steering changes or the odometry is corrected, so in
a turn a weed is assigned to the lane that passes over it.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.core.events import CameraPose, Observation, OcclusionOnset, PlantHeight, PlantHeights
from sprayerd.core.mapping.camera import Camera
from sprayerd.core.mapping.camera_tracks import CameraTracks
from sprayerd.core.mapping.hidden_ground import exclude_hidden_ground
from sprayerd.core.mapping.plant_heights import PaddedDetection, relocate_plants
from sprayerd.core.mapping.projection import Disc, Grid, VotePatch, Votes, project_contacts, project_scores
from sprayerd.core.mapping.size_filter import suppress_small_targets
from sprayerd.core.odometry.camera_odometer import CameraOdometry, build_exposure_camera
from sprayerd.core.odometry.odometer import Odometry
from sprayerd.core.odometry.track import Pose
from sprayerd.core.rig import Rig
from sprayerd.core.spray_settings import Sensitivity, get_score_threshold, normalize_sensitivity, parse_min_weed_mm

# Ground is retained this far behind the nozzles, so that a weed detected too late can be counted.
RETENTION_BEHIND_M = 0.3
# When reversing, observations are dropped once they are this far beyond the camera's footprint.
RETENTION_AHEAD_M = 2.0
# At low speed, a new observation replaces the previous one to keep within this density.
OBSERVATIONS_PER_FOOTPRINT = 6
MIN_BAND_COLUMN_COUNT = 2
MAX_ONSET_COUNT = 16  # per camera, retained for the frames that are still in the detector
SIDE_PADDING_M = 0.2  # for margins beside the outer nozzles


class CellMasks(NamedTuple):
    """Masks of 0 and 1 that start at `row` and `column`."""

    row: int
    column: int
    target: NDArray[np.uint8]
    protect: NDArray[np.uint8] | None
    keep_out: NDArray[np.uint8] | None
    unobserved: NDArray[np.uint8] | None  # only where protection is strict


@dataclass
class _BufferedObservation:
    observation: Observation
    camera: Camera
    pose: Pose
    far_m: float = 0.0
    is_tracked: bool = False
    plant_heights: tuple[PlantHeight, ...] = ()
    relocated: PaddedDetection | None = None
    is_projected: bool = False
    patch: VotePatch | None = None
    discs: list[Disc] = field(default_factory=list)

    def set_camera(self, odometer: CameraOdometry, tracked: CameraPose | None) -> None:
        speed_mps = odometer.motion.predict_speed_mps(self.observation.exposure_s)
        self.camera, self.is_tracked = build_exposure_camera(odometer.camera, tracked, speed_mps), tracked is not None
        # A stem's base may lie beyond the footprint.
        self.far_m = self.camera.depth_range_m[1] + self.camera.max_range_m * bool(self.observation.detection.contacts)
        self.relocated, self.is_projected = None, False

    def exclude_occlusion(self, onset: OcclusionOnset) -> None:
        """A frame exposed after `onset.at_s` had the occlusion excluded by the camera's thread."""
        if onset.since_s < self.observation.exposure_s <= onset.at_s:
            detection = self.observation.detection
            mask = np.zeros_like(detection.target)
            left, top, right, bottom = np.rint(np.tile(mask.shape[::-1], 2) * onset.box).astype(int).clip(0)
            mask[top:bottom, left:right] = 1
            self.observation = replace(self.observation, detection=exclude_hidden_ground(detection, mask))
            self.relocated, self.is_projected = None, False


class GroundMap:
    def __init__(self, rig: Rig, odometry: Odometry, tracks: CameraTracks) -> None:
        rules = rig.rules
        padding_m = rules.margin_across_m + SIDE_PADDING_M
        left_m = min(nozzle.right_m - nozzle.width_m / 2 for nozzle in rig.nozzles) - padding_m
        right_m = max(nozzle.right_m + nozzle.width_m / 2 for nozzle in rig.nozzles) + padding_m
        # A cell's length sets the timing. Its width only selects the nozzle, so columns are initially wider.
        column_m = min(2 * rules.cell_m, min(nozzle.width_m for nozzle in rig.nozzles) / MIN_BAND_COLUMN_COUNT)
        self.grid = Grid(rules.cell_m, column_m, left_m, math.ceil((right_m - left_m) / column_m))
        self.tracks, self._odometry = tracks, odometry
        self.sensitivity, self.min_weed_mm = rules.sensitivity, rules.min_weed_mm
        self._half_width_m = max(-left_m, right_m) + abs(rig.behind_axle_m)
        self._behind_m = RETENTION_BEHIND_M + rules.margin_along_m - min(nozzle.ahead_m for nozzle in rig.nozzles)
        self._min_row = 0
        self._dirty_columns = range(0)
        self._is_strict = rules.crop_protection == "strict"
        self._buffers: list[list[_BufferedObservation]] = [[] for _ in rig.cameras]
        self._onsets = [deque[OcclusionOnset](maxlen=MAX_ONSET_COUNT) for _ in rig.cameras]

    def add_observation(self, observation: Observation) -> None:
        buffer, odometer = self._buffers[observation.camera], self.tracks.odometers[observation.camera]
        entry = _BufferedObservation(observation, odometer.camera, odometer.get_pose_at(observation.exposure_s))
        entry.set_camera(odometer, odometer.find_event(observation.exposure_s))
        for onset in self._onsets[observation.camera]:
            entry.exclude_occlusion(onset)
        nearest_m, farthest_m = odometer.camera.depth_range_m
        spacing_m = (farthest_m - nearest_m) / OBSERVATIONS_PER_FOOTPRINT
        if len(buffer) > 1 and abs(buffer[-1].pose.travel_m - buffer[-2].pose.travel_m) < spacing_m:
            self._mark_dirty(buffer.pop())
        buffer.append(entry)
        # Only repeated reversing reaches this buffer limit.
        retained_m = RETENTION_AHEAD_M + max(0.0, entry.far_m) + self._behind_m
        del buffer[: -math.ceil(retained_m / max(spacing_m, self.grid.cell_m)) - 2]

    def drop_observations(self, camera_index: int | None = None) -> None:
        for buffer in self._buffers if camera_index is None else [self._buffers[camera_index]]:
            while buffer:
                self._mark_dirty(buffer.pop())

    def set_plant_heights(self, heights: PlantHeights) -> None:
        for entry in self._buffers[heights.camera]:
            if entry.observation.exposure_s == heights.exposure_s:
                entry.plant_heights, entry.relocated, entry.is_projected = heights.plants, None, False

    def exclude_occlusion(self, onset: OcclusionOnset) -> None:
        self._onsets[onset.camera].append(onset)
        for entry in self._buffers[onset.camera]:
            entry.exclude_occlusion(onset)

    def narrow_columns(self) -> None:
        """Reduce the column width to one cell, for score maps in which a small weed could fall between columns."""
        grid = self.grid
        self.grid = grid._replace(
            column_m=grid.cell_m, column_count=math.ceil(grid.column_count * grid.column_m / grid.cell_m)
        )
        self._invalidate_projections()

    def change_settings(self, sensitivity: Sensitivity | None, min_weed_mm: float | None) -> None:
        """None leaves a setting unchanged."""
        self.min_weed_mm = self.min_weed_mm if min_weed_mm is None else parse_min_weed_mm(min_weed_mm)
        self.sensitivity = normalize_sensitivity(sensitivity or self.sensitivity)
        for entry in (entry for buffer in self._buffers for entry in buffer):
            entry.relocated = None
        self._invalidate_projections()

    def update_poses(self, now_s: float, cameras: Sequence[int]) -> bool:
        """Evict the expired observations of `cameras`, and invalidate the projections whose pose or track has changed.

        Return whether a projection is invalid.
        """
        self._min_row = math.floor((self._odometry.get_pose_at(now_s).travel_m - self._behind_m) / self.grid.cell_m)
        for index in cameras:
            buffer, odometer = self._buffers[index], self.tracks.odometers[index]
            travel_m = odometer.get_pose_at(now_s).travel_m
            buffer[:] = [
                entry
                for entry in buffer
                if -RETENTION_AHEAD_M < travel_m - entry.pose.travel_m < entry.far_m + self._behind_m
            ]
            for entry in buffer:
                if odometer.has_pose_at(entry.observation.exposure_s):
                    self._correct_entry(entry, odometer)
        entries = [entry for buffer in self._buffers for entry in buffer]
        if self.tracks.update_tracks(now_s, max((entry.far_m for entry in entries), default=0.0), cameras):
            self._invalidate_projections()
        return not all(entry.is_projected for entry in entries)

    def _correct_entry(self, entry: _BufferedObservation, odometer: CameraOdometry) -> None:
        exposure_s = entry.observation.exposure_s
        pose = odometer.get_pose_at(exposure_s)
        if pose.compute_deviation_m(entry.pose, self._half_width_m) > self.grid.cell_m / 4:
            entry.pose, entry.is_projected = pose, False
        if entry.is_tracked:
            return
        if (tracked := odometer.find_event(exposure_s)) or entry.camera.height_m != odometer.camera.height_m:
            entry.set_camera(odometer, tracked)

    def project_observations(self) -> range:
        """Project new and invalidated observations. Return the columns changed since the last call."""
        threshold = get_score_threshold(self.sensitivity)
        for entry in (entry for buffer in self._buffers for entry in buffer if not entry.is_projected):
            self._mark_dirty(entry)
            detection = entry.observation.detection
            entry.relocated = entry.relocated or relocate_plants(
                detection, entry.camera, entry.plant_heights, threshold
            )
            geometry = entry.camera, entry.pose, self.tracks.tracks[entry.observation.camera], self.grid
            patch = project_scores(entry.relocated, *geometry, threshold)
            entry.patch = suppress_small_targets(patch, self.grid, self.min_weed_mm / 1000)
            entry.discs = project_contacts(detection.contacts, *geometry)
            entry.is_projected = True
            self._mark_dirty(entry)
        dirty_columns, self._dirty_columns = self._dirty_columns, range(0)
        return dirty_columns

    @property
    def has_keep_out(self) -> bool:
        return any(not disc.is_target for buffer in self._buffers for entry in buffer for disc in entry.discs)

    def build_cell_masks(self, columns: range) -> CellMasks | None:
        """Return None if `columns` contain no target."""
        entries = [entry for buffer in self._buffers for entry in buffer]
        discs = [disc for entry in entries for disc in entry.discs]
        patches = [entry.patch for entry in entries if entry.patch and _intersect_ranges(entry.patch.columns, columns)]
        extents = [(patch.row, patch.row + len(patch.target)) for patch in patches]
        extents += [
            (math.floor(disc.row - disc.radius_rows), math.ceil(disc.row + disc.radius_rows) + 1) for disc in discs
        ]
        if not extents:
            return None
        rows = range(max(self._min_row, min(start for start, _ in extents)), max(stop for _, stop in extents))
        target_votes = _sum_votes([(patch, patch.target) for patch in patches], rows, columns)
        target = _draw_discs(
            (target_votes > 0).view(np.uint8), [disc for disc in discs if disc.is_target], rows, columns
        )
        if not target.any():
            return None
        protect = unobserved = None
        if patch_votes := [(patch, patch.protect) for patch in patches if patch.protect is not None]:
            protect_votes = _sum_votes(patch_votes, rows, columns)
            protect = (protect_votes > 0).view(np.uint8)
            unobserved = ((target_votes | protect_votes) == 0).view(np.uint8) if self._is_strict else None
        stems = [disc for disc in discs if not disc.is_target]
        keep_out = _draw_discs(np.zeros_like(target), stems, rows, columns) if stems else None
        return CellMasks(rows.start, columns.start, target, protect, keep_out, unobserved)

    def get_masks(self, rows: range) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return which cells of `rows` have been observed, and which of them are targets."""
        columns = range(self.grid.column_count)
        entries = [entry for buffer in self._buffers for entry in buffer]
        patches = [entry.patch for entry in entries if entry.patch]
        votes = _sum_votes([(patch, patch.target) for patch in patches], rows, columns)
        if discs := [disc for entry in entries for disc in entry.discs if disc.is_target]:
            votes[_draw_discs(np.zeros(votes.shape, np.uint8), discs, rows, columns) > 0] = 1
        return votes != 0, votes > 0

    def get_protect_mask(self, rows: range) -> NDArray[np.bool_]:
        patches = [entry.patch for buffer in self._buffers for entry in buffer if entry.patch]
        patch_votes = [(patch, patch.protect) for patch in patches if patch.protect is not None]
        return _sum_votes(patch_votes, rows, range(self.grid.column_count)) > 0

    def _mark_dirty(self, entry: _BufferedObservation) -> None:
        columns = range(self.grid.column_count) if entry.discs else entry.patch.columns if entry.patch else None
        if columns:
            previous = self._dirty_columns or columns
            self._dirty_columns = range(min(previous.start, columns.start), max(previous.stop, columns.stop))

    def _invalidate_projections(self) -> None:
        self._dirty_columns = range(self.grid.column_count)
        for buffer in self._buffers:
            for entry in buffer:
                entry.is_projected = False


def _intersect_ranges(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _to_relative_slice(part: range, start: int) -> slice:
    return slice(part.start - start, part.stop - start)


def _sum_votes(patch_votes: list[tuple[VotePatch, Votes]], rows: range, columns: range) -> Votes:
    total = np.zeros((len(rows), len(columns)), np.int16)
    for patch, votes in patch_votes:
        along = _intersect_ranges(range(patch.row, patch.row + len(votes)), rows)
        across = _intersect_ranges(patch.columns, columns)
        if along:
            region = total[_to_relative_slice(along, rows.start), _to_relative_slice(across, columns.start)]
            overlap = votes[_to_relative_slice(along, patch.row), _to_relative_slice(across, patch.columns.start)]
            cv2.add(region, overlap, dst=region)
    return total


def _draw_discs(mask: NDArray[np.uint8], discs: list[Disc], rows: range, columns: range) -> NDArray[np.uint8]:
    for disc in discs if rows else ():
        centre = math.floor(disc.column) - columns.start, math.floor(disc.row) - rows.start
        cv2.ellipse(mask, centre, (round(disc.radius_columns), round(disc.radius_rows)), 0, 0, 360, (1,), cv2.FILLED)
    return mask
