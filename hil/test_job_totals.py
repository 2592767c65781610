"""A live job through a U-turn, a camera fault and a kill: every interface reports the ground-truth totals.

The ground truth comes from the simulated drive, the relay board's own log and the test's clock, by polygon arithmetic.
"""

import csv
import json
import re
import subprocess
import time
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import shapefile
import shapely
from prometheus_client.parser import text_string_to_metric_families

from hil.bench import u_turn
from hil.bench.cab import CabHarness, wait_until
from hil.bench.fork_server import run_sprayerd
from hil.bench.relays import LcusBoard
from hil.bench.simulated_job import SimulatedJob, build_boom_tables
from hil.bench.sprayer import LAGS_MS
from sprayerd.pipeline.pulses import pair_edges

FLOW_LPM, TANK_L, CAMERA_TIMEOUT_S = 0.6, 50.0, 0.3
CAMERA_HUNG_S, RECOVERY_S, KILL_S, REARM_S = 15.0, 21.0, 24.0, 34.0
LANDING_LAG_S = (LAGS_MS["open_ms"] + LAGS_MS["flight_ms"]) / 1000
AREA_KEYS = "covered_m2", "sprayed_m2", "clean_m2", "missed_m2", "unseen_m2", "faulted_m2"


class UTurnHarness(CabHarness):
    program = ("-m", "hil.bench.u_turn")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    directory = tmp_path_factory.mktemp("job")
    with LcusBoard(directory, 8) as relays, closing(u_turn.UTurnReceiver(directory)) as receiver:
        del relays.table["alarm_channel"]
        nozzles = {"right_m": u_turn.NOZZLES_RIGHT_M, "width_m": u_turn.BAND_WIDTH_M, "flow_lpm": FLOW_LPM, **LAGS_MS}
        tables = {
            "camera": u_turn.CAMERA | {"timeout_s": CAMERA_TIMEOUT_S, "follow_height": False},
            "nozzles": nozzles,
            "speed": receiver.table,
            "job": {"growing": "fallow", "tank_l": TANK_L},
        }
        with UTurnHarness(directory, relays, **tables) as sprayer:
            return drive_job(sprayer, receiver)


def drive_job(sprayer, receiver):
    sprayer.start()
    wait_until(lambda: sprayer.send_command("status")["totals"]["looks"], "the first observation")
    sprayer.send_command("set", sensitivity="high")
    sprayer.send_command("refill")
    sprayer.send_command("arm")
    start_s = time.monotonic() + 0.2
    sprayer.set_file("start_s", str(start_s))

    def run_at(job_s, action):
        time.sleep(max(0.0, start_s + job_s - time.monotonic()))
        action()
        return time.monotonic() - start_s

    hung_s = run_at(CAMERA_HUNG_S, lambda: sprayer.set_camera("hung"))
    recovery_s = run_at(RECOVERY_S, lambda: sprayer.set_camera("normal"))
    kill_s = run_at(KILL_S, sprayer.process.kill)
    sprayer.process.wait()
    sprayer.start()
    restarted_status = sprayer.send_command("status")
    armed_s = run_at(REARM_S, lambda: sprayer.send_command("arm"))
    run_at(u_turn.DURATION_S + 1, sprayer.wait_for_page)
    status = json.loads(subprocess.check_output(sprayer._build_argv(["status"], ["--json"]), env=sprayer.environment))
    view, metrics = sprayer.get_view(), sprayer.request("/metrics").body.decode()
    sprayer.stop()
    open_times_s = {}
    pulses = [(nozzle - 1, *times_s) for nozzle, *times_s in pair_edges(sprayer.valves.changes, open_times_s, start_s)]
    assert not open_times_s
    outages_s = {"camera_lost": (hung_s + CAMERA_TIMEOUT_S, recovery_s), "restarted": (kill_s, armed_s)}
    return SimpleNamespace(
        directory=sprayer.directory,
        environment=sprayer.environment,
        start_unix_s=u_turn.GNSS_START.timestamp() + start_s - receiver.first_fix_s,
        restarted_status=restarted_status,
        status=status,
        view=view,
        metrics=metrics,
        truth=compute_truth(pulses, outages_s),
    )


