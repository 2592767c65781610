"""A moving boom from a video file to its recording, replay and report."""

import re

import cv2

from benchmarks.boom_scenes import SceneCamera, add_water, add_wheel, generate_weeds, limit_degrader
from sprayerd.core.events import CameraPose, OcclusionOnset, PlantHeights, TrackingFailure
from sprayerd.recording.reader import RecordingReader
from sprayerd.simulation.drive import ROUGH_SWING, Drive
from sprayerd.simulation.field import generate_disc_field
from tests import rigs


def test_a_recording_holds_the_poses_and_replays_exactly(tmp_path, sprayerd):
    drive, true_camera = Drive([(0, 3)], 2.5, swing=ROUGH_SWING), rigs.build_config().camera[0]
    field = generate_disc_field(10, 1.9, generate_weeds(7))
    camera = SceneCamera(field, drive, true_camera, 0.15, limit_degrader(add_water, 1.4, 1.7))
    video = cv2.VideoWriter(str(tmp_path / "pass.avi"), cv2.VideoWriter.fourcc(*"MJPG"), camera.fps, camera.size_px)
    while camera.grab() is not None:
        video.write(add_wheel(camera.decode(), 0, right=0.2))
    video.release()
    (tmp_path / "speed.csv").write_text("time_s,speed_mps\n" + "".join(f"{step / 10},3\n" for step in range(27)))
    config_path = rigs.write_config(tmp_path, speed={"source": "log", "path": "speed.csv"})
    recording_path = tmp_path / "job.mcap"
    sprayerd("replay", config_path, "--pulses", tmp_path / "first.csv", "--record", recording_path)

    sprayerd("replay", recording_path, "--pulses", tmp_path / "second.csv")
    pulses = (tmp_path / "first.csv").read_text()
    assert pulses.count("\n") > 16
    assert (tmp_path / "second.csv").read_text() == pulses
    message_types = {CameraPose, OcclusionOnset, PlantHeights, TrackingFailure}
    assert set(map(type, RecordingReader(recording_path).read_messages(*message_types))) == message_types
    sprayerd("report", recording_path, "--out", tmp_path / "report.html")
    assert 3 < int(re.search(r'id="uncertainty"><b>±(\d+) mm', (tmp_path / "report.html").read_text())[1]) < 40
