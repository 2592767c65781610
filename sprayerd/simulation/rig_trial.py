"""Drives one camera of a configured rig over labelled images, and scores where its nozzles' liquid lands."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched

import numpy as np

from sprayerd.config.rig import build_camera, build_rig
from sprayerd.config.root import Config
from sprayerd.core.controller import Controller
from sprayerd.core.events import Event
from sprayerd.core.faults import FaultEffect
from sprayerd.core.mapping.footprint import Footprint
from sprayerd.datasets.annotations import LabelledImage, list_classes
from sprayerd.datasets.images import read_oriented_size_px
from sprayerd.errors import SprayerError
from sprayerd.pipeline.observer import Observer
from sprayerd.pipeline.pulses import Pulse, PulseObserver
from sprayerd.replay.video_replay import VideoReplay
from sprayerd.simulation.camera import FieldCamera, project_pixel_to_ground
from sprayerd.simulation.drive import Drive, IdealSpeedSource
from sprayerd.simulation.field import Field, add_soil_verges
from sprayerd.simulation.image_field import ImageLayout, build_image_field
from sprayerd.simulation.score import compute_bare_mask, compute_weed_hits, compute_wet_mask

MAX_PASS_PIXELS = 20_000_000  # of the field; a larger data set takes several passes, so that memory is bounded
MAX_IMAGE_WIDTH_M, MAX_VIEW_RANGE_M = 12.0, 15.0
RUN_UP_M = RUN_OUT_M = 0.5
LARGE_WEED_M2 = 4e-4


class _FaultCollector(Observer):
    def __init__(self) -> None:
        self.codes: set[str] = set()
        self.end_m = math.inf  # the travel at which the camera begins to see beyond the field

    def on_step(self, event: Event, controller: Controller) -> None:
        if RUN_UP_M < controller.odometry.get_pose_at(event.at_s).travel_m < self.end_m:
            self.codes |= {
                active.fault.value for active in controller.faults.active if active.effect is not FaultEffect.NOTICE
            }


class RigTrial:
    """The boom is rigid, the speed exact, the lens a pinhole, and each image lies flat on the ground."""

    def __init__(self, config: Config, camera_number: int, speed_kmh: float) -> None:
        if not 1 <= camera_number <= len(config.camera):
            raise SprayerError(f"--camera must be from 1 to {len(config.camera)}, got {camera_number}")
        camera_config = config.camera[camera_number - 1]
        camera = build_camera(camera_config)
        pinhole_fields = {"lens": None, "hfov_deg": math.degrees(2 * math.atan(0.5 / camera.lens.focal_x))}
        self._camera_config = camera_config.model_copy(
            update={**pinhole_fields, "size_px": camera.size_px, "follow_height": False}
        )
        self._camera, self._speed_mps = build_camera(self._camera_config), speed_kmh / 3.6
        self._check_view(camera_number)
        lanes = Footprint(self._camera, (nozzles := build_rig(config).nozzles)).lanes
        if not len(lanes):
            raise SprayerError(f"camera {camera_number} sees the lane of no nozzle; run `sprayerd check`")
        self._left_m = min(nozzles[lane].right_m - nozzles[lane].width_m / 2 for lane in lanes)
        self._right_m = max(nozzles[lane].right_m + nozzles[lane].width_m / 2 for lane in lanes)
        # The other cameras' nozzles must stay closed, and zones need a position.
        spray = config.spray.model_copy(update={"when_blind": "close"})
        self._config = config.model_copy(update={"camera": [self._camera_config], "spray": spray, "zones": None})

    def score_images(
        self, labelled_images: Sequence[LabelledImage], roles: Mapping[str, str], m_per_px: float | None
    ) -> dict[str, object]:
        """Without `m_per_px`, each image is taken to be as wide as the camera's view."""
        folded_roles = {name.casefold(): role for name, role in roles.items()}
        weed_labels, crop_labels = (
            [name for name in list_classes(labelled_images) if folded_roles.get(name.casefold()) == role]
            for role in ("spray", "protect")
        )
        layout, counts, faults = self._plan_layout(labelled_images[0], m_per_px), Counter[str](), _FaultCollector()
        image_pixels = layout.image_width_px * layout.compute_height_px(labelled_images[0])
        pass_image_count = layout.images_per_row * max(1, MAX_PASS_PIXELS // (layout.images_per_row * image_pixels))
        for pass_images in batched(labelled_images, pass_image_count, strict=False):
            field = build_image_field(pass_images, weed_labels, crop_labels, layout)
            field = replace(field, right_m=(self._left_m + self._right_m) / 2)
            counts.update(dict(self._count_wetted(field, layout, faults)))
        if not counts["weeds"]:
            raise SprayerError("--rig needs polygons or boxes of a class to spray, within the reach of the nozzles")

        def compute_fraction(part: str, whole: str) -> float | None:
            return round(counts[part] / counts[whole], 4) if counts[whole] else None

        return {
            "weeds": counts["weeds"],
            "weeds_out_of_reach": counts["out_of_reach"],
            "weeds_hit": compute_fraction("hit", "weeds"),
            "weeds_from_4_cm2_hit": compute_fraction("large_hit", "large_weeds"),
            "crop_wetted": compute_fraction("wet_crop", "crop"),
            "bare_wetted": compute_fraction("wet_bare", "bare"),
            "image_width_m": round(layout.image_width_px * layout.m_per_px, 3),
            "faults": sorted(faults.codes),
        }

    def _check_view(self, camera_number: int) -> None:
        size_px, config = self._camera.size_px, self._camera_config
        centre, *corners = (
            project_pixel_to_ground(x * size_px[0], y * size_px[1], size_px, config) - (config.ahead_m, config.right_m)
            for x, y in ((0.5, 0.5), (0, 0), (1, 0), (1, 1), (0, 1))
        )
        # A ray above the horizon meets the ground's plane behind the lens.
        is_below_horizon = all(np.dot(centre, corner) + config.height_m**2 > 0 for corner in corners)
        if config.row_right_m is not None or not is_below_horizon or np.abs(corners).max() > MAX_VIEW_RANGE_M:
            raise SprayerError(
                f"--rig needs a camera that sees only the ground, within {MAX_VIEW_RANGE_M:g} m; "
                f"camera {camera_number} does not"
            )

    def _plan_layout(self, first_image: LabelledImage, m_per_px: float | None) -> ImageLayout:
        camera, width_px = self._camera, read_oriented_size_px(first_image.path)[0]
        width_m = width_px * m_per_px if m_per_px else camera.size_px[0] * camera.m_per_px
        if width_m > MAX_IMAGE_WIDTH_M:
            raise SprayerError(
                f"an image would be {width_m:.1f} m wide, over {MAX_IMAGE_WIDTH_M:g} m; check --mm-per-px"
            )
        # A finer field than the camera resolves would alias.
        field_width_px = max(1, min(width_px, round(width_m / camera.m_per_px)))
        field_m_per_px = width_m / field_width_px
        images_per_row = max(1, math.floor((self._right_m - self._left_m) / width_m + 0.01))
        return ImageLayout(field_width_px, images_per_row, field_m_per_px, camera.depth_range_m[1] + RUN_UP_M)

    def _count_wetted(self, field: Field, layout: ImageLayout, faults: _FaultCollector) -> Iterator[tuple[str, int]]:
        drive, pulses = Drive.from_length(field.length_m + RUN_OUT_M, [(0, self._speed_mps)]), list[Pulse]()
        faults.end_m = field.length_m - self._camera.depth_range_m[1]
        camera = FieldCamera(add_soil_verges(field), drive, self._camera_config)
        VideoReplay(self._config, [camera], [IdealSpeedSource(drive)]).run([PulseObserver(pulses.append), faults])
        wet_mask = compute_wet_mask(field, drive, self._config.nozzles, pulses)
        left_px, right_px = field.to_px(np.zeros(2), np.array([self._left_m, self._right_m]))[:, 0] + 0.5
        weeds = [weed for weed in field.weeds if left_px <= weed[1].mean() + 0.5 <= right_px]
        is_hit = np.array(compute_weed_hits(replace(field, weeds=weeds), wet_mask), bool)
        is_large = np.array([weed[0].size * field.m_per_px**2 >= LARGE_WEED_M2 for weed in weeds], bool)
        bare_mask = compute_bare_mask(field)
        region = np.s_[round(layout.bare_start_m / field.m_per_px) :, max(0, round(left_px)) : round(right_px)]
        yield from {"weeds": len(weeds), "out_of_reach": len(field.weeds) - len(weeds)}.items()
        for name, flags in {
            "hit": is_hit,
            "large_weeds": is_large,
            "large_hit": is_hit & is_large,
            "crop": field.crop[region],
            "wet_crop": (field.crop & wet_mask)[region],
            "bare": bare_mask[region],
            "wet_bare": (bare_mask & wet_mask)[region],
        }.items():
            yield name, int(np.count_nonzero(flags))
