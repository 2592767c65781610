"""The machine's predicted path at constant curvature.

Points on the ground are complex numbers: the real axis is ahead and the imaginary axis is to the right.
"""

import cmath
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.complex128]
Metres = NDArray[np.float64]


class Pose(NamedTuple):
    """The pose of the axle's centre, the only point of the machine with no lateral velocity."""

    position: complex = 0j
    heading_rad: float = 0.0
    travel_m: float = 0.0

    def move_along_arc(self, distance_m: float, yaw_rad: float) -> Pose:
        chord_m = distance_m * (math.sin(yaw_rad / 2) / (yaw_rad / 2) if yaw_rad else 1.0)
        position = self.position + cmath.rect(chord_m, self.heading_rad + yaw_rad / 2)
        return Pose(position, self.heading_rad + yaw_rad, self.travel_m + distance_m)

    def apply_displacement(self, start: Pose, end: Pose) -> Pose:
        """Return this pose after the motion that takes `start` to `end`."""
        step = (end.position - start.position) * cmath.rect(1, self.heading_rad - start.heading_rad)
        heading_rad = self.heading_rad + end.heading_rad - start.heading_rad
        return Pose(self.position + step, heading_rad, self.travel_m + end.travel_m - start.travel_m)

    def compute_deviation_m(self, other: Pose, half_width_m: float) -> float:
        """Return an upper bound on the distance between any point of the boom in the two poses."""
        return abs(self.position - other.position) + abs(self.heading_rad - other.heading_rad) * half_width_m


class Track(NamedTuple):
    """Defines track coordinates: the axle's travel when the boom crosses a point, and its offset along the boom."""

    start: Pose
    curvature_per_m: float
    behind_axle_m: float
    travel_offset_m: float = 0.0  # a camera's tracked travel, less the speed source's, which `start` has

    def get_pose_at(self, travel_m: float) -> Pose:
        distance_m = travel_m - self.start.travel_m
        return self.start.move_along_arc(distance_m, distance_m * self.curvature_per_m)

    def to_ground_points(self, pose: Pose, travel_m: Metres, right_m: Metres) -> Points:
        """Convert a grid of track coordinates, one row per `travel_m`, to points from the boom's centre at `pose`."""
        distance_m = (travel_m - self.start.travel_m)[:, None]
        boom_points = 1j * right_m - self.behind_axle_m
        if self.curvature_per_m:
            centre = 1j / self.curvature_per_m
            start_offsets = centre + (boom_points - centre) * np.exp(1j * self.curvature_per_m * distance_m)
        else:
            start_offsets = boom_points + distance_m
        origin, rotation = self._get_start_transform(pose)
        return np.asarray(origin + rotation * start_offsets)

    def to_track_coordinates(self, pose: Pose, points: Points) -> tuple[Metres, Metres]:
        """Return `travel_m` and `right_m` for each point: the inverse of `to_ground_points`."""
        origin, rotation = self._get_start_transform(pose)
        start_offsets = (points - origin) / rotation
        if not self.curvature_per_m:
            return self.start.travel_m + start_offsets.real + self.behind_axle_m, start_offsets.imag
        radius_m = 1 / self.curvature_per_m
        centre_offsets = start_offsets - 1j * radius_m
        signed_radius_m = np.copysign(
            np.sqrt(np.maximum(np.abs(centre_offsets) ** 2 - self.behind_axle_m**2, 1e-9)), radius_m
        )
        yaw_rad = np.angle(centre_offsets / (-1j * signed_radius_m - self.behind_axle_m))
        return self.start.travel_m + yaw_rad * radius_m, radius_m - signed_radius_m

    def get_travel_transform[Values: (float, Metres)](self, right_m: Values) -> tuple[Values, Values]:
        """Return the scale and offset from the axle's travel to that of the boom point at `right_m`."""
        offset_m = right_m * (self.curvature_per_m * self.start.travel_m - self.start.heading_rad)
        return 1 - right_m * self.curvature_per_m, offset_m + self.travel_offset_m

    def _get_start_transform(self, pose: Pose) -> tuple[complex, complex]:
        origin = (self.start.position - pose.position) * cmath.rect(1, -pose.heading_rad) + self.behind_axle_m
        return origin, cmath.rect(1, self.start.heading_rad - pose.heading_rad)
