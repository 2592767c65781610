import time

import cv2
import numpy as np
import pytest

from sprayerd.cameras import v4l2
from sprayerd.cameras.exposure import CappedExposure
from sprayerd.cameras.factory import open_camera
from sprayerd.cameras.image_quality import assess_image_quality
from sprayerd.cameras.rtsp import StreamClock
from sprayerd.errors import SprayerError
from sprayerd.simulation.field import generate_soil_image
from tests.cameras.rtsp_server import RtspServer
from tests.rigs import build_config


def open_source(source, **keys):
    return open_camera(build_config(camera={"source": str(source), "size_px": None, **keys}).camera[0])


def create_grey_image(level):
    return np.full((48, 64, 3), level, np.uint8)


def write_video(path, codec, frame_count=12):
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 20, (64, 48))
    for index in range(frame_count):
        video.write(create_grey_image(20 * index % 240))
    video.release()
    return path


def read_frames(source):
    return [(round(at_s, 4), round(source.decode().mean() / 20)) for at_s in iter(source.grab, None)]


def test_video_and_directory_yield_each_frame_with_its_timestamp(tmp_path):
    for index in range(12):
        cv2.imwrite(str(tmp_path / f"Frame{index}.{'PNG' if index % 2 else 'jpg'}"), create_grey_image(20 * index))
    (tmp_path / "._Frame1.jpg").write_text("not an image")
    expected = [(index / 20, index) for index in range(12)]
    assert read_frames(open_source(write_video(tmp_path / "a.avi", "MJPG"))) == expected
    assert read_frames(open_source(tmp_path, fps=20)) == expected
    assert read_frames(open_source(tmp_path / "a.avi", fps=10, delay_ms=30))[2] == (0.17, 2)


def test_error_names_the_invalid_recording(tmp_path):
    with pytest.raises(SprayerError, match=r"no file or directory .*missing\.avi"):
        open_source(tmp_path / "missing.avi")
    with pytest.raises(SprayerError, match="contains no images"):
        open_source(tmp_path)
    (tmp_path / "a.avi").write_text("not a video")
    with pytest.raises(SprayerError, match=r"cannot open .*a\.avi"):
        open_source(tmp_path / "a.avi")
    (tmp_path / "1.png").write_text("not an image")
    with pytest.raises(SprayerError, match="contains no decodable image"):
        open_source(tmp_path)
    cv2.imwrite(str(tmp_path / "1.png"), create_grey_image(0))
    cv2.imwrite(str(tmp_path / "2.png"), create_grey_image(0)[:20])
    with pytest.raises(SprayerError, match=r"2\.png is not the same size"):
        read_frames(open_source(tmp_path))
    with pytest.raises(SprayerError, match="gives 64×48 frames, not size_px"):
        open_source(tmp_path, size_px=[640, 480])
    with pytest.raises(SprayerError, match="not the shape that its lens was calibrated at"):
        open_source(tmp_path, lens={"size_px": [1920, 1080], "focal_px": [900, 900], "centre_px": [960, 540]})


def test_rtsp_stream_is_timestamped_and_raises_at_its_end(tmp_path):
    server = RtspServer(encode_mpeg4_stream(tmp_path), 20)
    source, ages_s = open_source(server.url, delay_ms=500), []
    with pytest.raises(SprayerError, match="stopped sending"):
        while True:
            exposure_s = source.grab()
            ages_s.append(time.monotonic() - exposure_s)
            assert source.decode().shape == (48, 64, 3)
    assert len(ages_s) > 40
    assert min(ages_s) == pytest.approx(0.5, abs=0.02)


def encode_mpeg4_stream(directory):
    video = cv2.VideoCapture(
        str(write_video(directory / "a.avi", "FMP4", 50)), cv2.CAP_FFMPEG, [cv2.CAP_PROP_FORMAT, -1]
    )
    return b"".join(iter(lambda: (packet := video.read()[1]) is not None and packet.tobytes(), False))


def test_network_jitter_is_removed_from_timestamps():
    clock, jitter_s = StreamClock(), np.random.default_rng(0).uniform(0, 0.08, 300)
    timestamps_s = [clock.to_monotonic_s(i / 30, 100 + i / 30 + jitter_s[i]) - i / 30 for i in range(300)]
    assert timestamps_s[100:] == pytest.approx([100] * 200, abs=0.004)


def test_exposure_tracks_brightness_up_to_its_maximum():
    for saturation_s, expected_s in ((0.001, 0.00043), (0.1, 0.002)):
        exposure = CappedExposure(0.002)
        for _ in range(20):
            exposure.adjust_to_image(create_grey_image(min(255, round(255 * exposure.time_s / saturation_s))))
        assert exposure.time_s == pytest.approx(expected_s, rel=0.16)


class FakeCapture:
    """Fakes OpenCV's V4L2 back end. The bench's virtual machine runs the real one."""

    def __init__(self, *_):
        self.controls = {cv2.CAP_PROP_FRAME_WIDTH: 64, cv2.CAP_PROP_FRAME_HEIGHT: 48, cv2.CAP_PROP_FPS: 25}
        FakeCapture.last_instance = self

    def set(self, control, value):
        self.controls[control] = value
        return value != 9999

    def get(self, control):
        return self.controls[control]

    def retrieve(self):
        return True, create_grey_image(250)

    isOpened = grab = release = lambda self: True  # noqa: N815


@pytest.mark.parametrize(("driver", "offset_s"), [("uvcvideo", 0.001), ("vivid", -0.011)])
def test_v4l2_controls_and_timestamps(monkeypatch, tmp_path, driver, offset_s):
    monkeypatch.setattr(cv2, "VideoCapture", FakeCapture)
    monkeypatch.setattr(v4l2, "SYSFS", tmp_path)
    (tmp_path / "video7/device").mkdir(parents=True)
    (tmp_path / "video7/device/driver").symlink_to(driver)
    source = open_source("/dev/video7", size_px=[320, 240], fps=50, longest_exposure_ms=2, gain=3, white_balance_k=5500)
    controls = FakeCapture.last_instance.controls
    control_ids = cv2.CAP_PROP_EXPOSURE, cv2.CAP_PROP_GAIN, cv2.CAP_PROP_WB_TEMPERATURE, cv2.CAP_PROP_AUTO_WB
    assert [controls[control] for control in control_ids] == [20, 3, 5500, 0]
    controls[cv2.CAP_PROP_POS_MSEC] = 1000 * (timestamp_s := time.monotonic() - 0.1)
    assert source.grab() == pytest.approx(timestamp_s + offset_s, abs=1e-6)
    source.decode()
    assert controls[cv2.CAP_PROP_EXPOSURE] == 13
    with pytest.raises(SprayerError, match="no control for gain"):
        open_source("/dev/video7", gain=9999)


def test_image_quality_classes_and_fingerprint():
    ground = generate_soil_image(480, 640, np.random.default_rng(0))
    shaded_image = np.vstack([ground[:200] // 5, ground[200:]])
    images = [
        ground,
        shaded_image,
        ground // 2,
        ground // 12,
        cv2.add(ground, 200 + 0 * ground),
        cv2.blur(ground, (99, 99)),
    ]
    assert [assess_image_quality(image)[0] for image in images] == ["clear"] * 3 + ["dark", "glare", "featureless"]
    assert (
        assess_image_quality(ground)[1] == assess_image_quality(ground.copy())[1] != assess_image_quality(ground + 1)[1]
    )
