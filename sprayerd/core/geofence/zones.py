"""Where spraying is allowed, and where the GNSS antenna is."""

from dataclasses import dataclass

Line = tuple[tuple[float, float], ...]  # longitude and latitude

# Range of an unconfigured antenna offset: from behind a front boom to ahead of a trailed one.
MAX_ANTENNA_AHEAD_M, MAX_ANTENNA_BEHIND_M = 10.0, 5.0
# A circular normal error exceeds this multiple of its horizontal standard deviation in 0.2% of fixes.
MARGIN_SIGMAS = 2.5
MAX_POINTS, MAX_SHAPES = 200_000, 20_000


@dataclass(frozen=True)
class Antenna:
    """The antenna's offset from the centre of the nozzle line."""

    ahead_m: float = 0.0
    right_m: float = 0.0
    is_measured: bool = True  # if False, zones and the overlap shut-off allow for any `ahead_m` in the range above

    def get_axle_offset(self, behind_axle_m: float) -> complex:
        return complex(self.ahead_m - behind_axle_m, self.right_m)


@dataclass(frozen=True)
class Shape:
    """An area with its holes, or else a line or a single point."""

    outline: Line
    holes: tuple[Line, ...] = ()
    is_area: bool = True

    def swap_axes(self) -> Shape:
        outline, *holes = (tuple((y, x) for x, y in line) for line in (self.outline, *self.holes))
        return Shape(outline, tuple(holes), self.is_area)


@dataclass(frozen=True)
class Zones:
    boundaries: tuple[Shape, ...] = ()  # if empty, all ground near the no-spray shapes is field
    no_spray: tuple[Shape, ...] = ()
    buffer_m: float = 0.0  # around each no-spray shape
    margin_m: float = 1.0  # minimum; it grows with the receiver's reported error
    timeout_s: float = 1.5
    valve_delay_s: float = 0.0  # the driver's maximum latency for a close command
