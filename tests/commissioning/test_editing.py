import codecs
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sprayerd.config.editing import update_config_file
from sprayerd.errors import SprayerError

HEIGHT_KEY = ("camera", 0, "height_m")
LENS = {"size_px": [640, 480], "focal_px": [500.0, 500.0], "centre_px": [320.0, 240.0]}


@pytest.mark.parametrize(("bom", "line_end"), [(b"", b"\n"), (codecs.BOM_UTF8, b"\r\n")])
def test_only_the_values_change(harness, bom, line_end):
    original_bytes = bom + (harness.config_path.read_bytes() + b"# caf\xe9\n").replace(b"\n", line_end)
    harness.config_path.write_bytes(original_bytes)
    backup_path = update_config_file(harness.config_path, {HEIGHT_KEY: 0.9, ("camera", 0, "roll_deg"): 1.5})
    expected = original_bytes.replace(b"1.0  # by", b"0.9  # by").replace(
        b"65.0", b"65.0" + line_end + b"roll_deg = 1.5"
    )
    assert harness.config_path.read_bytes() == expected
    assert backup_path.read_bytes() == original_bytes


def test_comments_inside_lists_and_tables_are_preserved(harness):
    harness.edit_config("[-0.25, 0.0, 0.25]", "[\n  -0.25,  # left\n  0.0,\n  0.25,  # right\n]")
    harness.edit_config(
        "# Detector", "[camera.lens]\nsize_px = [320, 240]  # old\nfocal_px = [9, 9]\ncentre_px = [1, 1]\n# Detector"
    )
    update_config_file(harness.config_path, {("nozzles", 0, "right_m"): [-0.2, 0.0, 0.3], ("camera", 0, "lens"): LENS})
    assert "-0.2,  # left\n  0.0,\n  0.3,  # right" in harness.config_path.read_text()
    assert "size_px = [640, 480]  # old" in harness.config_path.read_text()


@pytest.mark.parametrize(
    "camera",
    [
        "[camera]\nsource = 0\nheight_m = 1\nahead_m = 1\nhfov_deg = 65\n",
        "camera = {source = 0, height_m = 1, ahead_m = 1, hfov_deg = 65}\n",
        "camera = [{source = 0, height_m = 1, ahead_m = 1, hfov_deg = 65}]\n",
        "camera.source = 0\ncamera.height_m = 1\ncamera.ahead_m = 1\ncamera.hfov_deg = 65\n",
    ],
)
def test_update_supports_every_toml_table_syntax(harness, camera):
    text = harness.config_path.read_text()
    harness.config_path.write_text(camera + text[text.index("[detector]") :].rstrip())
    update_config_file(
        harness.config_path, {HEIGHT_KEY: 0.8, ("camera", 0, "lens"): LENS, ("valves", 0, "nozzles"): [2, 1, 3]}
    )
    config = harness.config
    assert (config.camera[0].height_m, config.camera[0].lens.focal_px) == (0.8, (500, 500))
    assert config.valves[0].nozzles == (2, 1, 3)


def test_update_preserves_symlink_mode_and_owner(harness):
    harness.config_path.chmod(0o664)
    if os.getuid() == 0:
        os.chown(harness.config_path, 1234, 5678)
    original_stat, link = harness.config_path.stat(), harness.directory / "link.toml"
    link.symlink_to(harness.config_path)
    backup_path = update_config_file(link, {HEIGHT_KEY: 0.9})
    assert link.is_symlink()
    assert harness.config.camera[0].height_m == 0.9
    for new_stat in (harness.config_path.stat(), backup_path.stat()):
        assert (new_stat.st_mode, new_stat.st_uid, new_stat.st_gid) == (
            original_stat.st_mode,
            original_stat.st_uid,
            original_stat.st_gid,
        )


@pytest.mark.parametrize("changes", [{HEIGHT_KEY: -1}, {("camera", 0, "right_m"): 20}])
def test_invalid_values_are_not_saved(harness, changes):
    original_bytes = harness.config_path.read_bytes()
    with pytest.raises(SprayerError, match="not saved"):
        update_config_file(harness.config_path, changes)
    assert [path.read_bytes() for path in harness.directory.iterdir()] == [original_bytes]


def test_failed_write_preserves_the_original_file(harness, monkeypatch):
    original_bytes, replace = harness.config_path.read_bytes(), Path.replace

    def replace_unless_config(source, target):
        if target == harness.config_path:
            raise OSError("no space left")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_config)
    with pytest.raises(OSError, match="no space"):
        update_config_file(harness.config_path, {HEIGHT_KEY: 0.9})
    assert [path.read_bytes() for path in harness.directory.iterdir()] == [original_bytes, original_bytes]


def test_concurrent_updates_are_all_applied(harness):
    keys = ("pitch_deg", "roll_deg", "yaw_deg", "rotation_deg")
    with ThreadPoolExecutor(4) as executor:
        backup_paths = set(
            executor.map(lambda key: update_config_file(harness.config_path, {("camera", 0, key): 2.0}), keys)
        )
    assert len(backup_paths) == 4
    assert [getattr(harness.config.camera[0], key) for key in keys] == [2.0] * 4
