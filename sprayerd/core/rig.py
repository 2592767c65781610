"""The core's description of the machine and the job, in SI units."""

import zlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from sprayerd.core.geofence.zones import Antenna, Zones
from sprayerd.core.mapping.camera import Camera
from sprayerd.core.scheduling.nozzle import Nozzle
from sprayerd.core.scheduling.plan import Mode
from sprayerd.core.spray_settings import Sensitivity

CropProtection = Literal["off", "balanced", "strict"]


@dataclass(frozen=True)
class SprayRules:
    mode: Mode = "spot"
    sensitivity: Sensitivity = "medium"
    cell_m: float = 0.005
    margin_along_m: float = 0.01
    margin_across_m: float = 0.0
    height_tolerance_m: float = 0.0
    crop_protection: CropProtection = "balanced"
    crop_margin_m: float = 0.02
    broadcast_when_blind: bool = False
    may_broadcast: bool = True
    min_weed_mm: float = 0.0
    overlap_shutoff: bool = False
    rate_l_ha: float = 0.0  # 0 if the job sets no dose
    allowed_l_ha: tuple[float, float] = (0.0, 0.0)
    overlap_retention_s: float = 0.0  # the shut-off's map is cleared after this long with no coverage; 0 is never


@dataclass(frozen=True)
class Rig:
    cameras: tuple[Camera, ...]
    nozzles: tuple[Nozzle, ...]
    rules: SprayRules = SprayRules()
    behind_axle_m: float = 0.0
    driver_nozzles: tuple[tuple[int, ...], ...] = ()
    has_master_switch: bool = False
    tank_l: float | None = None
    antenna: Antenna = field(default_factory=Antenna)
    zones: Zones | None = None
    tracked_cameras: tuple[int, ...] = ()  # indices of those whose pose is measured from their frames
    has_measured_speed: bool = False  # by a sensor other than a camera

    @cached_property
    def digest(self) -> int:
        """A checksum to compare a daemon's rig with a file's. It excludes the zones, which may be very large."""
        return zlib.crc32(repr(replace(self, zones=None)).encode())
