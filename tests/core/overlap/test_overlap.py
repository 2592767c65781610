"""The overlap shut-off, against the simulated drive's own geometry."""

from dataclasses import replace

import numpy as np
import pytest

from hil.bench.overlap import build_overlap_job, count_doses, generate_random_points
from hil.bench.simulated_job import SimulatedJob
from sprayerd.core.events import FaultChange, OperatorCommand
from sprayerd.core.faults import Fault
from sprayerd.core.overlap.swath import QUALITY_BITS, GroundClass, Patch, Swath, to_longitude_latitude
from sprayerd.core.overlap.tile_raster import MAX_UNCOMPRESSED_TILE_COUNT, TileRaster
from sprayerd.pipeline.observer import Observer
from sprayerd.pipeline.pulses import PulseObserver
from sprayerd.recording.reader import RecordingReader
from sprayerd.replay.recording_replay import RecordingReplay
from sprayerd.simulation.drive import Drive

START = OperatorCommand(0.0, "start")
OVERLAP_POINTS, FIELD_POINTS = generate_random_points((5, 15), (1, 3)), generate_random_points((1, 19), (-2.9, 6.9))


def test_an_overlap_is_dosed_once_and_the_replay_is_exact(tmp_path):
    job = build_overlap_job(fix_noise_m=0.014)
    totals = job.run(tmp_path / "job.mcap").coverage.totals
    assert count_doses(job, FIELD_POINTS).min() == 1
    assert np.mean(count_doses(job, OVERLAP_POINTS) > 1) < 0.2
    assert 25 < totals.overlap_m2 < 50
    recording, pulses = RecordingReader(tmp_path / "job.mcap"), []
    RecordingReplay(recording, recording.job.rig).run([PulseObserver(pulses.append)])
    assert pulses == job.pulses


@pytest.mark.parametrize(
    "options",
    [
        {"events": (START, OperatorCommand(0.0, "set", overlap_shutoff=False))},
        {"fix_noise_m": 0.5},
        {"no_fix_s": (7.0, 99.0)},
        {"frozen_from_s": 7.0},
        {
            "tables": {"job": {"growing": "fallow", "tank_l": 100}, "nozzles": {"flow_lpm": 1.0}},
            "events": (START, OperatorCommand(0.0, "refill", litres=0.0), OperatorCommand(8.0, "refill")),
        },
    ],
    ids=["switched off", "poor fixes", "no fixes", "frozen fixes", "empty tank"],
)
def test_nozzles_stay_open_without_a_certain_position_and_dose(options):
    job = build_overlap_job(**options)
    job.run()
    assert count_doses(job, FIELD_POINTS).min() == 1
    assert np.mean(count_doses(job, OVERLAP_POINTS) > 1) > 0.95


def test_a_position_of_unknown_accuracy_closes_no_nozzle_in_a_narrow_overlap():
    template = build_overlap_job()
    assert SimulatedJob(template.drive, template.values, measures_turn=True).run().coverage.totals.overlap_m2 == 0


def test_a_broadcast_doses_ground_that_spot_mode_classified_as_clean():
    events = START, OperatorCommand(8.0, "set", mode="broadcast")
    job = build_overlap_job(tables={"spray": {"mode": "spot"}}, events=events, weeds_per_observation=0)
    assert job.run().coverage.totals.clean_m2 > 80
    assert count_doses(job, generate_random_points((5, 15), (1.1, 3))).min() == 1


def test_the_configured_jobs_coverage_expires_after_the_retention_time():
    job = build_overlap_job(events=(START, OperatorCommand(7.0, "disarm"), OperatorCommand(9.0, "arm")))
    assert 0 < job.rig.rules.overlap_retention_s < 8 * 3600
    job.rig = replace(job.rig, rules=replace(job.rig.rules, overlap_retention_s=1.0))
    assert job.run().coverage.totals.overlap_m2 == 0


def test_an_inaccurate_fix_over_dosed_ground_samples_a_bounded_window(monkeypatch):
    def sample_bounded(raster, points):
        assert np.ptp(points.real) < 1000
        return sample(raster, points)

    sample, job = TileRaster.sample, build_overlap_job()
    monkeypatch.setattr(TileRaster, "sample", sample_bounded)
    fixes = [replace(fix, accuracy_m=500.0) if fix.at_s > 12 else fix for fix in job._generate_fixes()]
    monkeypatch.setattr(job, "_generate_fixes", lambda: iter(fixes))
    assert job.run().coverage.totals.overlap_m2 > 5


def test_a_turn_with_no_fix_and_no_yaw_rate_marks_no_other_ground_as_dosed():
    class SwathCollector(Observer):
        def on_step(self, event, controller):
            centres_px.extend(np.mean(swath.corners, axis=0) for swath in controller.overlap.swaths if swath.quality)

    job, centres_px = build_overlap_job(no_fix_s=(2.0, 8.0), measures_turn=False), []
    job.drive = Drive([(0, 3.0)], 11.0, [(5.95, 0), (6.05, 90), (6.95, 90), (7.05, 0)])
    job.run_with_observers([SwathCollector()])
    centres = job.to_field(*np.transpose([to_longitude_latitude(*centre_px) for centre_px in centres_px]))
    ahead_m, right_m = job.drive.to_field_frame(np.arange(0, 11, 0.05), 0.0, 0.0)
    assert len(centres) > 15 and np.abs(centres[:, None] - ahead_m - 1j * right_m).min(axis=1).max() < 0.5


def test_ground_that_was_missed_is_sprayed_on_the_return():
    faults = [FaultChange(at_s, Fault.MODEL_HUNG, active) for at_s, active in ((3.0, True), (3.05, False))]
    job = build_overlap_job(fix_noise_m=0.014, events=(START, *faults))
    totals = job.run().coverage.totals
    assert totals.faulted_m2 > 0.3 and totals.overlap_m2 > 20
    assert count_doses(job, generate_random_points((8, 11), (1, 3))).min() == 1


@pytest.mark.parametrize("seed", range(5))
def test_a_swath_paints_every_pixel_and_keeps_a_small_missed_patch(seed):
    rng, raster = np.random.default_rng(seed), TileRaster()
    origin, forward = complex(*rng.uniform(1e8, 2e8, 2)), np.exp(1j * rng.uniform(0, 7))
    corners = [origin + forward * complex(ahead_px, right_px) for ahead_px in (0, 40) for right_px in (0, 600)]
    missed = Patch(GroundClass.MISSED, 0.5, 0.5001, 0.5, 0.501)
    raster.paint(*Swath(tuple((corner.real, corner.imag) for corner in corners), 9, (missed,)).rasterize())
    for index in range(MAX_UNCOMPRESSED_TILE_COUNT):  # evicts the swath's tiles
        raster.paint(np.array([256.0 * index + 0j]), np.ones(1, np.uint8))
    assert (
        raster.sample(origin + forward * generate_random_points((1, 39), (1, 599))).min()
        >= GroundClass.MISSED << QUALITY_BITS
    )
    assert raster.sample(np.array([origin + forward * (20 + 300j)])) >> QUALITY_BITS == GroundClass.MISSED
