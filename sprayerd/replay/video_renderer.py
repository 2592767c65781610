"""Renders a replay: each camera's image, overlaid with the detections and the sprayed ground.

The nozzles reach the ground after it has left the image, so each frame is buffered until they have passed it.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from sprayerd.cameras.source import Image
from sprayerd.core.controller import Controller
from sprayerd.core.detection_result import THRESHOLD_SCORE
from sprayerd.core.events import CameraPose, Event, Observation, ValveEdgesFired
from sprayerd.core.mapping.camera import Camera
from sprayerd.core.odometry.camera_odometer import build_exposure_camera
from sprayerd.core.odometry.track import Points, Pose
from sprayerd.core.rig import Rig
from sprayerd.core.spray_settings import get_score_threshold
from sprayerd.pipeline.frame_processor import build_footprint
from sprayerd.pipeline.observer import Observer
from sprayerd.replay.video_encoder import VideoEncoder

SHORT_SIDE_PX = 480
MAX_SIDE_PX, MAX_FPS = 3800, 60  # within the limits of a phone's decoder
MAX_PENDING_FRAMES = 600  # bounds the buffer at a standstill
WEED_BGR, CROP_BGR, SPRAY_BGR = (40, 40, 255), (80, 255, 80), (255, 170, 30)
LEGEND = (("weed", WEED_BGR), ("crop", CROP_BGR), ("sprayed", SPRAY_BGR))


class VideoFormat(Protocol):
    @property
    def size_px(self) -> tuple[int, int]: ...

    @property
    def fps(self) -> float: ...


class _Overlay(NamedTuple):
    expiry_travel_m: float  # the travel after which no frame can show it
    colour: tuple[int, int, int]
    outline: Points  # in the field frame
    camera_index: int | None = None
    exposure_s: float = 0.0


class _PendingFrame(NamedTuple):
    camera_index: int
    exposure_s: float
    pose: Pose
    camera: Camera
    jpeg: np.ndarray[tuple[int], np.dtype[np.uint8]]


def _get_pose_at(controller: Controller, at_s: float) -> Pose:
    """A single camera's tracked pose includes its sway. Several cameras share only the machine's frame."""
    odometers = controller.planner.ground_map.tracks.odometers
    return (odometers[0] if len(odometers) == 1 else controller.odometry).get_pose_at(at_s)


def _round_even(length_px: float) -> int:
    return 2 * max(1, round(length_px / 2))


class VideoRenderer(Observer):
    def __init__(self, path: Path, rig: Rig, cameras: Sequence[VideoFormat]) -> None:
        self._rig = rig
        self._cameras = [build_footprint(rig, index, source.size_px).camera for index, source in enumerate(cameras)]
        self._range_m = max(float(camera.outline.real.max()) for camera in self._cameras)
        aspect_ratios = [source.size_px[0] / source.size_px[1] for source in cameras]
        height_px = _round_even(
            min(SHORT_SIDE_PX / min(1, sum(aspect_ratios)), MAX_SIDE_PX / max(1, sum(aspect_ratios)))
        )
        widths_px = [_round_even(height_px * aspect_ratio) for aspect_ratio in aspect_ratios]
        self._panels = [np.zeros((height_px, width_px, 3), np.uint8) for width_px in widths_px]
        self._fps, self._written_frame_count = min(cameras[0].fps, MAX_FPS), 0
        self._encoder = VideoEncoder(path, (sum(widths_px), height_px), self._fps)
        self._pending_frames: deque[_PendingFrame] = deque()
        self._overlays: deque[_Overlay] = deque()
        self._exposures_s: list[deque[float]] = [deque(maxlen=MAX_PENDING_FRAMES) for _ in cameras]
        self._spray_start_poses: dict[int, Pose] = {}
        self._pose = Pose()

    def on_start(self, start_s: float) -> None:
        self._written_frame_count = round(start_s * self._fps)

    def add_frame(self, camera_index: int, exposure_s: float, image: Image, controller: Controller) -> None:
        self._pose = _get_pose_at(controller, exposure_s)
        resized = cv2.resize(image, self._panels[camera_index].shape[1::-1], interpolation=cv2.INTER_AREA)
        self._pending_frames.append(
            _PendingFrame(
                camera_index,
                exposure_s,
                self._pose,
                self._cameras[camera_index],
                cv2.imencode(".jpg", resized)[1].ravel(),
            )
        )
        while self._pending_frames and (
            self._pose.travel_m > self._pending_frames[0].pose.travel_m + self._range_m
            or len(self._pending_frames) > MAX_PENDING_FRAMES * len(self._panels)
        ):
            self._write_frame(self._pending_frames.popleft())

    def on_step(self, event: Event, controller: Controller) -> None:
        if isinstance(event, Observation):
            self._add_detections(event, controller)
        elif isinstance(event, CameraPose) and len(self._cameras) == 1:
            self._update_camera(event.camera, event.exposure_s, controller)
            for index, frame in enumerate(self._pending_frames):
                if frame.exposure_s == event.exposure_s:
                    pose = _get_pose_at(controller, event.exposure_s)
                    self._pending_frames[index] = frame._replace(pose=pose, camera=self._cameras[0])
        elif isinstance(event, ValveEdgesFired):
            for edge in event.edges:
                nozzle = self._rig.nozzles[edge.valve]
                pose = _get_pose_at(controller, edge.at_s + (nozzle.on_lag_s if edge.on else nozzle.off_lag_s))
                if edge.on:
                    self._spray_start_poses[edge.valve] = pose
                elif edge.valve in self._spray_start_poses:
                    self._overlays.append(
                        self._build_spray_overlay(edge.valve, self._spray_start_poses.pop(edge.valve), pose)
                    )

    def close(self) -> None:
        while self._pending_frames:
            self._write_frame(self._pending_frames.popleft())
        self._encoder.close()

    def _update_camera(self, camera_index: int, exposure_s: float, controller: Controller) -> None:
        odometer = controller.planner.ground_map.tracks.odometers[camera_index]
        camera = replace(odometer.camera, size_px=self._cameras[camera_index].size_px)
        tracked = odometer.find_event(exposure_s) if len(self._cameras) == 1 else None
        self._cameras[camera_index] = build_exposure_camera(camera, tracked, 0.0)

    def _to_field_frame(self, points: Points, pose: Pose) -> Points:
        return np.asarray(pose.position + (points - self._rig.behind_axle_m) * np.exp(1j * pose.heading_rad))

    def _build_spray_overlay(self, nozzle_index: int, start_pose: Pose, end_pose: Pose) -> _Overlay:
        nozzle = self._rig.nozzles[nozzle_index]
        band = complex(nozzle.ahead_m, nozzle.right_m) + np.array([-0.5j, 0.5j]) * nozzle.width_m
        corners = np.concatenate([self._to_field_frame(band, start_pose), self._to_field_frame(band[::-1], end_pose)])
        return _Overlay(end_pose.travel_m + self._range_m, SPRAY_BGR, corners)

    def _add_detections(self, observation: Observation, controller: Controller) -> None:
        pose, detection = _get_pose_at(controller, observation.exposure_s), observation.detection
        self._exposures_s[observation.camera].append(observation.exposure_s)
        self._update_camera(observation.camera, observation.exposure_s, controller)
        weed_threshold = get_score_threshold(controller.planner.ground_map.sensitivity)
        for scores, threshold, colour in (
            (detection.protect, THRESHOLD_SCORE, CROP_BGR),
            (detection.target, weed_threshold, WEED_BGR),
        ):
            if scores is not None:
                resized_scores = cv2.resize(scores, self._panels[observation.camera].shape[1::-1])
                mask = (resized_scores >= threshold).view(np.uint8)
                for contour in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
                    x, y = ((contour[:, 0] + 0.5) / mask.shape[::-1]).T
                    outline = self._to_field_frame(self._cameras[observation.camera].to_ground(x, y), pose)
                    self._overlays.append(
                        _Overlay(
                            pose.travel_m + self._range_m, colour, outline, observation.camera, observation.exposure_s
                        )
                    )

    def _write_frame(self, frame: _PendingFrame) -> None:
        while self._overlays and self._overlays[0].expiry_travel_m < frame.pose.travel_m:
            self._overlays.popleft()
        panel = np.asarray(cv2.imdecode(frame.jpeg, cv2.IMREAD_COLOR), np.uint8)
        camera, tinted = frame.camera, panel.copy()
        # The preceding and following observations together cover the frame's footprint.
        exposures_s = self._exposures_s[frame.camera_index]
        visible_exposures_s = {
            max((at_s for at_s in exposures_s if at_s <= frame.exposure_s), default=None),
            min((at_s for at_s in exposures_s if at_s > frame.exposure_s), default=None),
        }
        open_overlays = [
            self._build_spray_overlay(index, start, self._pose) for index, start in self._spray_start_poses.items()
        ]
        for overlay in sorted(
            [*self._overlays, *open_overlays], key=lambda overlay: overlay.camera_index is not None
        ):  # outlines on top
            if overlay.camera_index is None or (
                overlay.camera_index == frame.camera_index and overlay.exposure_s in visible_exposures_s
            ):
                machine_points = (overlay.outline - frame.pose.position) * np.exp(
                    -1j * frame.pose.heading_rad
                ) + self._rig.behind_axle_m
                ahead_m = np.clip(
                    machine_points.real, camera.outline.real.min() - 0.05, camera.outline.real.max() + 0.05
                )
                pixels = np.column_stack(camera.to_image(ahead_m + 1j * machine_points.imag)) * panel.shape[1::-1]
                polygon = [np.clip(pixels, -1e4, 1e4).astype(np.int32)]
                if overlay.camera_index is None:
                    cv2.fillPoly(tinted, polygon, overlay.colour)
                else:
                    for layer in (panel, tinted):
                        cv2.polylines(layer, polygon, True, overlay.colour, 2)
        self._panels[frame.camera_index] = np.asarray(cv2.addWeighted(panel, 0.55, tinted, 0.45, 0), np.uint8)
        while self._written_frame_count <= frame.exposure_s * self._fps + 1e-6:
            image = np.hstack(self._panels)
            cv2.rectangle(image, (0, 0), (250, 26), (0, 0, 0), cv2.FILLED)
            for index, (label, colour) in enumerate(LEGEND):
                cv2.putText(image, label, (10 + 75 * index, 18), cv2.FONT_HERSHEY_SIMPLEX, 0.55, colour, 1, cv2.LINE_AA)
            self._encoder.write_frame(image)
            self._written_frame_count += 1
