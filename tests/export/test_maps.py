"""Exports and the report, checked against simulated ground truth and with third-party readers."""

import csv
import json
import shutil
import subprocess
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pytest
import shapefile
import shapely
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.records_accuracy import BEHIND_AXLE_M, BEND, TRACTOR, compute_wetted_ground, measure_map_errors_m
from hil.bench.simulated_job import GEOD, SimulatedJob, build_boom_tables, write_area
from sprayerd.core.events import FaultChange, LiquidReading, OperatorCommand, Sections
from sprayerd.core.faults import Fault
from sprayerd.core.geofence.map_projection import MapProjection
from sprayerd.errors import SprayerError
from sprayerd.export import report_map, section_recording
from sprayerd.simulation.drive import Drive

SPECIAL_CHARACTERS = '=cmd|"<script>alert(1)</script>",\n%s'


@pytest.fixture
def export_features(sprayerd, tmp_path):
    def run_export(*arguments):
        sprayerd("export", *arguments, "--out", tmp_path / "map.geojson")
        return json.loads((tmp_path / "map.geojson").read_text())["features"]

    return run_export


def build_polygon(simulated_job, feature):
    points = simulated_job.to_field(*np.transpose(feature["geometry"]["coordinates"][0]))
    return shapely.Polygon(np.column_stack([points.real, points.imag]))


def get_column(features, name):
    return np.array([feature["properties"][name] for feature in features])


@given(st.floats(-80, 80), st.floats(-180, 180), st.floats(0, 360), st.floats(1, 20_000))
def test_projection_agrees_with_geodesics(latitude, longitude, bearing_deg, distance_m):
    destination = GEOD.fwd(longitude, latitude, bearing_deg, distance_m)[1::-1]
    projection = MapProjection(latitude, longitude)
    point = projection.to_metres(*destination)
    assert abs(point - distance_m * np.exp(1j * np.radians(bearing_deg))) < 1e-3 + 1e-5 * distance_m
    assert GEOD.inv(*map(float, projection.to_degrees(point)[::-1]), *destination[::-1])[2] < 1e-3


@pytest.mark.parametrize(
    "gnss_options",
    [
        {"fix_noise_m": 0.01},
        {"fix_interval_s": 1.0},
        {"measures_turn": True, "no_fix_s": (5, 12), "origin_deg": (0.00001, 179.99995), "bearing_deg": 170},
        {"origin_deg": (69.6, -18.9), "bearing_deg": 185},
    ],
    ids=["noisy", "1 Hz", "with an outage on the date line", "southward at high latitude"],
)
def test_spots_are_within_5_cm_on_a_curve(tmp_path, gnss_options):
    simulated_job = SimulatedJob(
        Drive([(0, 2), (9, 3.5)], 19, BEND, BEHIND_AXLE_M), build_boom_tables(**TRACTOR), **gnss_options
    )
    errors_m = measure_map_errors_m(simulated_job, tmp_path)
    assert len(errors_m) > 30 and errors_m.max() < 0.05


def test_spots_are_within_5_cm_after_stopping_and_reversing(tmp_path):
    speeds = [(0, 2), (3, 2), (4, 0), (6, 0), (7, -1.5), (9, -1.5), (11, 2)]
    simulated_job = SimulatedJob(
        Drive(speeds, 16, behind_axle_m=BEHIND_AXLE_M), build_boom_tables(**TRACTOR), fix_noise_m=0.01
    )
    assert measure_map_errors_m(simulated_job, tmp_path).max() < 0.05


def test_long_pulse_polygons_follow_curved_track(tmp_path, export_features, monkeypatch):
    monkeypatch.setattr(section_recording, "FEATURES_PER_BATCH", 7)
    simulated_job = SimulatedJob(
        Drive([(0, 3)], 19, BEND), build_boom_tables(4, 1.5, spray={"mode": "broadcast"}, nozzles={"flow_lpm": 2.7})
    )
    simulated_job.measures_turn = True
    simulated_job.run(tmp_path / "job.mcap")
    features = export_features(tmp_path / "job.mcap")
    exported_area = shapely.union_all([build_polygon(simulated_job, feature).buffer(0.002) for feature in features])
    assert exported_area.hausdorff_distance(compute_wetted_ground(simulated_job).buffer(0.002)) < 0.05
    # 2.7 L/min over 1.5 m at 3 m/s; the dose is higher on the inside of the curve.
    assert np.median(get_column(features, "l_ha")) == pytest.approx(100, rel=0.02)
    assert get_column(features, "l_ha").max() == pytest.approx(100 / (1 - 2.25 * np.radians(8) / 3), rel=0.02)


