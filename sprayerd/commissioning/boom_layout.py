"""Proposes the cameras' positions, height and lens for a boom, and divides its nozzles between valve boards."""

import math
from dataclasses import dataclass
from itertools import pairwise

from sprayerd.errors import SprayerError

DEFAULT_HEIGHT_M, DEFAULT_HFOV_DEG, DEFAULT_AHEAD_M = 1.0, 65.0, 1.2
DEFAULT_NOZZLE_COUNT, DEFAULT_SPACING_M = 4, 0.25
CAMERA_SPACING_M = 1.5
VIEW_WIDTH_FACTOR = 1.15  # the spare width keeps each lane in view while the boom bounces
# A wider lens sees plants more obliquely, so it is proposed only above this height.
LENS_HFOVS_DEG, PREFERRED_MAX_HEIGHT_M, MAX_HEIGHT_M = (DEFAULT_HFOV_DEG, 75.0, 90.0), 1.5, 2.5
IMAGE_SIZES_PX, MAX_M_PER_PX = ((640, 480), (1280, 720), (1920, 1080)), 0.003
MIN_NEAR_EDGE_M = 0.7  # from the nozzles to the view: the travel in 100 ms at 25 km/h


@dataclass(frozen=True)
class CameraLayout:
    right_m: tuple[float, ...] = (0.0,)
    height_m: float = DEFAULT_HEIGHT_M
    hfov_deg: float = DEFAULT_HFOV_DEG
    ahead_m: float = DEFAULT_AHEAD_M
    size_px: tuple[int, int] | None = None  # None: the camera's default

    @property
    def view_width_m(self) -> float:
        return compute_view_width_m(self.height_m, self.hfov_deg)


def compute_view_width_m(height_m: float, hfov_deg: float) -> float:
    return 2 * height_m * math.tan(math.radians(hfov_deg) / 2)


def divide_boom(width_m: float, nozzle_count: int | None, spacing_m: float | None) -> tuple[int, float]:
    """Return the nozzle count and spacing. `width_m` is the sprayed width: their product."""
    if nozzle_count and not spacing_m:
        return nozzle_count, width_m / nozzle_count
    spacing_m = spacing_m or DEFAULT_SPACING_M
    nozzle_count = nozzle_count or max(1, round(width_m / spacing_m))
    # A width measured between the end nozzles is one spacing less.
    if not -0.501 <= nozzle_count - width_m / spacing_m <= 1.001:
        raise SprayerError(
            f"{nozzle_count} nozzles {spacing_m:g} m apart spray {nozzle_count * spacing_m:g} m, not {width_m:g}; "
            "give two of --width-m, --nozzles and --spacing-m"
        )
    return nozzle_count, spacing_m


def propose_camera_count(width_m: float) -> int:
    return math.ceil(round(width_m / CAMERA_SPACING_M, 6))


def propose_camera_layout(
    width_m: float, camera_count: int, height_m: float | None, hfov_deg: float | None
) -> CameraLayout:
    """Space the cameras evenly, and choose whichever of `height_m` and `hfov_deg` is None to cover the boom."""
    strip_m = width_m / camera_count
    required_m = VIEW_WIDTH_FACTOR * strip_m
    hfov_deg = hfov_deg or next(
        (
            lens_deg
            for lens_deg in LENS_HFOVS_DEG
            if compute_view_width_m(height_m or PREFERRED_MAX_HEIGHT_M, lens_deg) >= required_m
        ),
        LENS_HFOVS_DEG[-1],
    )
    required_height_m = math.ceil(20 * required_m / compute_view_width_m(1, hfov_deg)) / 20
    height_m = height_m or min(max(required_height_m, DEFAULT_HEIGHT_M), MAX_HEIGHT_M)
    view_m = compute_view_width_m(height_m, hfov_deg)
    size_px = next((size for size in IMAGE_SIZES_PX if view_m / size[0] <= MAX_M_PER_PX), IMAGE_SIZES_PX[-1])
    return CameraLayout(
        tuple(list_positions_m(camera_count, strip_m)),
        height_m,
        hfov_deg,
        max(DEFAULT_AHEAD_M, round(MIN_NEAR_EDGE_M + view_m * size_px[1] / size_px[0] / 2, 1)),
        None if size_px == IMAGE_SIZES_PX[0] else size_px,
    )


def list_positions_m(count: int, spacing_m: float) -> list[float]:
    """Return evenly spaced offsets from the boom's centre, from the left."""
    return [round(spacing_m * (index - (count - 1) / 2), 4) + 0.0 for index in range(count)]


def split_nozzles(nozzle_count: int, board_count: int) -> list[range]:
    """Return the nozzle numbers of each board: adjacent, and as equal in count as possible."""
    bounds = [1 + nozzle_count * index // board_count for index in range(board_count + 1)]
    return [range(start, stop) for start, stop in pairwise(bounds)]
