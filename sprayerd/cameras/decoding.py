"""Decodes compressed frames, and rejects damaged ones."""

import re

import cv2
import numpy as np
import simplejpeg

from sprayerd.cameras.source import DamagedFrameError, Image
from sprayerd.config.camera import MAX_SIDE_PX

MAX_JPEG_REDUCTION = 8
JPEG_START = b"\xff\xd8"
# libjpeg's warnings that mean lost pixels. Many webcams put a few extraneous bytes in every intact frame.
_DATA_LOSS = re.compile(r"premature end|bad \w+ code|instead of RST", re.IGNORECASE)
_UNREAD_DATA = re.compile(r"\d{3,} extraneous bytes")
_ZERO_PADDED_END = bytes(64) + b"\xff\xd9"


def decode_jpeg(data: bytes, size_px: tuple[int, int] | None = None, reduction: int = 1) -> Image:
    """Decode without applying the EXIF orientation. OpenCV alone would fill in missing rows and report success.

    The image may be smaller by a factor of `reduction`, which is faster.
    """
    try:
        height_px, width_px, *_ = simplejpeg.decode_jpeg_header(data)
        if max(height_px, width_px) > MAX_SIDE_PX:
            raise DamagedFrameError(f"the JPEG header declares a side of over {MAX_SIDE_PX} pixels")
        if size_px not in (None, (width_px, height_px)):
            raise DamagedFrameError(f"the frame's size is {(width_px, height_px)}, expected {size_px}")
        reduction = min(reduction, MAX_JPEG_REDUCTION)
        minimum = {"min_width": -(-width_px // reduction), "min_height": -(-height_px // reduction)}
        return np.asarray(
            simplejpeg.decode_jpeg(data, "BGR", fastupsample=reduction > 1, strict=True, **minimum), np.uint8
        )
    except (ValueError, KeyError) as error:  # KeyError: a chroma subsampling that simplejpeg has no name for
        if _DATA_LOSS.search(str(error)) or (_UNREAD_DATA.search(str(error)) and _ZERO_PADDED_END not in data):
            raise DamagedFrameError(str(error)) from error
    return decode_image(data, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)


def decode_image(data: bytes, flags: int = cv2.IMREAD_COLOR) -> Image:
    try:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:  # an empty buffer
        image = None
    if image is None:
        raise DamagedFrameError(f"{len(data)} bytes are not a complete image")
    return np.asarray(image, np.uint8)


def decode_yuyv(data: bytes, size_px: tuple[int, int]) -> Image:
    width_px, height_px = size_px
    expected_bytes = 2 * width_px * height_px
    if len(data) < expected_bytes:
        raise DamagedFrameError(f"the YUYV frame has {len(data)} of {expected_bytes} bytes")
    pixels = np.frombuffer(data, np.uint8, expected_bytes).reshape(height_px, width_px, 2)
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_YUV2BGR_YUYV), np.uint8)
