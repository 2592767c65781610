"""`init --video`, and the metrics and verdict of a replayed video."""

import av
import numpy as np
import pytest

from hil.bench.row_field import RowField, render_image
from sprayerd.api.replay import replay_job
from sprayerd.config.file import load_config_file
from sprayerd.core.detection_result import DetectionResult
from sprayerd.core.events import Observation
from sprayerd.errors import SprayerError
from sprayerd.replay.verdict import VerdictObserver
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.drive import Drive
from sprayerd.simulation.field import generate_disc_field
from tests.cameras.videos import encode_video
from tests.core.harness import CoreHarness, draw_score_map
from tests.rigs import build_config, write_config

WEEDS = [(1.0 + 0.25 * index, -0.3 + 0.15 * (index * 7 % 5), 0.025) for index in range(19)]  # the last at 5.5 m


@pytest.fixture(scope="module")
def phone_video(tmp_path_factory):
    """6 m at 3 m/s, stored sideways with rotation metadata, and with every seventh frame dropped."""
    config = build_config(camera={"size_px": [180, 320], "hfov_deg": 40}).camera[0]
    camera = FieldCamera(generate_disc_field(9, 1.28, WEEDS), Drive([(0, 3)], 2), config)
    frames = [(np.rot90(camera.decode()).copy(), at_s) for at_s in iter(camera.grab, None)]
    del frames[6::7]
    return encode_video(tmp_path_factory.mktemp("video") / "a.mov", *zip(*frames, strict=True), rotation_deg=-90)


def test_one_command_gives_a_verdict_and_a_video(tmp_path, sprayerd, phone_video):
    options = ("--spacing-m", 0.1, "--nozzles", 60, "--growing", "fallow", "--target-l-ha", 100, "--flow-lpm", 0.4)
    output = sprayerd("init", tmp_path / "rig.toml", "--video", phone_video, "--model", "green", *options).stdout
    lines = {line[:10].strip(): line[10:] for line in output.splitlines()}
    assert lines["Boom"] == "7 nozzles in view, 10 cm apart"
    assert float(lines["Covered"].split()[0]) == pytest.approx(6 * 0.7, rel=0.05)
    assert "% saved" in lines["Covered"] and "against 100 L/ha" in lines["Product"]
    assert lines["Weeds"].startswith("0.0% of the 19 seen") and lines["Verdict"].startswith("PASSED")
    assert load_config_file(tmp_path / "rig.toml").speed[0].source == "vision"
    with av.open(tmp_path / "seen.mp4") as container:
        context = container.streams.video[0].codec_context
        assert (context.name, context.pix_fmt, context.width, context.height) == ("h264", "yuv420p", 480, 854)
        assert container.duration / av.time_base == pytest.approx(2, abs=0.1)


def test_fallow_trial_uses_plants_by_default(tmp_path, sprayerd, phone_video):
    output = sprayerd("init", tmp_path / "rig.toml", "--video", phone_video, "--growing", "fallow").stdout
    assert load_config_file(tmp_path / "rig.toml").detector.model == "plants"
    assert "0.0% of the" in output and "PASSED" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--spacing-m", 1), "width of the video's view, 0.73 m"),
        (("--lowest-l-ha", 50), "need --target-l-ha"),
        (("--model", "absent"), "there is no model 'absent'"),
        (("--video-out", "a.gif"), "must end in .mp4"),
    ],
)
def test_a_failed_trial_leaves_no_file(tmp_path, monkeypatch, sprayerd, phone_video, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SprayerError, match=message):
        sprayerd("init", "--video", phone_video, *options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model", "field_parameters", "expected_text"),
    [
        ("green", {}, "UNFIT. In 100% of the frames the sprayed plants stand in rows"),
        ("rows", {"emergence": 0}, "UNFIT. No crop rows were found in 100%"),
        ("rows", {"length_m": 2}, "INCONCLUSIVE. The nozzles crossed only"),
    ],
)
def test_no_saving_is_printed_unless_the_trial_passes(tmp_path, sprayerd, model, field_parameters, expected_text):
    field, rng = RowField(**{"length_m": 5, "step_m": 0.5} | field_parameters), np.random.default_rng(0)
    images = [render_image(labels, rng) for _, labels in field.generate_frames((240, 320))]
    encode_video(tmp_path / "a.mp4", images, np.arange(len(images)) / 4)
    path = write_config(tmp_path, camera={"source": "a.mp4", "follow_height": False}, detector={"model": model})
    output = sprayerd("replay", path).stdout
    assert expected_text in output and "saved" not in output
    assert replay_job(path).verdict.result == expected_text.partition(".")[0].lower()


def drive_over_plants(length_m, novelty=None, **tables):
    """Each metre has 0.2 m of crop, with one weed beside it in the same 10 cm band, and one weed in another band."""
    observer = VerdictObserver()
    harness = CoreHarness(observers=[observer], **tables)
    target = draw_score_map([(1.05, 1.1, 0.075, 0.095), (1.3, 1.35, -0.28, -0.22)])
    detection = DetectionResult(target, draw_score_map([(1.0, 1.2, 0.005, 0.055)]), novelty=novelty)
    for _ in range(length_m):
        harness.drive(5).feed_event(Observation, 0, harness.now_s, (320, 240), detection).drive(5, 0.2)
    harness.drive(5, 0.2).run.finish(harness.now_s)
    return observer.compute_verdict(harness.core)


@pytest.mark.parametrize(
    ("protection", "weeds_left_pct", "crop_wetted_pct", "result"),
    [("off", 0, 100 * (0.05 + 2 * 0.01) / 0.2, "passed"), ("strict", 50, 0, "unfit")],
)
def test_verdict_metrics_match_the_geometry(protection, weeds_left_pct, crop_wetted_pct, result):
    verdict = drive_over_plants(23, spray={"crop_protection": protection})
    assert (verdict.result, verdict.weed_count, verdict.weeds_left_pct) == (result, 46, weeds_left_pct)
    assert verdict.crop_wetted_pct == pytest.approx(crop_wetted_pct, abs=3)


def test_an_unfamiliar_video_is_unfit_before_the_fault_is_raised():
    verdict = drive_over_plants(4, novelty=1.5, spray={"crop_protection": "off"})
    assert verdict.result == "unfit" and "sprayerd learn" in verdict.reasons[0]
