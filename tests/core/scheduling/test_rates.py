"""Rate changes, the dual mode and nozzle switches. The litres are computed from the pulses alone."""

import numpy as np
import pytest

from hil.bench.simulated_job import SimulatedJob, build_boom_tables
from sprayerd.core.controller import Controller
from sprayerd.core.events import FaultChange, OperatorCommand
from sprayerd.core.faults import Fault
from sprayerd.errors import SprayerError
from sprayerd.export.as_applied import build_applied_layer, build_dose_layer
from sprayerd.export.section_recording import read_sections
from sprayerd.recording.reader import RecordingReader
from sprayerd.simulation.drive import Drive

FLOW_LPM, SPACING_M, NOZZLE_COUNT = 0.6, 0.25, 4
JOB = {"growing": "fallow", "target_l_ha": 100, "allowed_l_ha": [70, 160]}


def build_job(*events, speeds_mps=((0, 2.0),), job=JOB, driver=None, **options):
    nozzles = {"flow_lpm": FLOW_LPM, "open_ms": 6, "close_ms": 4, "flight_ms": 20}
    tables = {"nozzles": nozzles, "job": job, "valves": driver or {"driver": "virtual"}, "spray": {"cell_mm": 10}}
    values = build_boom_tables(NOZZLE_COUNT, SPACING_M, camera={"height_m": 2.0, "ahead_m": 1.5}, **tables)
    return SimulatedJob(Drive(speeds_mps, 6.0), values, events=(OperatorCommand(0.0, "start"), *events), **options)


def compute_litres(job, from_s=-np.inf, to_s=np.inf):
    flows_s = [min(pulse.off_s + 0.004, to_s) - max(pulse.on_s + 0.006, from_s) for pulse in job.pulses]
    return np.clip(flows_s, 0, None).sum() * FLOW_LPM / 60


def compute_dose_l_ha(job, from_s, to_s):
    length_m = np.diff(job.drive.to_field_frame(np.array([from_s, to_s]), 0, 0)[0])[0]
    return 10_000 * compute_litres(job, from_s, to_s) / (length_m * NOZZLE_COUNT * SPACING_M)


def test_the_rate_changes_while_spraying():
    job = build_job(OperatorCommand(0.0, "set", mode="broadcast"), OperatorCommand(3.0, "set", rate_l_ha=140))
    totals = job.run().coverage.totals
    assert [compute_dose_l_ha(job, 1, 3), compute_dose_l_ha(job, 3.5, 5.5)] == pytest.approx([100, 140], rel=0.03)
    assert totals.litres == pytest.approx(compute_litres(job), rel=1e-3)
    assert totals.missed_m2 < 0.02 * totals.sprayed_m2


@pytest.mark.parametrize("speeds_mps", [[(0, 0.6)], [(0, 3.0)], [(0, 1.0), (6, 3.0)]], ids=str)
def test_the_blanket_has_its_rate_at_any_speed(speeds_mps):
    command = OperatorCommand(0.0, "set", mode="dual", blanket_l_ha=40)
    job = build_job(command, speeds_mps=speeds_mps, weeds_per_observation=0)
    totals = job.run().coverage.totals
    assert compute_dose_l_ha(job, 1, 5) == pytest.approx(40, rel=0.04)
    assert [totals.blanket_litres, totals.litres] == 2 * [pytest.approx(compute_litres(job), rel=1e-3)]
    assert totals.blanket_m2 > 0.97 * totals.covered_m2


def test_dual_mode_keeps_every_spot_and_maps_the_blanket_apart(tmp_path):
    spot_job, dual_job = build_job(), build_job(OperatorCommand(0.0, "set", mode="dual", blanket_l_ha=40))
    spot_totals, totals = spot_job.run().coverage.totals, dual_job.run(tmp_path / "job.mcap").coverage.totals
    spot_onsets = {(pulse.nozzle, round(pulse.on_s, 4)) for pulse in spot_job.pulses}
    assert len(spot_onsets) > 10 and spot_onsets <= {(pulse.nozzle, round(pulse.on_s, 4)) for pulse in dual_job.pulses}
    assert totals.litres == pytest.approx(compute_litres(dual_job), rel=1e-3)
    assert totals.litres - totals.blanket_litres == pytest.approx(spot_totals.litres, rel=0.02)
    sections = read_sections([RecordingReader(tmp_path / "job.mcap")])
    (values,) = [batch.values for group in build_applied_layer(sections).groups for batch in group.batches]
    assert values["litres"] @ values["blanket"] == pytest.approx(totals.blanket_litres, rel=1e-3)
    assert not any(batch.values["blanket"].any() for batch in build_dose_layer(sections).groups[0].batches)


def test_faults_and_switches_close_the_blanket():
    job = build_job(
        OperatorCommand(0.0, "set", mode="dual"),
        OperatorCommand(1.0, "switch_off", nozzles=(0, 1)),
        OperatorCommand(2.0, "switch_on", nozzles=(1,)),
        FaultChange(4.0, Fault.MODEL_HUNG, True),
    )
    totals = job.run().coverage.totals
    last_off_s = [max(pulse.off_s for pulse in job.pulses if pulse.nozzle == number) for number in (1, 2)]
    assert last_off_s == pytest.approx([0.97, 3.97], abs=0.031)
    assert totals.switched_off_m2 == pytest.approx(2.0 * SPACING_M * (5 + 1), rel=0.02)


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({}, {"rate_l_ha": 155}, "must be 70 to 152"),
        ({}, {"blanket_l_ha": 10}, "must be 32 to 75"),
        ({"job": {"growing": "fallow"}}, {"rate_l_ha": 90}, "the job has no rate"),
        ({"job": JOB | {"growing": "crop", "selective": True}}, {"rate_l_ha": float("nan")}, "got nan"),
        ({"driver": {"driver": "lcus", "port": "/dev/null"}}, {"mode": "dual"}, "cannot pulse"),
    ],
)
def test_a_rejected_setting_changes_nothing(options, settings, message):
    controller = Controller(build_job(**options).rig)
    status = controller.dose.status
    with pytest.raises(SprayerError, match=message):
        controller.step(OperatorCommand(0.0, "set", **settings))
    assert (controller.dose.status, controller.mode) == (status, "spot")


def test_scouting_predicts_the_sprayed_fraction():
    totals = build_job(weeds_per_observation=4).run().coverage.totals
    scouting = build_job(OperatorCommand(0.0, "disarm"), weeds_per_observation=4).run().scouting
    assert scouting.scouted_m2 == pytest.approx(totals.covered_m2, rel=0.05)
    assert scouting.target_m2 == pytest.approx(totals.sprayed_m2, rel=0.25)
