"""A report or export is complete, or warns about exactly what is missing."""

import json
import re
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from hil.bench.simulated_job import SimulatedJob, build_boom_tables
from sprayerd.core.events import FaultChange, JobResumed, OperatorCommand
from sprayerd.core.faults import Fault
from sprayerd.core.status import Status
from sprayerd.ipc.service_messages import EventGap, RunInfo, SectionOutage
from sprayerd.pipeline.observer import Observer
from sprayerd.pipeline.step_encoder import StepEncoder
from sprayerd.recording import messages
from sprayerd.recording.factory import create_recorder_factory
from sprayerd.recording.frame_retention import FrameStore
from sprayerd.simulation.drive import Drive

BROADCAST = {"spray": {"mode": "broadcast"}, "nozzles": {"flow_lpm": 0.72}}  # 120 L/ha at 2 m/s


class LossyRecorder(Observer):
    """Records a simulated job as the live recorder does, dropping the items for which `is_lost` is true."""

    def __init__(self, simulated_job, path, is_lost=lambda item: False, extra_items=(), **run_options):
        self._recorder = create_recorder_factory(simulated_job.config, simulated_job.rig, path, **run_options)(
            RunInfo(0.0, 1.8e9)
        )
        self._encoder, self._is_lost, self._extra_items = (
            StepEncoder(Status.from_controller),
            is_lost,
            list(extra_items),
        )
        self._last_flush_s = 0.0

    def on_step(self, event, controller):
        while self._extra_items and self._extra_items[0].at_s <= event.at_s:
            self._recorder.write(self._extra_items.pop(0))
        for item in self._encoder.encode_step(event, controller):
            if not self._is_lost(item):
                self._recorder.write(item)
        if event.at_s > self._last_flush_s + 0.5:
            self._last_flush_s = event.at_s
            self._recorder.flush()

    def close(self):
        self._recorder.close()


def record_job(simulated_job, path, **options):
    with closing(LossyRecorder(simulated_job, path, **options)) as recorder:
        return simulated_job.run_with_observers([recorder]).coverage.totals


@pytest.fixture
def export_features(sprayerd, tmp_path):
    def export_properties(*arguments):
        stderr = sprayerd("export", *arguments, "--out", tmp_path / "map.geojson").stderr
        return [
            feature["properties"] for feature in json.loads((tmp_path / "map.geojson").read_text())["features"]
        ], stderr

    return export_properties


@pytest.fixture
def render_report(sprayerd, tmp_path):
    def read_report(*arguments):
        sprayerd("report", *arguments, "--out", tmp_path / "job.html")
        page = (tmp_path / "job.html").read_text()
        return {name: float(value) for name, value in re.findall(r'<div id="(\w+)"><b>([\d.]+)', page)}, page

    return read_report


def sum_column(rows, name, **filters):
    return sum(row[name] for row in rows if filters.items() <= row.items())


@pytest.mark.parametrize("version", [1, 2])
def test_a_valve_that_stays_open_across_a_gap_is_mapped_on_both_sides(tmp_path, export_features, monkeypatch, version):
    simulated_job = SimulatedJob(Drive([(0, 2)], 10), build_boom_tables(4, **BROADCAST))
    with monkeypatch.context() as patch:
        patch.setattr(messages, "FORMAT_VERSION", version)
        record_job(
            simulated_job, tmp_path / "job.mcap", is_lost=lambda item: 4 < item.at_s < 6, extra_items=[EventGap(4, 6)]
        )
    spots, stderr = export_features(tmp_path / "job.mcap")
    assert sum_column(spots, "area_m2") == pytest.approx(2 * 16, rel=0.02)
    assert "did not record 2.0 s" in stderr
    assert version == 1 or re.search(r"hold (7\.[6-9]|8\.[0-3])\d m² sprayed and 0.09\d L that the map lacks", stderr)
    missed, _ = export_features(tmp_path / "job.mcap", "--map", "missed")
    assert sum_column(missed, "area_m2", reason="not recorded") == pytest.approx(2 * 4, rel=0.05)


