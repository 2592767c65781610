"""The files in deploy/ and systemd/. hil.systemd_guest tests the installer and the unit end to end."""

import shutil
import subprocess
from pathlib import Path

import pytest

from hil.bench.faults import WATCHDOG_S
from sprayerd.config.file import load_config_file
from sprayerd.config.rig import build_rig
from sprayerd.core.mapping.footprint import Footprint

ROOT = Path(__file__).parents[2]
UNIT = ROOT / "systemd/sprayerd.service"


@pytest.mark.parametrize("path", sorted(ROOT.glob("deploy/examples/*.toml")), ids=lambda path: path.name)
def test_each_example_loads_and_covers_every_nozzle(path):
    rig = build_rig(load_config_file(path))
    covered_lanes = {int(lane) for camera in rig.cameras for lane in Footprint(camera, rig.nozzles).lanes}
    assert covered_lanes == set(range(len(rig.nozzles)))


def test_the_unit_never_arms_and_always_closes():
    settings = dict(line.split("=", 1) for line in UNIT.read_text().splitlines() if line[:1].isalpha())
    assert "--arm" not in settings["ExecStart"]
    assert settings["ExecStopPost"] == settings["ExecStart"].replace(" run ", " valves off ")
    assert float(settings["WatchdogSec"]) == WATCHDOG_S


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_unit_exposure_score_is_at_most_3():
    subprocess.run(["systemd-analyze", "security", "--offline=true", "--threshold=30", UNIT], check=True)
