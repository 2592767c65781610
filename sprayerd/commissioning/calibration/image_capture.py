"""Calibration images, from files or from the camera."""

from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from sprayerd.cameras.factory import describe_size_mismatch, open_camera
from sprayerd.cameras.image_directory import IMAGE_SUFFIXES
from sprayerd.cameras.source import CameraSource, DamagedFrameError, Image
from sprayerd.commissioning.calibration.session import require_daemon_stopped
from sprayerd.config.camera import CameraConfig
from sprayerd.config.root import Config
from sprayerd.datasets.images import open_image
from sprayerd.errors import SprayerError

MAX_IMAGES = 100
SETTLING_FRAME_COUNT = 20  # skipped while auto-exposure converges
AVERAGED_FRAME_COUNT = 8
MAX_DAMAGED_FRAMES = 30  # consecutive


def get_camera_config(config: Config, camera_index: int) -> CameraConfig:
    if not 0 <= camera_index < len(config.camera):
        raise SprayerError(f"there is no camera {camera_index + 1}; {config.path} has {len(config.camera)}")
    return config.camera[camera_index]


def get_image_size(image: Image) -> tuple[int, int]:
    return image.shape[1], image.shape[0]


def list_image_paths(paths: Sequence[Path], max_count: int = MAX_IMAGES) -> list[Path]:
    """Expand each directory in `paths` to its image files."""
    files: list[Path] = []
    for path in paths:
        entries = sorted(path.glob("[!.]*")) if path.is_dir() else None
        files += [path] if entries is None else [entry for entry in entries if entry.suffix.lower() in IMAGE_SUFFIXES]
    if not 0 < len(files) <= max_count:
        raise SprayerError(f"expected 1 to {max_count} images in {', '.join(map(str, paths[:3]))}, got {len(files)}")
    return files


def read_camera_image(path: Path, camera: CameraConfig) -> Image:
    """Read in sensor orientation, ignoring EXIF tags. The aspect ratio must match `camera`."""
    with open_image(path) as decoded:
        image = np.ascontiguousarray(np.asarray(decoded.convert("RGB"))[..., ::-1])
    if problem := describe_size_mismatch(get_image_size(image), camera):
        raise SprayerError(f"{path} is {image.shape[1]}×{image.shape[0]}, {problem}")
    return image


def capture_image(config: Config, camera: CameraConfig, *, is_static: bool = True) -> Image:
    """If `is_static`, average several frames to reduce noise. For a recorded source, return the first frame."""
    if camera.kind != "files":
        require_daemon_stopped(config, "the camera", "or give an image with --image")
    with closing(open_camera(camera)) as source:
        skip_count, average_count = (
            (0, 1) if source.is_recorded else (SETTLING_FRAME_COUNT, AVERAGED_FRAME_COUNT if is_static else 1)
        )
        frame_sum = np.zeros((), np.float32)
        for frame_index in range(skip_count + average_count):
            frame = _read_intact_frame(source, camera)  # also updates the capped exposure
            if frame_index >= skip_count:
                frame_sum = frame_sum + frame
    return np.asarray(np.rint(frame_sum / average_count), np.uint8)


def _read_intact_frame(source: CameraSource, camera: CameraConfig) -> Image:
    for _ in range(MAX_DAMAGED_FRAMES):
        if source.grab() is None:
            break
        with suppress(DamagedFrameError):
            return source.decode()
    raise SprayerError(f"{camera.name} returned no intact frame")
