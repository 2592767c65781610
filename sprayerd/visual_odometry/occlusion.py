"""Finds the regions of a view that are static while the ground moves: a wheel, a hose, or dirt on the lens."""

from collections import deque
from typing import NamedTuple

import cv2
import numpy as np
from cv2.typing import MatLike

from sprayerd.core.events import OcclusionOnset
from sprayerd.core.mapping.camera import Camera
from sprayerd.visual_odometry.birds_eye_view import MID_GREY, RenderedView, Uint8Image
from sprayerd.visual_odometry.image_registration import MIN_CONTRAST, compute_median
from sprayerd.visual_odometry.pose_filter import HEIGHT
from sprayerd.visual_odometry.tracker import PoseTracker, TrackedFrame

BLOCK_CELLS = 6
MASK_SIZE_PX = (64, 48)
MIN_BASELINE = 0.15  # the travel between two frames that are compared, in camera heights
# A block is occluded if it changes twice by less than this many grey levels, and this fraction of the ground's change.
MAX_STATIC_CHANGE, MAX_STATIC_FRACTION = 1.0, 0.3
GROUND_QUANTILE = 0.75
MAX_STATIC_MISMATCH = 0.6  # of a block's texture, as a fraction of its contrast; unrelated ground gives 1.4
MIN_BLOCK_COUNT = 9  # of a connected occluded region
ONSET_FRAME_COUNT = 4  # an occlusion began after the first of these compared frames, as the other three show it
_KERNEL = np.ones((3, 3), np.uint8)


class _ViewSample(NamedTuple):
    view: RenderedView
    frame: TrackedFrame | None  # None if the view was not tracked
    travel_m: float | None


