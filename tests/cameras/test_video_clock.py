from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sprayerd.cameras.video import VideoFile
from sprayerd.cameras.video_clock import VideoClock
from sprayerd.config.camera import CameraConfig
from sprayerd.errors import SprayerError
from tests.cameras.test_sources import create_grey_image, open_source, read_frames
from tests.cameras.videos import encode_video

IMAGES = [create_grey_image(20 * index) for index in range(8)]
REGULAR_TIMES_S = np.arange(8) / 30


def assert_frame_times(source, expected_s):
    times_s, levels = zip(*read_frames(source), strict=True)
    assert times_s == pytest.approx(expected_s, abs=0.001)
    assert levels == tuple(range(8))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_dropped_frames_do_not_shift_later_frames(tmp_path, name):
    times_s = np.array([0, 1, 2, 6, 7, 8, 20, 21]) / 30
    assert_frame_times(open_source(encode_video(tmp_path / name, IMAGES, times_s + 2)), times_s)


def test_a_phone_video_is_upright_and_timed_by_its_timestamps(tmp_path):
    times_s = np.array([0, 20, 45, 60, 85, 100, 140, 160]) / 600
    path = encode_video(tmp_path / "a.mov", IMAGES, times_s, "libx265", "yuv420p10le", rotation_deg=-90)
    assert_frame_times(open_source(path), times_s)
    source = open_source(path)
    source.grab()
    assert source.size_px == source.decode().shape[1::-1] == (48, 64)
    assert_frame_times(open_source(path, fps=10), np.arange(8) / 10)


@pytest.mark.parametrize("name", ["a.h264", "a.avi"])
def test_frames_without_timestamps_use_the_stated_rate(tmp_path, name):
    assert_frame_times(open_source(encode_video(tmp_path / name, IMAGES, REGULAR_TIMES_S)), REGULAR_TIMES_S)


def test_a_raw_stream_without_a_rate_requires_fps(tmp_path):
    path = encode_video(tmp_path / "a.mjpeg", IMAGES, REGULAR_TIMES_S, "mjpeg", "yuvj420p")
    with pytest.raises(SprayerError, match=r"states no frame rate; set camera\.fps"):
        open_source(path)
    assert_frame_times(open_source(path, fps=30), REGULAR_TIMES_S)


def convert_timestamps(timestamps_s, lost_frame_count=0):
    clock = VideoClock(Path("a.ts"), 10)
    return [time_s for stamp_s in timestamps_s for time_s in clock.convert_timestamp(stamp_s, lost_frame_count)]


def test_a_timestamp_reset_continues_and_a_jump_is_rejected():
    assert convert_timestamps([50, 50.1, 3, 3.3]) == [0, 0.1, 0.2, 0.5]
    with pytest.raises(SprayerError, match=r"jump by 7200 s at 0\.1 s"):
        convert_timestamps([0, 0.1, 7200.1])


@given(st.lists(st.integers(0, 100).map(lambda tenths: tenths / 10), max_size=20), st.integers(0, 2))
def test_times_start_at_zero_and_strictly_increase(timestamps_s, lost_frame_count):
    times_s = convert_timestamps([1.0, *timestamps_s], lost_frame_count)
    assert times_s[0] == 0
    assert all(later_s > earlier_s for earlier_s, later_s in pairwise(times_s))


@pytest.mark.parametrize(("name", "codec"), [("a.mjpg", ".jpg"), ("a.avi", ".jpg"), ("a.bin", ".png")])
def test_concatenated_images_require_fps(tmp_path, name, codec):
    (path := tmp_path / name).write_bytes(cv2.imencode(codec, np.zeros((48, 64, 3), np.uint8))[1].tobytes() * 30)
    with pytest.raises(SprayerError, match=r"set camera\.fps"):
        VideoFile(CameraConfig(source=str(path), height_m=1, ahead_m=1, hfov_deg=65))
    path.write_bytes(cv2.imencode(codec, np.zeros((48, 64, 3), np.uint8))[1].tobytes())
    assert VideoFile(CameraConfig(source=str(path), height_m=1, ahead_m=1, hfov_deg=65)).grab() == 0
