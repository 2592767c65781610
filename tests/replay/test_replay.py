"""Replaying a recording: identical pulses, or the pulses of an overridden setting or model."""

import json
import shutil

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO

from hil.bench.simulated_job import SimulatedJob, build_boom_tables, write_area
from sprayerd.core.events import FaultChange, OperatorCommand, Sections
from sprayerd.core.faults import Fault
from sprayerd.datasets import coco
from sprayerd.errors import SprayerError
from sprayerd.pipeline.pulses import PulseObserver
from sprayerd.recording.reader import RecordingReader
from sprayerd.replay.config_overrides import open_recording_replay, parse_overrides
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.drive import Drive
from sprayerd.simulation.field import generate_disc_field
from tests import rigs

DISCS = [(2.2 + 0.5 * i, (-0.35, 0.05, 0.45)[i % 3], 0.03) for i in range(6)]


def replay_pulses(path, *settings):
    pulses = []
    open_recording_replay(RecordingReader(path), parse_overrides(settings, None))[0].run([PulseObserver(pulses.append)])
    return pulses


@pytest.fixture(scope="module")
def video_job(tmp_path_factory, sprayerd):
    """The fixed interface: a video and a speed log with positions, replayed and recorded."""
    directory, drive = tmp_path_factory.mktemp("video_job"), Drive([(0, 1.5), (2, 2.5)], 3)
    config = rigs.write_config(directory, speed={"source": "log", "path": "speed.csv"})
    simulated_job = SimulatedJob(drive, rigs.build_tables())
    camera = FieldCamera(generate_disc_field(9, 1.4, DISCS), drive, simulated_job.config.camera[0])
    video = cv2.VideoWriter(str(directory / "pass.avi"), cv2.VideoWriter.fourcc(*"MJPG"), camera.fps, camera.size_px)
    while camera.grab() is not None:
        video.write(camera.decode())
    video.release()
    times_s = np.arange(32) / 10
    rows = zip(times_s, *simulated_job.to_degrees(*drive.to_field_frame(times_s, 0, 0)), strict=True)
    lines = [
        f"{at_s},{drive.get_speed_mps(at_s)},{latitude:.7f},{longitude:.7f}\n" for at_s, longitude, latitude in rows
    ]
    (directory / "speed.csv").write_text("time_s,speed_mps,latitude,longitude\n" + "".join(lines))
    sprayerd("replay", config, "--pulses", directory / "pulses.csv", "--record", directory / "job.mcap")
    return directory, simulated_job


def test_spot_centres_match_weed_positions(video_job, tmp_path, sprayerd):
    directory, simulated_job = video_job
    sprayerd("export", directory / "job.mcap", "--out", tmp_path / "map.geojson")
    features = json.loads((tmp_path / "map.geojson").read_text())["features"]
    centres = simulated_job.to_field(
        *np.array([feature["geometry"]["coordinates"][0][:4] for feature in features]).T
    ).mean(axis=0)
    np.testing.assert_allclose(centres, [complex(*disc[:2]) for disc in DISCS], atol=0.02)


def test_a_recording_alone_replays_to_an_identical_pulse_file(video_job, tmp_path, sprayerd):
    shutil.copy(video_job[0] / "job.mcap", tmp_path)
    sprayerd("replay", tmp_path / "job.mcap", "--pulses", tmp_path / "pulses.csv")
    assert (tmp_path / "pulses.csv").read_text() == (video_job[0] / "pulses.csv").read_text()
    with pytest.raises(SprayerError, match="needs the frames"):
        sprayerd("replay", tmp_path / "job.mcap", "--model", "green")
    with pytest.raises(SprayerError, match="is the recording itself"):
        sprayerd("replay", tmp_path / "job.mcap", "--pulses", tmp_path / "job.mcap")