class OcclusionMap:
    def __init__(self, camera_index: int, camera: Camera, tracker: PoseTracker) -> None:
        self._camera_index, self._tracker, view = camera_index, tracker, tracker.view
        self._compared_times_s: deque[float] = deque(maxlen=ONSET_FRAME_COUNT)
        self.mask: Uint8Image | None = None  # spans the frame; None if nothing is occluded
        self._block_counts = tuple(max(1, cell_count // BLOCK_CELLS) for cell_count in view.shape[::-1])
        self._previous_changes: MatLike = np.full(self._block_counts[::-1], 255, np.float32)
        self._is_in_view = self._average_blocks(view.valid_mask) > 0.99
        self._had_same_texture = np.zeros_like(self._is_in_view)
        self._max_static_change = 0.0  # in grey levels, from the ground as it was last tracked
        self._height_m = camera.height_m
        self._previous: _ViewSample | None = None
        y, x = (np.indices(MASK_SIZE_PX[::-1]).reshape(2, -1) + 0.5) / np.array(MASK_SIZE_PX[::-1])[:, None]
        cells = view.to_cells(camera.compute_ground_rays(x, y)).reshape(MASK_SIZE_PX[::-1])
        self._maps = [
            ((positions + 0.5) * block_count / cell_count - 0.5).astype(np.float32)
            for positions, block_count, cell_count in zip(
                (cells.real, cells.imag), self._block_counts, view.shape[::-1], strict=True
            )
        ]

    def add_frame(self, exposure_s: float, travel_m: float | None, at_s: float) -> OcclusionOnset | None:
        """Call after each frame that the tracker processed. Update `mask`, and return the part that it has gained.

        `travel_m` is the odometer's, or None if the speed is not measured. It applies while tracking fails.
        """
        sample, previous = _ViewSample(self._tracker.last_view, self._tracker.frame, travel_m), self._previous
        if previous is None:
            self._compared_times_s.append(exposure_s - 1)  # an occlusion may precede the first frame
        baseline = previous and self._compute_baseline(previous, sample)
        # An identical frame shows a frozen camera, which has its own fault.
        if previous is None or baseline is None or np.array_equal(sample.view.texture, previous.view.texture):
            self._previous = sample
            return None
        if baseline < MIN_BASELINE or not self._is_in_view.any():
            return None
        self._compared_times_s.append(exposure_s)
        self._previous = sample
        blocks = self._find_occluded_blocks(previous.view, sample.view)
        previous_mask, self.mask = self.mask, None
        if previous_mask is None and not blocks.any():
            return None
        cell_counts = self._tracker.view.shape[::-1]
        self._tracker.set_occlusion(
            np.asarray(cv2.resize(blocks, cell_counts, interpolation=cv2.INTER_NEAREST), np.uint8)
        )
        if not blocks.any():
            return None
        self.mask = np.asarray(cv2.remap(blocks, self._maps[0], self._maps[1], cv2.INTER_NEAREST), np.uint8)
        left, top, width, height = cv2.boundingRect(
            self.mask if previous_mask is None else cv2.subtract(self.mask, previous_mask)
        )
        box = np.divide([left, top, left + width, top + height], 2 * MASK_SIZE_PX).tolist()
        return OcclusionOnset(at_s, self._camera_index, self._compared_times_s[0], tuple(box)) if width else None

    def _compute_baseline(self, earlier: _ViewSample, later: _ViewSample) -> float | None:
        """Return the travel between two samples in camera heights, or None if it is unknown."""
        if earlier.frame and later.frame and earlier.frame.segment_id == later.frame.segment_id:
            return float(abs(later.frame.position - earlier.frame.position) / later.frame.pose[HEIGHT])
        if earlier.travel_m is None or later.travel_m is None:
            return None
        return abs(later.travel_m - earlier.travel_m) / self._height_m

    def _find_occluded_blocks(self, earlier: RenderedView, later: RenderedView) -> Uint8Image:
        """A smooth object keeps its brightness, and a rough one its texture."""
        latest_changes = self._average_blocks(cv2.absdiff(later.illumination, earlier.illumination))
        changes, self._previous_changes = np.maximum(latest_changes, self._previous_changes), latest_changes
        if self._tracker.frame:
            # The matched tiles lie on the ground, even if it is the smaller part of the view.
            tiles = self._tracker.matched_cells * (changes.shape[1] / later.texture.shape[1])
            tile_changes = changes[tiles.imag.astype(int).clip(max=len(changes) - 1), tiles.real.astype(int)]
            view_changes = np.sort(changes[self._is_in_view])
            ground_change = max(view_changes[int(GROUND_QUANTILE * len(view_changes))], compute_median(tile_changes))
            self._max_static_change = min(MAX_STATIC_CHANGE, MAX_STATIC_FRACTION * ground_change)
        contrast = self._average_blocks(cv2.convertScaleAbs(later.texture, beta=-MID_GREY))
        mismatch = self._average_blocks(cv2.absdiff(later.texture, earlier.texture))
        has_same_texture = (contrast >= MIN_CONTRAST) & (mismatch < MAX_STATIC_MISMATCH * contrast)
        # A narrow strip of smooth ground also keeps its brightness, so the opening removes it.
        is_unchanged = ((changes < self._max_static_change) & self._is_in_view).view(np.uint8)
        is_static = np.asarray(cv2.morphologyEx(is_unchanged, cv2.MORPH_OPEN, _KERNEL), bool)
        is_static |= has_same_texture & self._had_same_texture
        self._had_same_texture = has_same_texture
        _, labels, stats, _ = cv2.connectedComponentsWithStats((is_static & self._is_in_view).view(np.uint8))
        is_occluded = (labels > 0) & (stats[:, cv2.CC_STAT_AREA] >= MIN_BLOCK_COUNT)[np.asarray(labels, np.int32)]
        # The dilation adds the blocks that are partly occluded.
        return np.asarray(cv2.dilate(is_occluded.view(np.uint8), _KERNEL), np.uint8)

    def _average_blocks(self, plane: MatLike) -> MatLike:
        return cv2.resize(plane.astype(np.float32), self._block_counts, interpolation=cv2.INTER_AREA)