@pytest.mark.parametrize("version", [1, 2])
def test_killed_job_is_reported_as_unfinished(tmp_path, export_features, render_report, monkeypatch, version):
    simulated_job = SimulatedJob(Drive([(0, 2)], 6), build_boom_tables(4, **BROADCAST))
    with monkeypatch.context() as patch:
        patch.setattr(messages, "FORMAT_VERSION", version)
        record_job(simulated_job, tmp_path / "whole.mcap")
        record_job(simulated_job, tmp_path / "killed.mcap", is_lost=lambda item: item.at_s > 4)
    assert export_features(tmp_path / "whole.mcap")[1] == ""
    spots, stderr = export_features(tmp_path / "killed.mcap")
    assert sum_column(spots, "area_m2") == pytest.approx(2 * 8, rel=0.03)
    assert (
        "killed.mcap is unfinished" in stderr
        and "killed.mcap is unfinished" in render_report(tmp_path / "killed.mcap")[1]
    )


def test_a_version_1_recording_that_lost_its_arm_command_is_still_covered(tmp_path, render_report, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(messages, "FORMAT_VERSION", 1)
        simulated_job = SimulatedJob(Drive([(0, 2)], 6), build_boom_tables(4))
        record_job(
            simulated_job, tmp_path / "job.mcap", is_lost=lambda item: item.at_s < 0.5, extra_items=[EventGap(0, 0.5)]
        )
    assert render_report(tmp_path / "job.mcap")[0]["covered"] == pytest.approx(2 * 11, rel=0.03)


def test_password_in_version_1_recording_is_redacted_from_outputs(tmp_path, sprayerd, render_report, monkeypatch):
    fault = FaultChange(1, Fault.CAMERA_LOST, True, 0, "cannot open rtsp://camera.invalid/user=a&password=hunter2")
    with monkeypatch.context() as patch:
        patch.setattr(messages, "FORMAT_VERSION", 1)
        record_job(
            SimulatedJob(Drive([(0, 2)], 3), build_boom_tables(4), events=[OperatorCommand(0, "start"), fault]),
            tmp_path / "job.mcap",
        )
    sprayerd("replay", tmp_path / "job.mcap", "--record", tmp_path / "again.mcap")
    page = render_report(tmp_path / "job.mcap")[1]
    assert "camera.invalid" in page and "hunter2" not in page + (tmp_path / "again.mcap").read_text("latin-1")


def test_a_section_that_only_lost_its_link_is_not_counted_twice(tmp_path, render_report):
    names, outage = ["left", "right"], SectionOutage(7.9, "right", 3.0, 9.8, 0.0, 2.0, 19.6)
    isolation_events = [
        FaultChange(3, Fault.BROKER_LOST, True),
        OperatorCommand(3, "disarm"),
        FaultChange(3, Fault.BOOM_LAPSED, True),
    ]
    for name, centre_m, events, items in (("left", -1, [], [outage]), ("right", 1, isolation_events, [])):
        table = {"sections": names, "section": name, "broker": "localhost", "username": "a", "password_file": "b"}
        tables = build_boom_tables(4, 0.5, centre_m, boom=table, **BROADCAST)
        simulated_job = SimulatedJob(Drive([(0, 2)], 8), tables, events=[OperatorCommand(0, "start"), *events])
        record_job(simulated_job, tmp_path / f"{name}.mcap", extra_items=items)
    totals_by_id, _ = render_report(tmp_path / "left.mcap", tmp_path / "right.mcap")
    assert (totals_by_id["covered"], totals_by_id["missed"]) == pytest.approx((64, 20), rel=0.02)


def test_the_frames_of_a_restarted_job_span_all_its_runs(tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)
    for name in ("a-j.frames", "b-j.frames"):
        store = FrameStore(tmp_path / name, 400_000, include_earlier_jobs=True, job_id="j")
        for index in range(64):
            store.evict_frames(0)
            store.store_frame(0, index, image)
    assert min(len(list(directory.glob("*/*.jpg"))) for directory in tmp_path.iterdir()) >= 8
    assert len(list(tmp_path.iterdir())) == 2


def test_the_runs_of_a_restarted_job_are_read_together(tmp_path, export_features, render_report):
    first_run = SimulatedJob(Drive([(0, 2)], 5), build_boom_tables(4, **BROADCAST))
    totals = record_job(first_run, tmp_path / "a.mcap", job_id="j").to_dict()
    second_run = replace(first_run, events=[JobResumed(0, 0, totals, False), OperatorCommand(0, "start")], pulses=[])
    record_job(second_run, tmp_path / "b.mcap", job_id="j", run_index=1)
    for paths in (["a.mcap"], ["b.mcap"], ["a.mcap", "b.mcap"], ["."]):
        arguments = [tmp_path / path for path in paths]
        assert render_report(*arguments)[0]["sprayed"] == pytest.approx(40, rel=0.01)
        assert sum_column(export_features(*arguments)[0], "area_m2") == pytest.approx(40, rel=0.01)
    (tmp_path / "a.mcap").unlink()
    assert "the recording of run 1 is missing" in export_features(tmp_path / "b.mcap")[1]


def test_ground_outside_the_allowed_dose_is_mapped(tmp_path, export_features, render_report):
    job = {"growing": "fallow", "target_l_ha": 120, "allowed_l_ha": [80, 160]}
    tables = build_boom_tables(
        4, job=job, spray={"mode": "broadcast"}, nozzles={"flow_lpm": 0.72, "shortest_pulse_ms": 200}
    )
    record_job(SimulatedJob(Drive([(0, 2), (4, 2), (4.1, 4)], 8), tables), tmp_path / "job.mcap")
    spots, _ = export_features(tmp_path / "job.mcap", "--map", "dose")
    assert {spot["reason"] for spot in spots} == {"underdose"}
    assert sum_column(spots, "area_m2") == pytest.approx(2 * 4 * 3.95, rel=0.07)
    assert np.median([spot["l_ha"] for spot in spots]) == pytest.approx(60, rel=0.02)
    totals_by_id, page = render_report(tmp_path / "job.mcap")
    assert "Under the allowed dose" in page
    assert totals_by_id["dose"] == pytest.approx(10_000 * 8 * 4 * 0.012 / (2 * 23.9), rel=0.02)


def test_job_timestamps_use_gnss_time(tmp_path, export_features, render_report):
    simulated_job = SimulatedJob(Drive([(0, 2)], 3), build_boom_tables(4, **BROADCAST))
    fixes = [replace(fix, unix_s=1.95e9 + fix.measured_s) for fix in simulated_job._generate_fixes()]
    simulated_job.no_fix_s, simulated_job.events = (0, 99), [OperatorCommand(0, "start"), *fixes]
    record_job(simulated_job, tmp_path / "job.mcap")
    assert export_features(tmp_path / "job.mcap")[0][0]["time"].startswith("2031-10-17T10:40:00")
    assert "2031-10-17 10:40 UTC by GNSS time" in render_report(tmp_path / "job.mcap")[1]


def test_lost_section_strip_is_missed_and_its_fault_names_the_section(tmp_path, export_features, render_report):
    names = ["left", "centre", "right"]
    fault_events = [OperatorCommand(0, "start"), FaultChange(3, Fault.SECTION_LOST, True, detail="right")]
    outage = SectionOutage(7.9, "right", 3.0, 9.8, 1.0, 3.0, 19.6)
    for name, centre_m in (("left", -2), ("centre", 0)):
        table = {"sections": names, "section": name, "broker": "localhost", "username": "a", "password_file": "b"}
        simulated_job = SimulatedJob(
            Drive([(0, 2)], 8), build_boom_tables(4, 0.5, centre_m, boom=table, **BROADCAST), events=fault_events
        )
        record_job(simulated_job, tmp_path / f"{name}.mcap", extra_items=[outage])
    paths = tmp_path / "left.mcap", tmp_path / "centre.mcap"
    missed, stderr = export_features(*paths, "--map", "missed")
    assert sum_column(missed, "area_m2", reason="section_lost", section="right") == pytest.approx(19.6)
    assert "no recording of section right was given" in stderr
    totals_by_id, page = render_report(*paths)
    assert totals_by_id["missed"] == pytest.approx(19.6, abs=0.2)
    assert re.findall(r"A section does not answer<br><small>(.*?)<", page) == ["section right"]