def sweep_bands(nozzles, start_s, end_s):
    """Return the ground under the bands of `nozzles` from `start_s` to `end_s`."""
    times_s, polygons = np.linspace(start_s, end_s, 2 + int(20 * (end_s - start_s))), []
    for nozzle in nozzles:
        left, right = (
            np.column_stack(
                u_turn.DRIVE.to_field_frame(times_s, 0, u_turn.NOZZLES_RIGHT_M[nozzle] + side * u_turn.BAND_WIDTH_M)
            )
            for side in (-0.5, 0.5)
        )
        polygons.append(shapely.make_valid(shapely.Polygon([*left, *right[::-1]])))
    return shapely.union_all(polygons)


def compute_truth(pulses, outages_s):
    open_s, close_s, flight_s = (LAGS_MS[key] / 1000 for key in ("open_ms", "close_ms", "flight_ms"))
    sprayed = shapely.union_all(
        [sweep_bands([valve], on_s + open_s + flight_s, off_s + close_s + flight_s) for valve, on_s, off_s in pulses]
    )
    outages = {reason: np.add(times_s, LANDING_LAG_S) for reason, times_s in outages_s.items()}
    reasons = {
        "camera_lost": sweep_bands(range(7), *outages["camera_lost"]),
        "restarted": sweep_bands(range(8), *outages["restarted"]),
    }
    reasons["no camera"] = sweep_bands([7], 0, u_turn.DURATION_S) - reasons["restarted"]
    covered_m2 = sweep_bands(range(8), 0, u_turn.DURATION_S).area
    lead_in_m = u_turn.CAMERA["ahead_m"] - u_turn.CAMERA["height_m"] * np.tan(np.radians(77.32 / 2)) * 240 / 320
    missed_m2 = sum(item.area for item in reasons.values()) + lead_in_m * (1.5 + u_turn.BAND_WIDTH_M)
    clean_m2 = covered_m2 - missed_m2 - sprayed.area
    return {
        "covered_m2": covered_m2,
        "sprayed_m2": sprayed.area,
        "clean_m2": clean_m2,
        "missed_m2": missed_m2,
        "unseen_m2": reasons["no camera"].area,
        "faulted_m2": reasons["camera_lost"].area + reasons["restarted"].area,
        "litres": sum(off_s + close_s - on_s - open_s for _, on_s, off_s in pulses) * FLOW_LPM / 60,
        "saved_pct": 100 * clean_m2 / covered_m2,
        "reasons": reasons,
        "sprayed": sprayed,
    }


def run_command(job, *arguments):
    result = run_sprayerd(*arguments, env=job.environment)
    assert result.returncode == 0, result.stderr
    return result


def export_rows(job, kind, suffix):
    path = job.directory / f"{kind}.{suffix}"
    run_command(job, "export", "--map", kind, "--out", path)
    if suffix == "csv":
        return list(csv.DictReader(path.read_text().splitlines()))
    if suffix == "zip":
        with shapefile.Reader(path) as reader:
            return [record.as_dict() for record in reader.records()]
    return [item["properties"] | item["geometry"] for item in json.loads(path.read_text())["features"]]


def assert_totals_match(job, actual):
    """Each value of `actual` must be within 2% of the ground truth and of the status."""
    status = job.status["totals"] | {"saved_pct": job.status["saved_pct"]}
    assert actual == pytest.approx({key: job.truth[key] for key in actual}, rel=0.02)
    assert actual == pytest.approx({key: status[key] for key in actual}, rel=0.02)


def test_status_matches_ground_truth(job):
    totals = job.status["totals"]
    assert_totals_match(
        job, {key: totals[key] for key in (*AREA_KEYS, "litres")} | {"saved_pct": job.status["saved_pct"]}
    )
    assert job.status["tank_left_l"] == pytest.approx(TANK_L - job.truth["litres"], abs=0.02 * job.truth["litres"])
    assert totals["unmeasured_s"] < 0.5


