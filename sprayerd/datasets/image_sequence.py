"""Unlabelled images from a directory of photographs, one photograph, or a video."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from sprayerd.datasets.images import IMAGE_SUFFIXES, read_image
from sprayerd.errors import SprayerError

MAX_IMAGE_COUNT = 500_000  # over two hours of video at 60 frames a second
RAW_PACKETS = -1  # as CAP_PROP_FORMAT


class ImageSequence:
    """`names` holds the file names in sorted order, or a video's frame numbers from "0"."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise SprayerError(f"there is no file or directory {path}")
        self.path = path
        self.is_video = not path.is_dir() and path.suffix.lower() not in IMAGE_SUFFIXES
        if self.is_video:
            self.names = [str(index) for index in range(_count_frames(path))]
        else:
            self.names = _list_image_names(path) if path.is_dir() else [path.name]
        if len(self.names) > MAX_IMAGE_COUNT:
            raise SprayerError(f"{path} has more than {MAX_IMAGE_COUNT} images; use a part of it")

    def sample_indices(self, max_count: int) -> list[int]:
        """Return at most `max_count` evenly spaced indices."""
        count = min(max_count, len(self.names))
        return [(2 * index + 1) * len(self.names) // (2 * count) for index in range(count)]

    def read_images(self, indices: Iterable[int]) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Yield each index once, in ascending order, with its upright BGR image."""
        ordered_indices = sorted(set(indices))
        if self.is_video:
            return _read_frames(self.path, ordered_indices)
        directory = self.path if self.path.is_dir() else self.path.parent
        return ((index, read_image(directory / self.names[index])) for index in ordered_indices)


def _list_image_names(directory: Path) -> list[str]:
    paths = (path for path in directory.iterdir() if not path.name.startswith("."))
    names = sorted(path.name for path in paths if path.suffix.lower() in IMAGE_SUFFIXES)
    if not names:
        raise SprayerError(f"{directory} contains no images ({', '.join(sorted(IMAGE_SUFFIXES))})")
    return names


@contextmanager
def _open_video(path: Path) -> Iterator[cv2.VideoCapture]:
    # An absolute path is never parsed as a URL.
    capture = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
    try:
        yield capture
    finally:
        capture.release()


def _count_frames(path: Path) -> int:
    """Count packets without decoding them: the container's own count is often an estimate."""
    frame_count = 0
    with _open_video(path) as capture:
        capture.set(cv2.CAP_PROP_FORMAT, RAW_PACKETS)
        while frame_count <= MAX_IMAGE_COUNT and capture.grab():
            frame_count += 1
    if not frame_count:
        raise SprayerError(f"{path} is not a video or an image that can be decoded")
    return frame_count


def _read_frames(path: Path, indices: list[int]) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """Decode in sequence: seeking assumes a constant frame rate, which a phone's video does not have."""
    with _open_video(path) as capture:
        next_index = 0
        for index in indices:
            is_grabbed = all(capture.grab() for _ in range(index + 1 - next_index))
            is_decoded, image = capture.retrieve() if is_grabbed else (False, None)
            if not is_decoded:
                raise SprayerError(f"frame {index} of {path} cannot be decoded; the file may be truncated")
            next_index = index + 1
            yield index, np.asarray(image, np.uint8)
