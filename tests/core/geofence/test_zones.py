"""Geofence enforcement, and loading of zone files."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pyproj
import pytest
import shapefile
import shapely

from benchmarks.records_accuracy import build_zone_job, compute_wetted_ground
from hil.bench.simulated_job import SimulatedJob, build_boom_tables, build_ring, write_area
from sprayerd.config.zone_files.reader import load_zones
from sprayerd.config.zones import ZonesConfig
from sprayerd.core.events import OperatorCommand
from sprayerd.core.faults import Fault
from sprayerd.core.status import Status
from sprayerd.errors import SprayerError
from sprayerd.simulation.drive import Drive

BLOCK = [(12, 1.2), (16, 1.2), (16, 9), (12, 9)]
FIELD = [(-50, -2.2), (22, -2.2), (22, 50), (-50, 50)]


def run_broadcast_job(zones, duration_s=8, speed_mps=3, tables=None, **job_options):
    tables = {"gnss": {"ahead_m": 0}} | (tables or {})
    config_tables = build_boom_tables(spray={"mode": "broadcast"}, zones={"margin_m": 0.05} | zones, **tables)
    job = SimulatedJob(
        Drive([(0, speed_mps)], duration_s),
        config_tables,
        weeds_per_observation=0,
        **{"measures_turn": True} | job_options,
    )
    job.controller = job.run()
    return job


def load_zone_files(**files):
    return load_zones(ZonesConfig(**files), [])


@pytest.mark.parametrize("seed", range(100, 112))
def test_zone_is_not_sprayed_for_random_paths_lags_and_receivers(tmp_path, seed):
    job, zone = build_zone_job(seed, tmp_path)
    job.run()
    assert 0 < compute_wetted_ground(job).distance(zone) < 1.5


def test_only_the_nozzles_over_a_zone_or_the_boundary_close(tmp_path):
    files = {"no_spray": write_area(tmp_path / "a.json", BLOCK), "boundary": write_area(tmp_path / "b.json", FIELD)}
    job = run_broadcast_job(files)
    wetted_ground, allowed = compute_wetted_ground(job), shapely.Polygon(FIELD) - shapely.Polygon(BLOCK)
    assert allowed.contains(wetted_ground)
    assert wetted_ground.buffer(0.001).contains(allowed.buffer(-0.6, join_style="mitre") & shapely.box(6, -3, 30, 3))
    assert {pulse.nozzle for pulse in job.pulses} == set(range(3, 13))
    assert Status.from_controller(job.controller).zoned_nozzles == list(range(1, 13))
    assert job.controller.faults.is_active(Fault.IN_NO_SPRAY_ZONE)


@pytest.mark.parametrize(
    ("zones", "tables", "clearance_m"),
    [
        ({"margin_m": 1.5}, {}, (1.5, 1.5)),
        ({"buffer_m": 2}, {}, (2, 2)),
        ({}, {"gnss": {"ahead_m": 4, "right_m": -1}}, (0, 0)),
        ({}, {"valves": {"driver": "lcus", "port": "none"}}, (0.8, 0)),
    ],
    ids=["margin", "buffer", "antenna", "slow driver"],
)
def test_clearance_before_and_after_zone(tmp_path, zones, tables, clearance_m):
    zone_path = write_area(tmp_path / "zone.json", [(12, -9), (14, -9), (14, 9), (12, 9)])
    job = run_broadcast_job({"no_spray": zone_path} | zones, tables=tables)
    entry_band, exit_band = (job.compute_wetted_band(pulse) for pulse in job.pulses if pulse.nozzle == 6)
    assert 0 < 12 - entry_band.real.max() - clearance_m[0] < 0.7
    assert 0 < exit_band.real.min() - 14 - clearance_m[1] < 0.3


@pytest.mark.parametrize("timeout_s", [0.5, 1.5])
def test_valves_close_on_position_loss_and_reopen_on_recovery(tmp_path, timeout_s):
    zone_path = write_area(tmp_path / "zone.json", [(90, 0), (99, 0), (99, 9)])
    job = run_broadcast_job({"no_spray": zone_path, "timeout_s": timeout_s}, 6, no_fix_s=(2, 5))
    first_pulse, second_pulse = (pulse for pulse in job.pulses if pulse.nozzle == 12)
    assert first_pulse.off_s == pytest.approx(1.9 + timeout_s, abs=0.05)
    assert second_pulse.on_s == pytest.approx(5, abs=0.05)


@pytest.mark.parametrize("frozen_from_s", [2, 3.5, 3.8])
def test_frozen_receiver_counts_as_position_lost(tmp_path, frozen_from_s):
    job = run_broadcast_job({"no_spray": write_area(tmp_path / "zone.json", BLOCK)}, 6, frozen_from_s=frozen_from_s)
    assert job.controller.faults.is_active(Fault.POSITION_LOST)
    assert max(pulse.off_s for pulse in job.pulses) < frozen_from_s + 0.7
    assert compute_wetted_ground(job).distance(shapely.Polygon(BLOCK)) > 0


def test_no_valve_opens_before_first_fix_including_priming(tmp_path):
    commands = [OperatorCommand(0, "start"), OperatorCommand(0.5, "prime", seconds=1)]
    zones = {"no_spray": write_area(tmp_path / "zone.json", BLOCK)}
    job = run_broadcast_job(zones, 2, 0, no_fix_s=(0, 9), events=commands)
    assert job.pulses == [] and job.controller.faults.is_active(Fault.POSITION_LOST)
    assert len(run_broadcast_job(zones, 2, 0, events=commands).pulses) == 12


def test_unknown_heading_blocks_nozzles_within_range_of_zone(tmp_path):
    zone_path = write_area(tmp_path / "zone.json", [(-9, -9), (-2, -9), (-2, 9), (-9, 9)])
    assert {pulse.nozzle for pulse in run_broadcast_job({"no_spray": zone_path}, 1, 0.3).pulses} >= {5, 6, 7, 8}
    assert not {pulse.nozzle for pulse in run_broadcast_job({"no_spray": zone_path}, 1, 0.3).pulses} & {1, 12}


def test_distant_zone_file_blocks_all_nozzles(tmp_path):
    distant_polygon = {"type": "Polygon", "coordinates": [[[5, 52], [5.1, 52], [5, 52.1], [5, 52]]]}
    (tmp_path / "zone.json").write_text(json.dumps(distant_polygon))
    assert run_broadcast_job({"no_spray": str(tmp_path / "zone.json")}, 2).pulses == []


@pytest.mark.parametrize(
    ("key", "geometry", "dry_area"),
    [
        ("no_spray", {"type": "Point", "coordinates": build_ring([(12, 0)])[0]}, shapely.Point(12, 0).buffer(1)),
        (
            "no_spray",
            {"type": "LineString", "coordinates": build_ring([(9, -9), (15, 9)])[:2]},
            shapely.box(11.5, -1, 12.5, 1),
        ),
        (
            "boundary",
            {"type": "Polygon", "coordinates": [build_ring(FIELD), build_ring(BLOCK)]},
            shapely.Polygon(BLOCK),
        ),
        (
            "no_spray",
            {"type": "Polygon", "coordinates": [build_ring([(10, -9), (14, 9), (10, 9), (14, -9)])]},
            shapely.box(11.9, -3, 12.1, 3),
        ),
    ],
    ids=["well", "ditch", "hole", "self-intersecting"],
)
def test_points_lines_holes_and_self_intersecting_rings_are_excluded(tmp_path, key, geometry, dry_area):
    (tmp_path / "zone.json").write_text(json.dumps(geometry))
    wetted_ground = compute_wetted_ground(run_broadcast_job({key: str(tmp_path / "zone.json"), "buffer_m": 1}, 6))
    assert 0 < wetted_ground.distance(dry_area) < 1.5


def write_shapefile(stem, epsg):
    x, y = pyproj.Transformer.from_crs(4326, epsg, always_xy=True).transform(*np.transpose(build_ring(BLOCK)))
    with shapefile.Writer(stem) as writer:
        writer.field("name", "C")
        writer.poly([np.column_stack([x, y]).tolist()])
        writer.record("pond")
    stem.with_suffix(".prj").write_text(pyproj.CRS.from_epsg(epsg).to_wkt("WKT1_ESRI"))
    return stem.with_suffix(".shp")


def test_all_file_formats_load_the_same_zone(tmp_path):
    ring = build_ring(BLOCK)
    paths = [write_shapefile(tmp_path / "degrees", 4326), write_shapefile(tmp_path / "utm", 32755), tmp_path / "a.ZIP"]
    with zipfile.ZipFile(paths[-1], "w") as archive:
        for part in tmp_path.glob("utm.*"):
            archive.write(part, f"export/{part.name.upper()}")
        archive.writestr("__MACOSX/export/._UTM.SHP", "junk")
    mercator = np.column_stack(pyproj.Transformer.from_crs(4326, 3857, always_xy=True).transform(*np.transpose(ring)))
    documents = [
        {"type": "MultiPolygon", "coordinates": [[[[*point, 310.5] for point in ring]]]},
        {"type": "LineString", "coordinates": ring},
        {"features": [{"geometry": None}, {"geometry": {"type": "Polygon", "coordinates": [ring]}}]},
        {"type": "Polygon", "coordinates": [mercator.tolist()], "crs": {"properties": {"name": "EPSG:3857"}}},
    ]
    for index, document in enumerate(documents):
        paths.append(tmp_path / f"{index}.geojson")
        paths[-1].write_text(json.dumps(document, indent=1).replace("\n", "\r\n"), "utf-8-sig")
    shapes = load_zone_files(boundary=paths).boundaries
    assert len(shapes) == len(paths)
    for shape in shapes:
        assert shapely.Polygon(shape.outline).hausdorff_distance(shapely.Polygon(ring)) < 1e-8


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not GeoJSON"),
        ("[" * 100_000, "not GeoJSON"),
        ('{"type": "FeatureCollection", "features": []}', "no shapes"),
        ('{"type": "Topology"}', "not a GeoJSON feature"),
        ('{"type": "Point", "coordinates": [5, 52]}', "set zones.buffer_m"),
        ('{"type": "Polygon", "coordinates": [[[5, 52], [6, 52], [5, 52]]]}', "fewer than three"),
        ('{"type": "Polygon", "coordinates": [[[-33, 147], [-33, 148], [-34, 147]]]}', "longitude then latitude"),
        ('{"type": "Polygon", "coordinates": [[[5, 52], [6, NaN], [5, 53]]]}', "longitude then latitude"),
        ('{"type": "Point", "coordinates": [5, 52], "crs": {"properties": {"name": "x"}}}', "not known"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_file_is_rejected_with_cause(tmp_path, text, cause):
    (tmp_path / "zone.json").write_text(text)
    with pytest.raises(SprayerError, match=f"zones.no_spray: cannot use .*zone.json.*{cause}"):
        load_zone_files(no_spray=tmp_path / "zone.json")


def test_incomplete_shapefile_is_rejected(tmp_path):
    path = write_shapefile(tmp_path / "utm", 32755)
    path.with_suffix(".prj").unlink()
    with pytest.raises(SprayerError, match=r"add its \.prj"):
        load_zone_files(no_spray=path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(SprayerError, match="truncated"):
        load_zone_files(no_spray=path)
    with pytest.raises(SprayerError, match="no such file"):
        load_zone_files(boundary=Path("nowhere.shp"))