@pytest.mark.parametrize("seed", range(3))
def test_a_drive_with_commands_and_faults_replays_to_the_same_pulses(tmp_path, seed):
    at_s = np.sort(np.random.default_rng(seed).uniform(1, 11, 7)).tolist()
    events = [
        OperatorCommand(at_s[0], "arm"),
        OperatorCommand(at_s[1], "set", sensitivity=8, min_weed_mm=40),
        Sections(at_s[2], frozenset({1, 2})),
        FaultChange(at_s[3], Fault.PRESSURE_LOW, True),
        FaultChange(at_s[4], Fault.PRESSURE_LOW, False),
        OperatorCommand(at_s[5], "disarm"),
        OperatorCommand(at_s[6], "arm"),
    ]
    zones = {"no_spray": write_area(tmp_path / "zone.json", [(15, 1), (20, 1), (20, 9)]), "margin_m": 0.1}
    job = {"growing": "fallow", "target_l_ha": 100, "allowed_l_ha": [50, 150]}
    tables = build_boom_tables(
        zones=zones, gnss={"ahead_m": 0}, job=job, nozzles={"flow_lpm": 0.8}, valves={"driver": "virtual"}
    )
    drive = Drive([(0, 3), (5, 1.5), (7, -1), (9, 3)], 14, [(0, 0), (9, 5)])
    simulated_job = SimulatedJob(
        drive, tables, events=events, measures_turn=True, weeds_per_observation=8, no_fix_s=(9, 11), seed=seed
    )
    simulated_job.run(tmp_path / "job.mcap")
    (tmp_path / "zone.json").unlink()
    assert len(simulated_job.pulses) > 10
    assert replay_pulses(tmp_path / "job.mcap") == simulated_job.pulses
    assert replay_pulses(tmp_path / "job.mcap", "gnss.ahead_m=0") == simulated_job.pulses


def test_overrides_change_the_pulses_or_are_rejected(video_job):
    path = video_job[0] / "job.mcap"
    original, overridden = replay_pulses(path), replay_pulses(path, "nozzles.flight_ms=50")
    assert [pulse.on_s - 0.02 for pulse in original] == pytest.approx([pulse.on_s for pulse in overridden], abs=1e-3)
    assert len(replay_pulses(path, "spray.mode=broadcast")) == 12
    assert [pulse.nozzle for pulse in replay_pulses(path, "camera.1.right_m=0.1")] == [
        pulse.nozzle + 1 for pulse in original
    ]
    for setting, expected_message in {
        "spray.sensitivty=high": "did you mean sensitivity",
        "sensitivity": "TABLE.KEY=VALUE",
        "camera.2.pitch_deg=3": "no such table",
        "speed.kmh=3": "cannot be undone",
    }.items():
        with pytest.raises(SprayerError, match=expected_message):
            replay_pulses(path, setting)


def test_model_override_reruns_detection_on_the_frames(video_job, tmp_path, sprayerd):
    for name in ("job.mcap", "job.frames"):
        (shutil.copytree if name.endswith("frames") else shutil.copy)(video_job[0] / name, tmp_path / name)
    arguments = "replay", tmp_path / "job.mcap", "--model", "green", "--json"
    status = json.loads(sprayerd(*arguments, "--video-out", tmp_path / "video.avi").stdout)
    assert status["totals"]["pulses"] == status["recorded"]["pulses"] == len(DISCS)
    assert cv2.VideoCapture(str(tmp_path / "video.avi")).get(cv2.CAP_PROP_FRAME_COUNT) > 30
    for path in tmp_path.glob("job.frames/*/*.jpg"):
        cv2.imwrite(str(path), cv2.imread(str(path), cv2.IMREAD_GRAYSCALE))
    assert json.loads(sprayerd(*arguments).stdout)["totals"]["pulses"] == 0


def test_frames_and_labels_export_as_a_coco_dataset(video_job, tmp_path, sprayerd):
    sprayerd("export", video_job[0] / "job.mcap", "--coco", tmp_path / "set", "--most-frames", 10)
    split_paths = [tmp_path / "set" / name / "_annotations.coco.json" for name in ("train", "val")]
    assert [len(coco.read_file_names(path)) for path in split_paths] == [8, 2]
    train = COCO(tmp_path / "set/train/_annotations.coco.json")
    assert [category["name"] for category in train.cats.values()] == ["weed"] and len(train.anns) >= 5
    for label in train.anns.values():
        image = cv2.imread(str(tmp_path / "set/train" / train.imgs[label["image_id"]]["file_name"]))
        _, green, red = image[train.annToMask(label) > 0].mean(axis=0)
        assert green > red + 40
    with pytest.raises(SprayerError, match="not an empty directory"):
        sprayerd("export", video_job[0] / "job.mcap", "--coco", tmp_path / "set")
