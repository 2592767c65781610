"""The exposure times of a video file's frames."""

from itertools import islice
from pathlib import Path

from sprayerd.errors import SprayerError

MAX_GAP_S = 600.0
MIN_RESET_S = 1.0  # a larger backward step starts a new timeline, as where recordings were concatenated


def read_raw_stream_fps(path: Path) -> float | None:
    """Return the rate of a stream that has no container and so no timestamps; None if `path` has timestamps."""
    import av  # takes 0.1 s

    try:
        with av.open(path.absolute()) as container:
            # FFmpeg invents timestamps at 25 fps for concatenated images, as in the format `jpeg_pipe`.
            is_image_stream = container.format.name.endswith("_pipe") and any(
                packet.size for packet in islice(container.demux(), 1, 2)
            )
            if not (is_image_stream or container.format.flags & av.format.Flags.no_timestamps.value):
                return None
            frame_rate = None if is_image_stream else container.streams.video[0].codec_context.framerate
    except av.FFmpegError as error:
        raise SprayerError(f"cannot read the frame rate of {path}: {error}") from error
    if not frame_rate:
        raise SprayerError(f"{path} has no timestamps and states no frame rate; set camera.fps to its capture rate")
    return float(frame_rate)


class VideoClock:
    """Converts a decoder's timestamps to strictly increasing times from the first frame."""

    def __init__(self, path: Path, fps: float) -> None:
        self._path, self._interval_s = path, 1 / fps
        self._origin_s = 0.0
        self._previous_s: float | None = None

    def convert_timestamp(self, timestamp_s: float, lost_frame_count: int) -> list[float]:
        """Return the times of the `lost_frame_count` undecodable frames before this frame, and then its own."""
        step_count = lost_frame_count + 1
        previous_s = -self._interval_s if self._previous_s is None else self._previous_s
        time_s, predicted_s = timestamp_s - self._origin_s, previous_s + step_count * self._interval_s
        if self._previous_s is None or (timestamp_s and time_s < previous_s - MIN_RESET_S):
            self._origin_s, time_s = timestamp_s - predicted_s, predicted_s
        elif not timestamp_s:  # OpenCV reports 0 for a frame that has no timestamp
            time_s = predicted_s
        elif time_s <= previous_s:  # half a step, so that later timestamps are valid again
            time_s = (previous_s + predicted_s) / 2
        elif time_s > previous_s + MAX_GAP_S:
            raise SprayerError(
                f"the timestamps of {self._path} jump by {time_s - previous_s:.0f} s at {previous_s:.1f} s "
                f"(limit {MAX_GAP_S:g} s); cut the file there, or set camera.fps to ignore them"
            )
        self._previous_s = time_s
        return [round(time_s - (time_s - previous_s) * index / step_count, 9) for index in reversed(range(step_count))]
