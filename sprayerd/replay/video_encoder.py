"""Writes a video file. OpenCV's wheels have no H.264 encoder, which is the one codec that every phone plays."""

from fractions import Fraction
from pathlib import Path
from typing import cast

import av

from sprayerd.cameras.source import Image
from sprayerd.errors import SprayerError

_H264 = "libx264", "yuv420p", {"preset": "superfast", "crf": "27"}, {"movflags": "+faststart"}
# By suffix: the codec, its pixel format, its options and the container's options.
FORMATS = {".mp4": _H264, ".mov": _H264, ".avi": ("mjpeg", "yuvj420p", {"qmin": "3", "qmax": "3"}, {})}


class VideoEncoder:
    def __init__(self, path: Path, size_px: tuple[int, int], fps: float) -> None:
        """Both sides of `size_px` must be even."""
        if path.suffix.lower() not in FORMATS:
            raise SprayerError(f"--video-out must end in {' or '.join(FORMATS)}")
        codec, pixel_format, codec_options, container_options = FORMATS[path.suffix.lower()]
        self._container = av.open(path.absolute(), "w", container_options=container_options)
        stream = self._container.add_stream(codec, Fraction(fps).limit_denominator(1001), codec_options)
        self._stream = cast(av.VideoStream, stream)
        context = self._stream.codec_context
        context.width, context.height, context.pix_fmt = *size_px, pixel_format
        self._container.start_encoding()

    def write_frame(self, image: Image) -> None:
        self._container.mux(self._stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode())
