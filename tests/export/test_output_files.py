"""An output replaces an earlier output of its kind, and nothing else."""

import json
import shutil
import zipfile

import cv2
import numpy as np
import pytest

from sprayerd.errors import SprayerError
from tests import rigs

BOUNDARY = {"type": "FeatureCollection", "name": "field", "features": [{"type": "Feature", "geometry": None}]}
USER_FILES = {
    "boundary.geojson": json.dumps(BOUNDARY, separators=(",", ":")).replace("[{", "[\n{"),
    "boundary.JSON": json.dumps(BOUNDARY, indent=2),
    "corners.csv": "latitude,longitude,field\n-33.8,147.2,north\n",
    "pulses.csv": "nozzle,on_s,off_s\n1,0.1,0.2\n",
    "broken.zip": "not an archive",
    "index.html": '<!doctype html>\n<html lang="en">\n<title>Our farm</title>',
}


@pytest.mark.parametrize("name", [*USER_FILES, "boundary.zip"])
def test_a_map_or_report_never_replaces_another_file(recorded_job, tmp_path, sprayerd, name):
    path = tmp_path / name
    if name in USER_FILES:
        path.write_text(USER_FILES[name])
    else:
        with zipfile.ZipFile(path, "w") as archive:
            for suffix in ("shp", "shx", "dbf", "prj", "cpg"):
                archive.writestr(f"boundary.{suffix}", bytes(32) + b"field".ljust(32, b"\0"))
    link = tmp_path / f"link{path.suffix}"
    link.symlink_to(path)
    content = path.read_bytes()
    for output in (path, link):
        with pytest.raises(SprayerError, match="not an earlier output"):
            sprayerd("report" if name.endswith("html") else "export", recorded_job[1], "--out", output)
    assert path.read_bytes() == content


@pytest.mark.parametrize("name", ["map.geojson", "map.csv", "map.zip"])
def test_a_map_replaces_an_earlier_map(recorded_job, tmp_path, sprayerd, name):
    sibling_path = tmp_path / f"{name}.partial"
    sibling_path.write_text("notes")
    contents = []
    for kind in ("applied", "missed", "density", "applied"):
        sprayerd("export", recorded_job[1], "--map", kind, "--out", tmp_path / name)
        contents.append((tmp_path / name).read_bytes())
    assert len(set(contents[:3])) == 3 and len(contents[3]) == len(contents[0])
    assert sorted(tmp_path.iterdir()) == [tmp_path / name, sibling_path] and sibling_path.read_text() == "notes"


def test_a_report_replaces_an_earlier_report(recorded_job, tmp_path, sprayerd):
    path = tmp_path / "job.html"
    sprayerd("report", recorded_job[1], "--out", path)
    path.write_bytes(path.read_bytes() + b"earlier report")
    sprayerd("report", recorded_job[1], "--out", path)
    assert not path.read_bytes().endswith(b"earlier report")


def test_export_overwrites_map_from_release_0_1(recorded_job, tmp_path, sprayerd):
    path = tmp_path / "map.geojson"
    path.write_text('{"type":"FeatureCollection","name":"missed","features":[\n]}\n')
    sprayerd("export", recorded_job[1], "--out", path)
    assert json.loads(path.read_text())["features"]


@pytest.fixture
def config_path(tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "pass.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 30, (160, 120))
    for image in np.random.default_rng(0).integers(60, 160, (6, 120, 160, 3), np.uint8):
        writer.write(image)
    writer.release()
    return rigs.write_config(tmp_path, camera={"size_px": None}, speed={"kmh": 3.6}, valves={"driver": "virtual"})


def test_pulses_and_videos_never_replace_another_file(config_path, recorded_job, tmp_path, sprayerd):
    (tmp_path / "corners.csv").write_text(USER_FILES["corners.csv"])
    shutil.copy(tmp_path / "pass.avi", tmp_path / "other.avi")
    shutil.copy(recorded_job[1], tmp_path / "other.mcap")
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for command, source, option, name in [
        ("replay", config_path, "--pulses", "corners.csv"),
        ("replay", config_path, "--video-out", "other.avi"),
        ("replay", recorded_job[1], "--pulses", "other.mcap"),
        ("replay", recorded_job[1], "--video-out", "other.avi"),
        ("run", config_path, "--pulses", "corners.csv"),
    ]:
        with pytest.raises(SprayerError, match="not an earlier output"):
            sprayerd(command, source, option, tmp_path / name)
    with pytest.raises(SprayerError, match="different files"):
        sprayerd("replay", config_path, "--pulses", tmp_path / "new.mcap", "--record", tmp_path / "new.mcap")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents


@pytest.mark.parametrize("name", ["out.avi", "out.mp4", "out.mov"])
def test_replay_overwrites_previous_outputs_and_video_decodes(config_path, tmp_path, sprayerd, name):
    for _ in range(2):
        sprayerd("replay", config_path, "--pulses", tmp_path / "out.csv", "--video-out", tmp_path / name)
    capture = cv2.VideoCapture(str(tmp_path / name))
    assert sum(iter(capture.grab, False)) == 6
    assert not list(tmp_path.glob(".*"))