def test_litres_sum_to_the_controller_total(recorded_job, export_features):
    simulated_job, path = recorded_job
    features = export_features(path)
    assert len(features) == len(simulated_job.pulses)
    assert get_column(features, "litres").sum() == pytest.approx(simulated_job.totals.litres, rel=1e-3)
    assert all(shapely.geometry.shape(feature["geometry"]).exterior.is_ccw for feature in features)


def test_metered_pulses_merge_into_one_spot_with_applied_dose(tmp_path, export_features):
    job = {"growing": "fallow", "target_l_ha": 100, "allowed_l_ha": [70, 130]}
    nozzles = {"flow_lpm": 0.9, "open_ms": 6, "close_ms": 5}
    simulated_job = SimulatedJob(
        Drive([(0, 1)], 8),
        build_boom_tables(job=job, nozzles=nozzles, valves={"driver": "virtual"}),
        weeds_per_observation=8,
    )
    simulated_job.run(tmp_path / "job.mcap")
    features = export_features(tmp_path / "job.mcap")
    assert 0 < len(features) < len(simulated_job.pulses) / 1.5
    polygons_m2 = np.array([build_polygon(simulated_job, feature).area for feature in features])
    assert get_column(features, "l_ha") == pytest.approx(
        10_000 * get_column(features, "litres") / polygons_m2, rel=0.01
    )
    # A spot's last pulse may be truncated, which lowers its dose.
    assert (get_column(features, "l_ha").max(), np.median(get_column(features, "l_ha"))) == pytest.approx(
        (100, 100), rel=0.02
    )


def test_geojson_csv_and_shapefile_have_equal_features(recorded_job, tmp_path, sprayerd, export_features):
    features = export_features(recorded_job[1])
    for name in ("map.csv", "map.zip"):
        sprayerd("export", recorded_job[1], "--out", tmp_path / name)
    rows = list(csv.DictReader((tmp_path / "map.csv").open(encoding="utf-8")))
    with shapefile.Reader(tmp_path / "map.zip") as reader:
        for feature, row, shape in zip(features, rows, reader.shapeRecords(), strict=True):
            ring = np.array(feature["geometry"]["coordinates"][0])
            assert shape.record.as_dict() == feature["properties"]
            np.testing.assert_allclose(shape.shape.points, ring[::-1], rtol=0, atol=1e-8)
            np.testing.assert_allclose([float(row["longitude"]), float(row["latitude"])], ring[:4].mean(0), 0, 2e-8)
            assert (row["field"], float(row["l_ha"])) == ("Pré du 100% haut", feature["properties"]["l_ha"])


