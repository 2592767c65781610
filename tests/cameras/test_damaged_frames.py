import itertools
import struct
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sprayerd.commissioning.calibration.image_capture import capture_image
from sprayerd.daemon.main_loop import Daemon
from sprayerd.errors import SprayerError
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.drive import Drive
from sprayerd.simulation.field import generate_disc_field, generate_soil_image
from tests.cameras.rtsp_server import RtspServer
from tests.cameras.test_sources import FakeCapture, encode_mpeg4_stream, open_source, write_video
from tests.rigs import build_config, simulate_pass

IMAGE = generate_soil_image(240, 320, np.random.default_rng(0))
JPEG_END = b"\xff\xd9"


def encode_jpeg(image, *options):
    return cv2.imencode(".jpg", image, options)[1].tobytes()


JPEG = encode_jpeg(IMAGE)
DAMAGED_JPEGS = {
    "empty": b"",
    "zeroed": bytes(5000),
    "header only": JPEG[:100],
    "truncated": JPEG[: len(JPEG) // 2],
    "truncated and terminated": JPEG[: len(JPEG) // 2] + JPEG_END,
    "truncated and padded": JPEG[: len(JPEG) // 2].ljust(2 * len(JPEG), b"\0"),
    "lost packet": JPEG[:3000] + JPEG[6000:],
    "lost restart interval": (lambda data: data[:3000] + data[6000:])(
        encode_jpeg(IMAGE, cv2.IMWRITE_JPEG_RST_INTERVAL, 20)
    ),
}
INTACT_JPEGS = [JPEG, JPEG + bytes(999), JPEG[:-2] + bytes(9) + JPEG_END, JPEG[:-2] + bytes(999) + JPEG_END]


def write_avi(path, packets, fps=30):
    """Write the container directly, as no encoder accepts an empty packet."""

    def pack_chunk(tag, data):
        return tag + struct.pack("<I", len(data)) + data + bytes(len(data) % 2)

    main_header = struct.pack("<14I", 10**6 // fps, 0, 0, 0, len(packets), 0, 1, 0, 320, 240, 0, 0, 0, 0)
    stream_header = b"vidsMJPG" + struct.pack("<10I4H", 0, 0, 0, 1, fps, 0, len(packets), 0, 0, 0, 0, 0, 320, 240)
    stream_format = struct.pack("<3I2H4s20x", 40, 320, 240, 1, 24, b"MJPG")
    stream = pack_chunk(b"LIST", b"strl" + pack_chunk(b"strh", stream_header) + pack_chunk(b"strf", stream_format))
    headers = pack_chunk(b"LIST", b"hdrl" + pack_chunk(b"avih", main_header) + stream)
    frames = pack_chunk(b"LIST", b"movi" + b"".join(pack_chunk(b"00dc", packet) for packet in packets))
    path.write_bytes(pack_chunk(b"RIFF", b"AVI " + headers + frames))
    return path


def is_decodable(source):
    try:
        source.decode()
    except SprayerError:
        return False
    return True


def read_frames(source):
    return [(round(exposure_s * source.fps), is_decodable(source)) for exposure_s in iter(source.grab, None)]


class FakeV4l2Capture(FakeCapture):
    """Returns `data` as OpenCV's back end does: raw once conversion is off, and otherwise through `imdecode`."""

    data = b""

    def retrieve(self):
        buffer = np.frombuffer(self.data, np.uint8).reshape(1, -1)
        if self.controls.get(cv2.CAP_PROP_CONVERT_RGB, 1):
            image = cv2.imdecode(buffer, cv2.IMREAD_COLOR)
            return True, IMAGE if image is None else image
        return (True, buffer) if self.data else (False, None)


@pytest.mark.parametrize("damage", DAMAGED_JPEGS)
@pytest.mark.parametrize("source_type", ["video", "directory"])
def test_timestamps_are_preserved_after_a_damaged_frame(tmp_path, source_type, damage):
    packets = [DAMAGED_JPEGS[damage], *INTACT_JPEGS, DAMAGED_JPEGS[damage], DAMAGED_JPEGS[damage], JPEG]
    for index, packet in enumerate(packets):
        (tmp_path / f"{index}.jpg").write_bytes(packet)
    source = open_source(write_avi(tmp_path / "a.avi", packets) if source_type == "video" else tmp_path)
    assert read_frames(source) == [(index, packet in INTACT_JPEGS) for index, packet in enumerate(packets)]


def test_a_usb_camera_rejects_only_the_damaged_frames(monkeypatch):
    monkeypatch.setattr(cv2, "VideoCapture", FakeV4l2Capture)
    source, capture = open_source("/dev/video7", size_px=[320, 240]), FakeCapture.last_instance
    for capture.data in [*DAMAGED_JPEGS.values(), encode_jpeg(IMAGE[:100]), *INTACT_JPEGS]:
        assert is_decodable(source) == (capture.data in INTACT_JPEGS)
    assert np.abs(source.decode().astype(int) - IMAGE).mean() < 5

    @given(st.integers(0, len(JPEG) - 100), st.sampled_from([b"", JPEG_END]))
    def check_truncation(length, suffix):
        capture.data = JPEG[:length] + suffix
        assert not is_decodable(source)

    check_truncation()


def test_a_short_uncompressed_frame_is_rejected(monkeypatch):
    class FakeYuyvCapture(FakeV4l2Capture):
        def get(self, control):
            return cv2.VideoWriter.fourcc(*"YUYV") if control == cv2.CAP_PROP_FOURCC else super().get(control)

    monkeypatch.setattr(cv2, "VideoCapture", FakeYuyvCapture)
    source, capture = open_source("/dev/video7", size_px=[320, 240]), FakeCapture.last_instance
    capture.data = bytes([81, 90, 81, 240]) * (160 * 240)  # BT.601 red
    assert source.decode()[-1, -1] == pytest.approx([0, 0, 255], abs=2)
    capture.data = capture.data[:-640]
    assert not is_decodable(source)


def test_an_undecodable_packet_does_not_end_a_video(tmp_path):
    path = write_video(tmp_path / "a.avi", "FMP4", 12)
    parts = path.read_bytes().split(b"\0\0\1\xb6")  # MPEG-4's start code for a frame
    path.write_bytes(b"\0\0\1\xb6".join(parts[:6]) + bytes(4) + b"\0\0\1\xb6".join(parts[6:]))
    assert read_frames(open_source(path)) == [(index, index != 5) for index in range(12)]


def test_an_undecodable_packet_does_not_end_an_rtsp_stream(tmp_path):
    source, results = open_source(RtspServer(encode_mpeg4_stream(tmp_path), 100).url, delay_ms=100), []
    capture, indices = source._capture, itertools.count()
    # As for a video, OpenCV consumes the packet and returns False.
    source._capture = SimpleNamespace(
        grab=lambda: capture.grab() and next(indices) != 45, retrieve=capture.retrieve, get=capture.get
    )
    with pytest.raises(SprayerError, match="stopped sending"):
        while source.grab():
            results.append(is_decodable(source))
    assert results == [index != 45 for index in range(50)]


def test_replay_counts_damaged_frames_and_misses_no_weed(tmp_path):
    field = generate_disc_field(9, 1.28, [(2 + 0.2 * index, -0.45 + 0.2 * (index % 5), 0.025) for index in range(15)])
    drive = Drive([(0, 2)], 3)
    simulated_camera = FieldCamera(field, drive, build_config().camera[0])
    packets = [encode_jpeg(simulated_camera.decode()) for _ in iter(simulated_camera.grab, None)]
    damaged_packets = list(DAMAGED_JPEGS.values())
    packets = [
        packet if index % 3 == 2 else damaged_packets[index % len(damaged_packets)]
        for index, packet in enumerate(packets)
    ]
    source = open_source(write_avi(tmp_path / "a.avi", packets, round(simulated_camera.fps)))
    expected, actual = (
        simulate_pass(field, drive, build_config()),
        simulate_pass(field, drive, build_config(), cameras=[source]),
    )
    assert actual.controller.coverage.totals.frames_damaged >= 5
    assert len(expected.pulses) >= 15
    assert np.array(sorted(actual.pulses)) == pytest.approx(np.array(sorted(expected.pulses)), abs=0.01)


def test_daemon_counts_damaged_frames_and_times_out_without_intact_ones(tmp_path):
    path = write_avi(tmp_path / "a.avi", [JPEG] * 3 + list(DAMAGED_JPEGS.values())[1:] * 5)
    config = build_config(
        camera={"source": str(path), "timeout_s": 0.2}, valves={"driver": "virtual"}, cab={"enabled": False}
    )
    status = Daemon(config, SimpleNamespace(is_dropping_lines=False)).run()
    assert status.totals.frames_damaged >= 20
    assert {"camera_lost", "frames_damaged"} <= {fault.code for fault in status.faults}


def test_calibration_uses_the_first_intact_frame(tmp_path):
    config = build_config(camera={"source": str(write_avi(tmp_path / "a.avi", [DAMAGED_JPEGS["truncated"], JPEG]))})
    assert np.abs(capture_image(config, config.camera[0]).astype(int) - IMAGE).mean() < 5
