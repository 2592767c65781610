"""Spray margins that grow with the uncertainty of the odometry and of the boom's pose."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sprayerd.core.mapping.camera_tracks import CameraTracks
from sprayerd.core.mapping.footprint import Footprint
from sprayerd.core.odometry.odometer import Odometry, OdometryUncertainty
from sprayerd.core.odometry.placement_monitor import PlacementMonitor
from sprayerd.core.odometry.track import Metres
from sprayerd.core.rig import Rig

UNCERTAINTY_SIGMAS = 1.7
MAX_EXTRA_ALONG_M = 0.3
MAX_EXTRA_ACROSS_M = 0.2  # equals the ground map's SIDE_PADDING_M
MAX_TRANSIT_S = 3.0
MIN_EXTRA_ALONG_M = 0.0005
# The margins for the boom's pose cover 99% of its errors, less what a weed's own size and the nozzle's band absorb.
POSE_SIGMAS = 2.6
ABSORBED_ALONG_M, ABSORBED_ACROSS_M = 0.018, 0.013
# A wider margin for an untracked boom would approach a broadcast, so its ground is counted as missed instead.
MAX_UNTRACKED_ALONG_M, MAX_UNTRACKED_ACROSS_M = 0.1, 0.06


class Margins(NamedTuple):
    along_m: float  # the maximum over all nozzles
    across_m: float
    per_nozzle_along_m: tuple[float, ...] = ()  # empty if uniform
    per_nozzle_across_m: tuple[float, ...] = ()

    def compute_change_m(self, other: Margins) -> float:
        along_m = np.subtract(self.per_nozzle_along_m or self.along_m, other.per_nozzle_along_m or other.along_m)
        across_m = np.subtract(self.per_nozzle_across_m or self.across_m, other.per_nozzle_across_m or other.across_m)
        return float(max(abs(along_m).max(), abs(across_m).max()))


class MarginCalculator:
    def __init__(self, rig: Rig, odometry: Odometry, footprints: Sequence[Footprint], tracks: CameraTracks) -> None:
        self.monitors = [PlacementMonitor(odometer, rig.behind_axle_m, tracks.lead_s) for odometer in tracks.odometers]
        # These two are set with the margins.
        self.sigma_m = 0.0  # of the placement, as the mean over the nozzles
        self.uncertain_cameras: set[int] = set()  # whose uncertainty exceeds the widest margin
        self._rig, self._odometry, self._tracks = rig, odometry, tracks
        self._nominal = Margins(rig.rules.margin_along_m, rig.rules.margin_across_m)
        self._lag_s = max(nozzle.on_lag_s for nozzle in rig.nozzles)
        self._right_m = np.abs([nozzle.right_m for nozzle in rig.nozzles])
        self.set_footprints(footprints)

    def set_footprints(self, footprints: Sequence[Footprint]) -> None:
        """A relative height error displaces a weed by the same fraction of its distance from the nadir."""
        nozzles, tolerance_m = self._rig.nozzles, self._rig.rules.height_tolerance_m
        self._bounce_along_m, self._bounce_across_m = np.zeros((2, len(nozzles)))
        self._transit_m = max(abs(footprint.camera.outline.real.mean()) for footprint in footprints)
        for footprint in footprints if tolerance_m else ():
            camera, lanes = footprint.camera, footprint.lanes
            height_error_fraction = tolerance_m / camera.height_m
            nadir_m = camera.ahead_m - np.array([nozzles[lane].ahead_m for lane in lanes])
            along_m = height_error_fraction * np.maximum(
                abs(footprint.near_m - nadir_m), abs(footprint.far_m - nadir_m)
            )
            across_m = height_error_fraction * abs(footprint.right_m - camera.right_m)
            self._bounce_along_m[lanes] = np.maximum(self._bounce_along_m[lanes], along_m)
            self._bounce_across_m[lanes] = np.maximum(self._bounce_across_m[lanes], across_m)

    def compute_margins(self, now_s: float, speed_mps: float) -> Margins:
        transit_s = min(self._transit_m / speed_mps, MAX_TRANSIT_S) if speed_mps else MAX_TRANSIT_S
        uncertainty, nominal = self._odometry.estimate_uncertainty(transit_s, self._lag_s), self._nominal
        sigmas_m = np.hypot(uncertainty.travel_m, uncertainty.heading_rad * self._right_m)
        along_m, across_m = self._compute_rigid_extras_m(uncertainty, sigmas_m)
        self._apply_tracking(now_s, along_m, across_m, sigmas_m)
        self.sigma_m = float(sigmas_m.mean())
        along_m = nominal.along_m + np.where(along_m < MIN_EXTRA_ALONG_M, 0, along_m)
        across_m = nominal.across_m + across_m.round(3)
        if not (np.ptp(along_m) or np.ptp(across_m)):
            return Margins(float(along_m[0]), float(across_m[0]))
        return Margins(float(along_m.max()), float(across_m.max()), tuple(along_m.tolist()), tuple(across_m.tolist()))

    def _compute_rigid_extras_m(self, uncertainty: OdometryUncertainty, sigmas_m: Metres) -> tuple[Metres, Metres]:
        """A heading error displaces the boom's tips along the track, and the ground ahead across it."""
        along_m = np.hypot(np.minimum(UNCERTAINTY_SIGMAS * sigmas_m, MAX_EXTRA_ALONG_M), self._bounce_along_m)
        lateral_error_m = (
            UNCERTAINTY_SIGMAS * uncertainty.heading_rad * abs(self._transit_m / 2 - self._rig.behind_axle_m)
        )
        return along_m, np.minimum(np.hypot(lateral_error_m, self._bounce_across_m), MAX_EXTRA_ACROSS_M)

    def _apply_tracking(self, now_s: float, along_m: Metres, across_m: Metres, sigmas_m: Metres) -> None:
        """Replace a rigid boom's extra margins and sigmas, in place, for the lanes of each tracked camera."""
        self.uncertain_cameras, travel_m = set(), self._odometry.get_pose_at(now_s).travel_m
        for index, (monitor, lanes) in enumerate(zip(self.monitors, self._tracks.camera_lanes, strict=True)):
            if self._tracks.odometers[index].is_rigid or not len(lanes):
                continue
            weight = monitor.compute_untracked_weight(now_s, travel_m)
            tracked, untracked = monitor.tracked_sigmas, monitor.untracked_sigmas
            for extras_m, tracked_m, untracked_m, absorbed_m, max_tracked_m, max_untracked_m in zip(
                (along_m, across_m),
                tracked,
                untracked,
                (ABSORBED_ALONG_M, ABSORBED_ACROSS_M),
                (MAX_EXTRA_ALONG_M, MAX_EXTRA_ACROSS_M),
                (MAX_UNTRACKED_ALONG_M, MAX_UNTRACKED_ACROSS_M),
                strict=True,
            ):
                tracked_extra_m = POSE_SIGMAS * tracked_m * (weight < 1) - absorbed_m
                untracked_extra_m = POSE_SIGMAS * untracked_m * weight - absorbed_m
                rigid_extras_m = weight * extras_m[lanes]
                if tracked_extra_m > max_tracked_m or untracked_extra_m > max(max_untracked_m, rigid_extras_m.min()):
                    self.uncertain_cameras.add(index)
                extra_m = max(min(tracked_extra_m, max_tracked_m), min(untracked_extra_m, max_untracked_m))
                extras_m[lanes] = np.maximum(rigid_extras_m, extra_m)
            sigma_m = max(math.hypot(*tracked) * (weight < 1), weight * math.hypot(*untracked))
            sigmas_m[lanes] = np.maximum(weight * sigmas_m[lanes], sigma_m)
