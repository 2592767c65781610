"""The status's JSON is a stable format, and its model has few import dependencies."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

from sprayerd.config.file import validate_config
from sprayerd.config.rig import build_rig
from sprayerd.core.controller import Controller
from sprayerd.core.events import FaultChange, FramesDropped, OperatorCommand, SpeedSample
from sprayerd.core.faults import Fault
from sprayerd.core.status import DaemonStatus, PlaybackStatus, Status
from sprayerd.errors import SprayerError
from sprayerd.ipc.control_client import parse_status

DAEMON_FIELDS = {
    "provider": "cpu",
    "classes": {"plant": "spray"},
    "pid": 10,
    "valve_pid": None,
    "rig_digest": 123,
    "job_id": "job",
    "top_speed_kmh": np.float64(12.5),
    "service_pid": None,
    "cab_url": None,
    "look_delay_ms": 20.0,
}
AREAS = (
    "driven covered missed sprayed clean unseen lead_in late withheld too_slow faulted zoned switched_off disarmed "
    "repeated reversed overlap blanket"
)
COUNTERS = (
    "unmeasured_s litres pulses late_sprays looks frames_dropped frames_damaged lease_lapses uncertainty_m3 "
    "blanket_litres primed_litres"
)


@pytest.fixture
def controller(tmp_path):
    values = {
        "camera": {"source": "pass.avi", "height_m": 1.0, "ahead_m": 1.2, "hfov_deg": 65},
        "detector": {"model": "green"},
        "nozzles": {"right_m": [-0.25, 0, 0.25], "width_m": 0.26, "open_ms": 12, "close_ms": 8, "flight_ms": 30},
        "speed": {"source": "fixed", "kmh": 3.6},
    }
    controller = Controller(build_rig(validate_config(values, tmp_path / "sprayer.toml")))
    controller.step(SpeedSample(0, 0, 1.0, timeout_s=1))
    controller.step(OperatorCommand(0, "arm"))
    controller.step(FaultChange(0, Fault.CAMERA_LOST, True, 0, "unplugged"))
    return controller


def test_json_keys_and_values_are_stable(controller):
    status = DaemonStatus.from_controller(controller, **DAEMON_FIELDS)
    expected = {
        "state": "armed",
        "armed": True,
        "switched_off": False,
        "alarm": True,
        "mode": "spot",
        "sensitivity": "medium",
        "min_weed_mm": 0.0,
        "speed_kmh": 3.6,
        "speed_source": 1,
        "margin_along_mm": 1000 * controller.planner.margins.along_m,
        "placement_uncertainty_mm": 0.0,
        "cameras": [{"is_tracking": False, "height_m": 1.0, "readout_ms": 0}],
        "nozzles": 3,
        "open_nozzles": [],
        "faulted_nozzles": [1, 2, 3],
        "zoned_nozzles": [],
        "off_nozzles": [],
        "faults": [
            {
                "code": "camera_lost",
                "number": 1,
                "text": "A camera sends no pictures",
                "detail": "unplugged",
                "effect": "that camera's nozzles close",
                "remedy": "Check its cable and power.",
            }
        ],
        "tank_l": None,
        "tank_left_l": None,
        "saved_pct": None,
        "totals": dict.fromkeys([*(f"{area}_m2" for area in AREAS.split()), *COUNTERS.split()], 0),
        "pressure_bar": None,
        "flow_lpm": None,
        "metered_l": None,
        "dose": {
            "rate_l_ha": None,
            "rate_range_l_ha": None,
            "rate_refusal": controller.dose.status.rate_refusal,
            "blanket_l_ha": None,
            "blanket_range_l_ha": None,
            "dual_refusal": controller.dose.status.rate_refusal,
        },
        "overlap_shutoff": True,
        "overlapped_nozzles": [],
        "position": None,
        "scouted_m2": 0.0,
        "scouted_target_m2": 0.0,
        **DAEMON_FIELDS,
    }
    response = json.loads(json.dumps(status.to_dict()))
    assert list(response.items()) == list(expected.items())
    assert parse_status(response) == status == pickle.loads(pickle.dumps(status))
    assert parse_status(response).faults[0].code is Fault.CAMERA_LOST
    assert list(Status.from_controller(controller).to_dict()) == list(expected)[:33]
    assert list(PlaybackStatus.from_controller(controller, recorded={}).to_dict()) == [*list(expected)[:33], "recorded"]


def test_status_is_not_changed_by_later_steps(controller):
    status = Status.from_controller(controller)
    controller.step(FramesDropped(0.01))
    assert (status.totals.frames_dropped, Status.from_controller(controller).totals.frames_dropped) == (0, 1)


def test_status_of_another_release_raises_sprayer_error():
    with pytest.raises(SprayerError, match="another release"):
        parse_status({"state": "armed"})


@pytest.mark.parametrize(
    ("module", "forbidden_module"),
    [
        ("daemon.valves_off", "numpy"),
        ("ipc.control_client", "numpy"),
        ("service.event_loop", "sprayerd.core.controller"),
    ],
)
def test_status_consumers_import_no_heavy_module(module, forbidden_module):
    program = f"import sys, sprayerd.{module}; sys.exit({forbidden_module!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
