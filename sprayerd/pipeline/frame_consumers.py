"""Routes one camera's frames to the detector and to visual odometry. No other frame is decoded."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from sprayerd.cameras.capture import Capture
from sprayerd.cameras.source import CameraSource, DamagedFrameError, Image
from sprayerd.config.rig import build_stride
from sprayerd.config.root import Config
from sprayerd.core.controller import Controller
from sprayerd.core.events import CameraPose, Event, Observation
from sprayerd.core.mapping.frame_selector import FrameSelector
from sprayerd.pipeline.frame_processor import FrameContext, build_footprint
from sprayerd.pipeline.load_shedder import LoadShedder
from sprayerd.speed.vision import VisionSpeed
from sprayerd.visual_odometry.occlusion import OcclusionMap
from sprayerd.visual_odometry.parallax import ParallaxMeter
from sprayerd.visual_odometry.tracker import PoseTracker

# After this many consecutive failures, only the detector's frames and those just after them are tracked.
FAILURES_BEFORE_BACKOFF = 30


class FrameConsumers:
    def __init__(
        self,
        camera_index: int,
        config: Config,
        source: CameraSource,
        controller: Controller,
        vision_sources: Sequence[VisionSpeed],
    ) -> None:
        self.is_for_detector = False
        self.is_retrying = False  # the last frame decoded was damaged, so the next one replaces it
        self._camera_index, self._controller, self._vision_sources = camera_index, controller, vision_sources
        self._source, self._interval_s = source, 1 / source.fps
        footprint = build_footprint(controller.rig, camera_index, source.size_px)
        camera = self._nominal_camera = footprint.camera
        self.context = FrameContext(camera.height_m)  # of the latest frame
        self._selector = FrameSelector(footprint, build_stride(config.camera[camera_index]))
        self._places_spray = camera_index in controller.rig.tracked_cameras
        self._tracker = PoseTracker(camera_index, camera, has_measured_speed=config.has_measured_speed)
        self._parallax = ParallaxMeter(camera, self._tracker.view)
        self._occlusion = OcclusionMap(camera_index, camera, self._tracker)
        self._load_shedder = LoadShedder(self._interval_s)
        self._is_for_tracker, self._failure_count = False, 0

    def should_decode_frame(self, exposure_s: float, delay_s: float, age_s: float = 0.0) -> bool:
        """Call once for each frame. `delay_s` is the latency from exposure to plan, and `age_s` that until now."""
        self._tracker.jitter.add_timestamp(exposure_s)
        controller, camera_index = self._controller, self._camera_index
        odometer = controller.planner.tracks.odometers[camera_index]
        motion = odometer.motion
        travel_m = motion.get_point_motion(self._nominal_camera.right_m).predict_travel_m(exposure_s)
        if self.context.height_m != (height_m := controller.planner.get_height_m(camera_index)):
            self._selector.set_footprint(
                build_footprint(controller.rig, camera_index, self._nominal_camera.size_px, height_m)
            )
        self.context = FrameContext(height_m, travel_m, self._occlusion.mask)
        is_selected = self._selector.should_process_frame(
            exposure_s,
            motion,
            delay_s,
            is_uncertain=controller.image_quality_monitors[camera_index].needs_frame,
            depth_fraction=self._parallax.get_clearance_m(height_m) / height_m,
        )
        was_for_detector = self.is_for_detector
        self.is_for_detector = is_selected or (self.is_retrying and was_for_detector)
        self._is_for_tracker = self.is_for_detector or not self._tracker.can_skip_frame(
            exposure_s, self._interval_s, is_rigid=odometer.is_rigid and not self._vision_sources
        )
        if not self._vision_sources:  # a speed source needs its frames whatever they cost
            is_overloaded = self._selector.is_delay_excessive(motion.predict_speed_mps(exposure_s), delay_s)
            skip_conditions = (
                not self._places_spray,
                self._failure_count >= FAILURES_BEFORE_BACKOFF and not (was_for_detector or self.is_for_detector),
                self._load_shedder.has_backlog(age_s, is_for_detector=self.is_for_detector),
                self._load_shedder.is_suspended(exposure_s, is_overloaded=is_overloaded),
            )
            self._is_for_tracker &= not any(skip_conditions)
        return self.is_for_detector or self.is_retrying or self._is_for_tracker

    def decode_frame(self, *, needs_full_size: bool = False) -> Image | None:
        """Decode the frame last passed to `should_decode_frame`; return None if it is damaged."""
        source, image = self._source, None
        can_reduce = not (needs_full_size or self.is_for_detector)
        with suppress(DamagedFrameError):
            image = (
                source.decode(self._tracker.view.reduction)
                if can_reduce and isinstance(source, Capture)
                else source.decode()
            )
        self.is_retrying = image is None
        return image

    def add_observation(self, observation: Observation) -> None:
        """Thread-safe. Call it after the observation has been sent to the core."""
        if self._places_spray:
            self._parallax.add_observation(observation)

    def measure_motion(self, exposure_s: float, image: Image, at_s: float) -> Iterator[Event]:
        """Yield the pose, the speed samples and the plant heights measured from the decoded frame."""
        if not self._is_for_tracker:
            return
        result = self._tracker.process_frame(exposure_s, image, at_s, self._controller.speed_arbiter.active_sample)
        if result and self._places_spray:
            yield result
        if isinstance(result, CameraPose):
            yield from (source.create_sample(result, self._nominal_camera.right_m) for source in self._vision_sources)
        self._failure_count = 0 if self._tracker.is_tracking else self._failure_count + 1
        travel_m = self.context.travel_m if self._controller.rig.has_measured_speed else None
        if self._places_spray and (onset := self._occlusion.add_frame(exposure_s, travel_m, at_s)):
            yield onset
        yield from self._parallax.process_frame(self._tracker.frame, at_s)