@pytest.mark.skipif(not shutil.which("ogrinfo"), reason="needs GDAL (gdal-bin)")
@pytest.mark.parametrize("suffix", ["geojson", "zip", "csv"])
@pytest.mark.parametrize("kind", ["applied", "density"])
def test_gdal_reads_the_export(recorded_job, tmp_path, sprayerd, kind, suffix):
    path = tmp_path / f"map.{suffix}"
    feature_count = sprayerd("export", recorded_job[1], "--map", kind, "--out", path).stdout.split()[1]
    source_arguments = {
        "zip": [f"/vsizip/{path}"],
        "csv": [path, "-oo", "X_POSSIBLE_NAMES=lon*", "-oo", "Y_POSSIBLE_NAMES=lat*"],
    }
    result = subprocess.run(
        ["ogrinfo", "-ro", "-al", *source_arguments.get(suffix, [path])], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert f"Feature Count: {feature_count}\n" in result.stdout and "Extent: (147.2" in result.stdout.replace(
        "147.1999", "147.2"
    )
    assert result.stdout.count("= Pré du 100% haut") == int(feature_count) > 20
    assert suffix == "csv" or ('"WGS 84"' in result.stdout and "Geometry: Polygon" in result.stdout)


def test_density_is_the_weed_cover_fraction(recorded_job, export_features):
    features = export_features(recorded_job[1], "--map", "density", "--cell-m", 3)
    assert build_polygon(recorded_job[0], features[0]).area == pytest.approx(9, rel=1e-3)
    mean_pct = np.average(get_column(features, "weed_pct"), weights=get_column(features, "samples"))
    assert mean_pct == pytest.approx(100 * 2 * 4 / (60 * 80), rel=0.2)
    weed_area = shapely.union_all(
        [build_polygon(recorded_job[0], feature) for feature in features if feature["properties"]["weed_pct"]]
    )
    assert all(
        weed_area.distance(build_polygon(recorded_job[0], spot)) < 1 for spot in export_features(recorded_job[1])
    )


def test_sections_merge_into_one_map(tmp_path, export_features):
    simulated_jobs, names = [], ["left", "right"]
    for name, centre_m in zip(names, (-1.5, 1.5), strict=True):
        table = {"sections": names, "section": name, "broker": "localhost", "username": "a", "password_file": "b"}
        simulated_jobs.append(
            SimulatedJob(Drive([(0, 3)], 5), build_boom_tables(6, 0.5, centre_m, boom=table), seed=len(name))
        )
        simulated_jobs[-1].run(tmp_path / f"{name}.mcap")
    features = export_features(*(tmp_path / f"{name}.mcap" for name in [*names, "left"]))
    assert Counter(get_column(features, "section")) == {
        name: len(job.pulses) for name, job in zip(names, simulated_jobs, strict=True)
    }
    for feature in features:
        assert (build_polygon(simulated_jobs[0], feature).centroid.y > 0) == (
            feature["properties"]["section"] == "right"
        )


def test_features_have_no_geometry_without_positions(tmp_path, sprayerd, export_features):
    simulated_job = SimulatedJob(Drive([(0, 3)], 4), build_boom_tables(), no_fix_s=(0, 99))
    simulated_job.run(tmp_path / "job.mcap")
    features = export_features(tmp_path / "job.mcap")
    assert {feature["geometry"] for feature in features} == {None}
    expected_m = sorted(simulated_job.compute_wetted_band(pulse).mean().real for pulse in simulated_job.pulses)
    assert sorted(get_column(features, "along_m")) == pytest.approx(expected_m, abs=0.005)
    for arguments in (["--out", tmp_path / "a.zip"], ["--out", tmp_path / "a.csv", "--map", "density"]):
        with pytest.raises(SprayerError, match="no GNSS track"):
            sprayerd("export", tmp_path / "job.mcap", *arguments)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.mcap", "map.geojson"]


@pytest.fixture(scope="module")
def faulted_job(tmp_path_factory):
    """The speed is 2 m/s, so the distance in metres is `2 * at_s`."""
    directory = tmp_path_factory.mktemp("faulted_job")
    events = [
        OperatorCommand(0, "start"),
        *(FaultChange(at_s, Fault.PRESSURE_LOW, on, detail=SPECIAL_CHARACTERS) for at_s, on in ((3, True), (5, False))),
        *(Sections(at_s, frozenset(off)) for at_s, off in ((6, {0, 1}), (8, ()))),
        OperatorCommand(9, "disarm"),
        OperatorCommand(10, "arm"),
    ]
    zones = {
        "no_spray": write_area(directory / "zone.json", [(40, 1.6), (44, 1.6), (44, 6), (40, 6)]),
        "margin_m": 0.05,
    }
    tables = build_boom_tables(gnss={"ahead_m": 0}, job={"name": SPECIAL_CHARACTERS, "growing": "fallow"}, zones=zones)
    simulated_job = SimulatedJob(Drive([(0, 2)], 24), tables, events=events, no_speed_s=(12, 15), measures_turn=True)
    simulated_job.run(directory / "job.mcap", classes={SPECIAL_CHARACTERS: "spray"})
    return simulated_job, directory / "job.mcap"


def test_missed_ground_has_the_expected_bounds_for_each_reason(faulted_job, export_features):
    features = export_features(faulted_job[1], "--map", "missed")
    expected = {
        "pressure_low": (6, -3, 10, 3),
        "section off": (12, -3, 16, -2),
        "disarmed": (18, -3, 20, 3),
        "speed_lost": (24.8, -3, 30, 3),
        "no-spray zone": (39.7, 1.5, 44, 3),
    }
    for reason, bounds in expected.items():
        polygons = [
            build_polygon(faulted_job[0], feature) for feature in features if feature["properties"]["reason"] == reason
        ]
        assert shapely.total_bounds(polygons) == pytest.approx(bounds, abs=0.3), reason


@pytest.mark.parametrize("duration_s", [0.2, 5.2])
def test_ground_whose_observations_a_fault_dropped_is_missed_once(tmp_path, export_features, duration_s):
    fault_events = [
        FaultChange(at_s, Fault.CAMERA_LOST, on, 0) for at_s, on in ((4.1, True), (4.1 + duration_s, False))
    ]
    simulated_job = SimulatedJob(
        Drive([(0, 2)], 13),
        build_boom_tables(camera={"ahead_m": 7}),
        events=[OperatorCommand(0, "start"), *fault_events],
        no_observation_s=(4.05, 4.1 + duration_s),
    )
    simulated_job.run(tmp_path / "job.mcap")
    features = export_features(tmp_path / "job.mcap", "--map", "missed")
    polygons = [
        build_polygon(simulated_job, feature)
        for feature in features
        if feature["properties"]["class"] in ("faulted", "unseen")
    ]
    # The first observation after the fault is exposed 0.2 s later, and its footprint starts 4.3 m ahead.
    end_m = 2 * (4.1 + duration_s + 0.2) + 4.3
    assert shapely.total_bounds(polygons) == pytest.approx((8.2, -3, end_m, 3), abs=0.25)
    assert sum(polygon.area for polygon in polygons) == pytest.approx(6 * (end_m - 8.2), abs=1.5)


def test_csv_escapes_formulas_in_names(faulted_job, tmp_path, sprayerd, export_features):
    sprayerd("export", faulted_job[1], "--out", tmp_path / "map.csv")
    rows = list(csv.DictReader((tmp_path / "map.csv").open(newline="")))
    assert {(row["field"], row["targets"]) for row in rows} == {("'" + SPECIAL_CHARACTERS,) * 2}
    assert set(get_column(export_features(faulted_job[1]), "field")) == {SPECIAL_CHARACTERS}


class ReportHtmlParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = Counter(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        assert not any("//" in value[:8] for name, value in attributes if name in ("src", "href"))

    def handle_data(self, data):
        self.text += data


def test_report_lists_totals_reasons_and_faults_and_escapes_names(faulted_job, tmp_path, sprayerd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert sprayerd("report", faulted_job[1].parent).stdout == "job.html\n"
    page = ReportHtmlParser(tmp_path / "job.html")
    assert page.tags["script"] == 1 and page.text.count(SPECIAL_CHARACTERS) == 4
    for expected_text in (
        f"in {len(faulted_job[0].pulses)} pulses",
        "Spray pressure is low",
        "Check the pump",
        "No-spray zone",
    ):
        assert expected_text in page.text
    monkeypatch.setattr(report_map, "MAX_VECTOR_SHAPE_COUNT", 2)
    sprayerd("report", faulted_job[1])
    assert ReportHtmlParser(tmp_path / "job.html").tags["image"] > page.tags["image"] == 0


@pytest.mark.parametrize(("litres", "label"), [(None, "L commanded"), (0.015, "L measured")])
def test_litres_are_labelled_measured_only_with_a_flow_meter(tmp_path, sprayerd, litres, label):
    readings = [LiquidReading(step / 2, step / 2 - 0.5, step / 2, litres, 0.001, np.nan, 3.0) for step in range(1, 6)]
    tables = build_boom_tables(4, 0.25, spray={"mode": "broadcast"}, nozzles={"flow_lpm": 0.4})
    simulated_job = SimulatedJob(Drive([(0, 2)], 3), tables, events=[OperatorCommand(0, "start"), *readings])
    total_l = simulated_job.run(tmp_path / "job.mcap").coverage.totals.litres
    assert f"{total_l:.2f} {label}" in sprayerd("replay", tmp_path / "job.mcap").stdout
    sprayerd("report", tmp_path / "job.mcap", "--out", tmp_path / "job.html")
    assert label.replace(" ", "") in ReportHtmlParser(tmp_path / "job.html").text
