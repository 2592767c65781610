"""Opens the source that a [[camera]] table names."""

from pathlib import Path

from sprayerd.cameras.image_directory import ImageDirectory
from sprayerd.cameras.source import CameraSource
from sprayerd.cameras.video import VideoFile
from sprayerd.config.camera import CAMERAS, MAX_SIDE_PX, CameraConfig
from sprayerd.errors import SprayerError
from sprayerd.plugins import create_backend


def open_files(config: CameraConfig) -> CameraSource:
    return ImageDirectory(config) if Path(config.source).is_dir() else VideoFile(config)


def open_camera(config: CameraConfig) -> CameraSource:
    config = CAMERAS.specialize_config(config)
    source: CameraSource = create_backend(config, f'the "{config.driver or config.kind}" camera driver')
    if error_message := describe_size_mismatch(source.size_px, config):
        source.close()
        raise SprayerError(f"{config.name} gives {source.size_px[0]}×{source.size_px[1]} frames, {error_message}")
    return source


def describe_size_mismatch(size_px: tuple[int, int], config: CameraConfig) -> str | None:
    if not 0 < min(size_px) <= max(size_px) <= MAX_SIDE_PX:
        return f"and the limit is {MAX_SIDE_PX} pixels a side"
    if config.size_px not in (None, size_px):
        return f"not size_px = {list(config.size_px or ())}; choose a size that it offers"
    if config.lens and abs(size_px[0] * config.lens.size_px[1] / (size_px[1] * config.lens.size_px[0]) - 1) > 0.01:
        return "which is not the shape that its lens was calibrated at; set size_px, or calibrate again"
    return None
