"""Encodes videos as phones and recorders do."""

from fractions import Fraction

import av

TIME_BASE = Fraction(1, 600)
CODEC_OPTIONS = {"libx264": {"preset": "veryfast"}, "libx265": {"preset": "ultrafast", "x265-params": "log-level=0"}}


def encode_video(path, images, times_s, codec="libx264", pixel_format="yuv420p", rotation_deg=0):
    """`rotation_deg` is the counter-clockwise rotation that a player must apply."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 30, CODEC_OPTIONS.get(codec, {}))
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = *images[0].shape[:2], pixel_format
        if path.suffix in (".mp4", ".mov"):
            context.time_base = TIME_BASE
            stream.set_display_rotation(rotation_deg)
        for image, time_s in zip(images, times_s, strict=True):
            frame = av.VideoFrame.from_ndarray(image, "bgr24")
            frame.time_base, frame.pts = TIME_BASE, round(time_s / TIME_BASE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