def test_the_restart_raises_an_alarm_and_keeps_the_settings(job):
    status = job.restarted_status
    assert (status["armed"], status["alarm"], status["sensitivity"]) == (False, True, "high")
    assert "restarted" in {fault["code"] for fault in status["faults"]}
    assert "restarted" not in {fault["code"] for fault in job.status["faults"]}


def test_metrics_match_ground_truth(job):
    values = {
        item.name: item.value for family in text_string_to_metric_families(job.metrics) for item in family.samples
    }
    actual = {key: values[f"sprayerd_{key.removesuffix('_m2')}_square_meters_total"] for key in AREA_KEYS}
    actual |= {"litres": values["sprayerd_commanded_liters_total"], "saved_pct": 100 * values["sprayerd_saved_ratio"]}
    assert_totals_match(job, actual)


def test_cab_view_matches_ground_truth(job):
    view = job.view
    actual = {f"{row['class']}_m2": row["area_m2"] for row in view["missed"] if row["class"] in ("unseen", "faulted")}
    assert len(actual) == 2
    actual |= {"covered_m2": 10_000 * view["covered_ha"], "missed_m2": view["missed_m2"]}
    assert_totals_match(job, actual | {"litres": view["commanded_l"], "saved_pct": view["saved_pct"]})


def test_report_matches_ground_truth_and_marks_the_job_unfinished(job):
    notes = run_command(job, "report", "--out", job.directory / "job.html").stderr
    page = (job.directory / "job.html").read_text()
    tiles = {name: float(value) for name, value in re.findall(r'<div id="(\w+)"><b>([\d.]+)', page)}
    actual = {f"{name}_m2": tiles[name] for name in ("covered", "sprayed", "missed")}
    assert_totals_match(job, actual | {"litres": tiles["litres"], "saved_pct": tiles["saved"]})
    rows = dict(re.findall(r'data-reason="([^"]+)".*?class="number">([\d.]+)', page, re.DOTALL))
    expected = {reason: polygon.area for reason, polygon in job.truth["reasons"].items()}
    assert {reason: float(rows[reason]) for reason in expected} == pytest.approx(expected, rel=0.02)
    assert notes.count("is unfinished") == page.count("is unfinished") == 1
    assert "2031-05-17 23:59 UTC by GNSS time" in page


@pytest.mark.parametrize("suffix", ["geojson", "csv", "zip"])
def test_exports_match_ground_truth(job, suffix):
    spots, actual = export_rows(job, "applied", suffix), Counter()
    for spot in spots:
        actual.update(sprayed_m2=float(spot["area_m2"]), litres=float(spot["litres"]))
        assert float(spot["l_ha"]) == pytest.approx(10_000 * float(spot["litres"]) / float(spot["area_m2"]), rel=0.02)
    for row in export_rows(job, "missed", suffix):
        if row["class"] in ("unseen", "faulted"):
            actual[f"{row['class']}_m2"] += float(row["area_m2"])
    assert len(actual) == 4
    assert_totals_match(job, dict(actual))


def test_map_geometry_matches_ground_truth_and_uses_gnss_time(job):
    simulated_job = SimulatedJob(u_turn.DRIVE, build_boom_tables(), bearing_deg=u_turn.BEARING_DEG)

    def to_polygon(row):
        points = simulated_job.to_field(*np.transpose(row["coordinates"][0]))
        return shapely.make_valid(shapely.Polygon(np.column_stack([points.real, points.imag])))

    spots, missed = export_rows(job, "applied", "geojson"), export_rows(job, "missed", "geojson")
    assert shapely.union_all(list(map(to_polygon, spots))).hausdorff_distance(job.truth["sprayed"]) < 0.2
    for reason, expected in job.truth["reasons"].items():
        exported = shapely.union_all([to_polygon(row) for row in missed if row["reason"] == reason])
        assert exported.symmetric_difference(expected).area < 0.15 * expected.area, reason
    first_spot_unix_s = np.datetime64(min(spot["time"] for spot in spots).rstrip("Z"), "ms").astype(float) / 1000
    assert first_spot_unix_s - job.start_unix_s == pytest.approx(u_turn.WEEDS[0][0], abs=0.3)
