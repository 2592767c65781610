"""Projects one observation onto the ground grid."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.core.detection_result import THRESHOLD_SCORE, GroundContact, ScoreMap
from sprayerd.core.mapping.camera import Camera
from sprayerd.core.mapping.plant_heights import PaddedDetection
from sprayerd.core.odometry.track import Pose, Track

Votes = NDArray[np.int16]

# Weight of a positive vote relative to a negative one, which may come from a misaligned or blurred observation.
POSITIVE_VOTE_WEIGHT = 3
# The exact projection is computed at nodes this many cells apart, and interpolated between them.
NODE_CELLS = 16
MAX_PATCH_LENGTH_M = 20.0


class Grid(NamedTuple):
    """Row r is crossed at a travel of (r + 0.5) cells; column c lies (c + 0.5) columns right of `left_m`."""

    cell_m: float  # along the track
    column_m: float
    left_m: float
    column_count: int


class VotePatch(NamedTuple):
    """Votes are positive for the class, negative against it, and 0 where the observation has no valid score."""

    row: int
    columns: range
    target: Votes
    protect: Votes | None


class Disc(NamedTuple):
    """A contact on the ground, in cells."""

    row: float
    column: float
    radius_rows: float
    radius_columns: float
    is_target: bool


def project_scores(
    padded: PaddedDetection, camera: Camera, pose: Pose, track: Track, grid: Grid, threshold: int
) -> VotePatch | None:
    """Return None if the footprint lies outside the grid."""
    (detection, padding_px), outline = padded, camera.outline
    frame_size_px = [size_px - 2 * padding_px for size_px in detection.target.shape[::-1]]
    if padding_px:
        outline = outline + (outline - outline.mean()) * 2 * padding_px / min(frame_size_px)
    travel_m, right_m = track.to_track_coordinates(pose, outline)
    nadir_m = pose.travel_m - track.travel_offset_m + camera.ahead_m
    row = math.floor(max(travel_m.min(), nadir_m - MAX_PATCH_LENGTH_M / 2) / grid.cell_m)
    row_count = math.ceil(min(travel_m.max(), nadir_m + MAX_PATCH_LENGTH_M / 2) / grid.cell_m) - row
    column = max(0, math.floor((right_m.min() - grid.left_m) / grid.column_m))
    column_count = min(grid.column_count, math.ceil((right_m.max() - grid.left_m) / grid.column_m)) - column
    if row_count <= 0 or column_count <= 0:
        return None

    # Nodes lie at cv2.resize's sample positions, with half a node interval of padding on each side.
    node_rows, node_columns = (
        np.arange(-(-cell_count // NODE_CELLS) + 1) * NODE_CELLS for cell_count in (row_count, column_count)
    )
    nodes = track.to_ground_points(
        pose, (row + node_rows) * grid.cell_m, grid.left_m + (column + node_columns) * grid.column_m
    )
    inner = np.s_[NODE_CELLS // 2 : NODE_CELLS // 2 + row_count, NODE_CELLS // 2 : NODE_CELLS // 2 + column_count]
    x_px, y_px = (
        cv2.resize((fraction * size_px + (padding_px - 0.5)).astype(np.float32), None, fx=NODE_CELLS, fy=NODE_CELLS)[
            inner
        ]
        for fraction, size_px in zip(camera.to_image(nodes), frame_size_px, strict=True)
    )

    def compute_votes(scores: ScoreMap, threshold: int) -> Votes:
        neutral_score = threshold - 1
        if detection.valid_mask is not None:
            scores = np.where(detection.valid_mask, scores, np.uint8(neutral_score))
        cells = cv2.remap(scores, x_px, y_px, cv2.INTER_LINEAR, borderValue=neutral_score)
        excess = np.subtract(cells, neutral_score, dtype=np.int16)
        return np.asarray(np.maximum(excess, POSITIVE_VOTE_WEIGHT * excess), np.int16)

    protect = None if detection.protect is None else compute_votes(detection.protect, THRESHOLD_SCORE)
    return VotePatch(row, range(column, column + column_count), compute_votes(detection.target, threshold), protect)


def project_contacts(
    contacts: tuple[GroundContact, ...], camera: Camera, pose: Pose, track: Track, grid: Grid
) -> list[Disc]:
    discs = []
    for contact in contacts:
        if (point := _locate_contact(contact, camera)) is not None:
            travel_m, right_m = track.to_track_coordinates(pose, np.array([point]))
            row, column = travel_m[0] / grid.cell_m, (right_m[0] - grid.left_m) / grid.column_m
            discs.append(
                Disc(row, column, contact.radius_m / grid.cell_m, contact.radius_m / grid.column_m, contact.is_target)
            )
    return discs


def _locate_contact(contact: GroundContact, camera: Camera) -> complex | None:
    ahead, right, down = camera.compute_rays(np.array([contact.x]), np.array([contact.y]))[0]
    # With no row offset, an occluded base is approximated by the ray's ground intersection, to retain its keep-out
    # zone.
    if down > 0 and (contact.on_ground or camera.row_right_m is None):
        ray_scale = camera.height_m / down
    elif camera.row_right_m is not None and right:
        ray_scale = (camera.row_right_m - camera.right_m) / right
    else:
        return None
    offset = complex(ahead, right) * ray_scale + complex(camera.compute_scan_shift_m(np.array(contact.y)))
    return camera.nadir + offset if ray_scale > 0 and abs(offset) < MAX_PATCH_LENGTH_M / 2 else None
