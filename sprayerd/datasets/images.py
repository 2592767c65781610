"""Image decoding with EXIF orientation."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import repeat
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from sprayerd.datasets.annotations import PlantAnnotation
from sprayerd.errors import SprayerError

IMAGE_SUFFIXES = frozenset({".bmp", ".heic", ".heif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
MAX_PIXELS = 128_000_000
# For each EXIF orientation that swaps width and height: whether x and y are flipped after the swap.
AXIS_FLIPS_BY_ORIENTATION = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}

PREFETCH_COUNT = 2

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
pillow_heif.register_heif_opener()


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise SprayerError(f"{path} has more than {MAX_PIXELS // 10**6} megapixels; scale it down")
            yield image
    except (EOFError, OSError, RuntimeError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise SprayerError(f"{path} is not a readable image ({error}); replace or remove it") from None


def read_image(path: Path, min_side_px: int | None = None) -> NDArray[np.uint8]:
    """Return oriented BGR. With `min_side_px`, decode a JPEG faster, at a reduced size no smaller than that."""
    with open_image(path) as image:
        if min_side_px:
            image.draft("RGB", (min_side_px, min_side_px))
        ImageOps.exif_transpose(image, in_place=True)
        rgb = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    return np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), np.uint8)


def prefetch_items[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Advance `items` on another thread, so that an image is decoded while the previous one is processed."""
    with ThreadPoolExecutor(1) as pool:
        for item in pool.map(lambda source: next(source, None), repeat(items), buffersize=PREFETCH_COUNT):
            if item is None:
                return
            yield item


def read_oriented_size_px(path: Path) -> tuple[int, int]:
    (width, height), axis_flips = _read_header(path)
    return (height, width) if axis_flips else (width, height)


def orient_annotations(
    plants: list[PlantAnnotation], path: Path, labelled_size_px: tuple[float, float]
) -> list[PlantAnnotation]:
    """Reorient annotations if `labelled_size_px` shows that the labelling tool ignored the EXIF orientation."""
    (width, height), axis_flips = _read_header(path)
    if axis_flips is None or (width - height) * (labelled_size_px[0] - labelled_size_px[1]) <= 0:
        return plants

    def orient_points(points: NDArray[np.floating]) -> NDArray[np.floating]:
        return np.where(axis_flips, 1 - points[:, ::-1], points[:, ::-1])

    return [
        PlantAnnotation(
            plant.label,
            PlantAnnotation.from_box(plant.label, orient_points(np.reshape(plant.box, (2, 2))).ravel().tolist()).box,
            tuple(orient_points(part).astype(np.float32) for part in plant.outline),
        )
        for plant in plants
    ]


def _read_header(path: Path) -> tuple[tuple[int, int], tuple[bool, bool] | None]:
    with open_image(path) as image:
        return image.size, AXIS_FLIPS_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
