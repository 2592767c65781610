"""A directory of images, read in natural sort order."""

import re
from contextlib import suppress
from pathlib import Path

from sprayerd.cameras.decoding import JPEG_START, decode_image, decode_jpeg
from sprayerd.cameras.source import DEFAULT_FPS, DamagedFrameError, Image
from sprayerd.config.camera import CameraConfig
from sprayerd.errors import SprayerError

IMAGE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}


def _get_natural_sort_key(path: Path) -> list[str | int]:
    """Sort frame10 after frame9."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path.name.lower()))]


class ImageDirectory:
    is_recorded = True

    def __init__(self, config: CameraConfig) -> None:
        paths = (path for path in Path(config.source).iterdir() if not path.name.startswith("."))
        self._paths = sorted(
            (path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES), key=_get_natural_sort_key
        )
        if not self._paths:
            raise SprayerError(f"camera.source: {config.source} contains no images")
        self.fps = config.fps or DEFAULT_FPS
        self._delay_s = (config.delay_ms or 0) / 1000
        self._index = -1
        for path in self._paths:
            with suppress(DamagedFrameError):
                height_px, width_px = _read_image(path).shape[:2]
                self.size_px, self._reference_path = (width_px, height_px), path
                break
        else:
            raise SprayerError(f"camera.source: {config.source} contains no decodable image")

    def grab(self) -> float | None:
        self._index += 1
        return self._index / self.fps - self._delay_s if self._index < len(self._paths) else None

    def decode(self) -> Image:
        image = _read_image(self._paths[self._index])
        if image.shape[1::-1] != self.size_px:
            raise SprayerError(f"{self._paths[self._index]} is not the same size as {self._reference_path.name}")
        return image

    def close(self) -> None:
        pass


def _read_image(path: Path) -> Image:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DamagedFrameError(f"cannot read {path}: {error.strerror}") from error
    if data.startswith(JPEG_START):
        decode_jpeg(data)  # only as a check: it does not apply the EXIF orientation
    return decode_image(data)
