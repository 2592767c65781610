"""Excluded ground is not sprayed, for any file layout, antenna offset and fix accuracy."""

import json
from dataclasses import replace

import numpy as np
import pytest
import shapefile
import shapely

from benchmarks.records_accuracy import compute_wetted_ground
from hil.bench.simulated_job import SimulatedJob, build_boom_tables, build_ring, write_area
from sprayerd.config.rig import build_rig
from sprayerd.config.zone_files.reader import load_zones
from sprayerd.config.zones import GnssConfig, ZonesConfig
from sprayerd.core.faults import Fault
from sprayerd.core.geofence.allowed_ground import build_allowed_ground, build_projection
from sprayerd.errors import SprayerError
from sprayerd.simulation.drive import Drive


def build_box(x0, y0, x1, y1):
    return build_ring([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])  # clockwise


FIELD, POND, ISLAND = build_box(0, 0, 100, 100), build_box(20, 20, 40, 40), build_box(25, 25, 30, 30)
OTHER_POND, EDGE_POND = build_box(60, 60, 70, 70), build_box(95, 0, 105, 10)


def build_feature(*rings, **properties):
    return {"type": "Feature", "properties": properties, "geometry": {"type": "Polygon", "coordinates": rings}}


def write_files(directory, key, files):
    """Each file is a list of GeoJSON features, or a tuple of the rings of one shapefile record."""
    paths = []
    for index, content in enumerate(files):
        paths.append(directory / f"{key}{index}.{'shp' if isinstance(content, tuple) else 'geojson'}")
        if isinstance(content, tuple):
            with shapefile.Writer(paths[-1]) as writer:
                writer.field("name", "C")
                writer.poly([list(ring) for ring in content])
                writer.record("")
        else:
            paths[-1].write_text(json.dumps({"type": "FeatureCollection", "features": content}))
    return paths


def load_allowed_ground(directory, buffer_m=0, **files):
    paths = {key: write_files(directory, key, contents) for key, contents in files.items()}
    zones = load_zones(ZonesConfig(buffer_m=buffer_m, **paths), [])
    return build_allowed_ground(zones, build_projection(zones)), build_projection(zones)


def swap_axes(ring):
    return [point[::-1] for point in ring]


@pytest.mark.parametrize(
    ("files", "excluded_m2"),
    [
        ([[build_feature(FIELD), build_feature(POND)]], 400),
        ([[build_feature(POND[::-1]), build_feature(FIELD)]], 400),
        ([[build_feature(POND, FIELD)]], 400),
        ([[{"type": "MultiPolygon", "coordinates": [[FIELD], [POND], [OTHER_POND]]}]], 500),
        ([[build_feature(FIELD), {"type": "LineString", "coordinates": POND}]], 400),
        ([[build_feature(FIELD)], [build_feature(POND)]], 400),
        ([[build_feature(FIELD), build_feature(POND), build_feature(POND[::-1]), build_feature(FIELD)]], 400),
        ([[build_feature(FIELD, POND)], [build_feature(FIELD)]], 400),
        ([[build_feature(FIELD, POND), build_feature(POND)]], 400),
        ([[build_feature(POND), build_feature(FIELD, POND), build_feature(POND)]], 400),
        ([[build_feature(FIELD, POND), build_feature(ISLAND, role="obstacle")]], 400),
        ([[build_feature(FIELD), build_feature(build_box(99.9, 0, 120, 20))]], -400),
        ([[build_feature(FIELD), build_feature(POND), build_feature(ISLAND)]], 400),
        ([[build_feature(FIELD), build_feature(POND, ISLAND)]], 400),
        ([[build_feature(FIELD), build_feature(EDGE_POND, Type="No Spray")]], 50),
        ([[build_feature(FIELD), build_feature(build_box(100, 0, 120, 20), name="No spray pond")]], 0),
        ([[build_feature(FIELD, EDGE_POND)]], 50),
        ([[build_feature(FIELD), build_feature(build_box(99, 0, 200, 100))]], -10_000),
        ([(FIELD, POND)], 400),
        ([(POND[::-1], FIELD[::-1], OTHER_POND)], 500),
    ],
)
def test_an_area_inside_a_boundary_is_excluded(tmp_path, files, excluded_m2):
    assert load_allowed_ground(tmp_path, boundary=files)[0].area == pytest.approx(10_000 - excluded_m2, abs=0.1)


@pytest.mark.parametrize(
    ("content", "excluded_m2"),
    [
        ((POND, OTHER_POND[::-1]), 500),
        ((POND[::-1], OTHER_POND), 500),
        ((POND, ISLAND), 400),
        ((POND, ISLAND[::-1]), 375),
        ([build_feature(POND, OTHER_POND)], 500),
        ([build_feature(ISLAND, POND)], 400),
        ([build_feature(POND, POND)], 400),
        ([build_feature(POND, ISLAND)], 375),
    ],
)
def test_no_spray_ring_is_excluded_for_any_winding_and_order(tmp_path, content, excluded_m2):
    allowed, _ = load_allowed_ground(tmp_path, boundary=[[build_feature(FIELD)]], no_spray=[content])
    assert allowed.area == pytest.approx(10_000 - excluded_m2, abs=0.1)


@pytest.mark.parametrize(
    "files",
    [
        [[build_feature(FIELD, POND), build_feature(ISLAND)]],
        [[build_feature(ISLAND)], [build_feature(FIELD, POND)]],
        [[{"type": "MultiPolygon", "coordinates": [[FIELD, POND], [ISLAND]]}]],
        [(FIELD, POND[::-1], ISLAND)],
    ],
)
def test_area_inside_hole_is_rejected(tmp_path, files):
    with pytest.raises(SprayerError, match=r"boundary0.*inside the hole"):
        load_allowed_ground(tmp_path, boundary=files)


@pytest.mark.parametrize(
    "ring",
    [EDGE_POND, build_box(99, 20, 119, 40), build_box(10, 10, 90, 90)],
    ids=["across the edge", "5% overlap", "headland"],
)
def test_ambiguous_boundary_is_rejected(tmp_path, ring):
    with pytest.raises(SprayerError, match=r"boundary0.*may be a field or an exclusion"):
        load_allowed_ground(tmp_path, boundary=[[build_feature(FIELD), build_feature(ring)]])


@pytest.mark.parametrize(("longitude", "latitude"), [(7.0, 45.0), (31.0, 30.0), (9.02, 9.0)])
def test_zone_with_swapped_axes_is_rejected_or_excluded(tmp_path, longitude, latitude):
    square = np.array([(0, 0), (0, 1), (1, 1), (1, 0), (0, 0)])
    field, pond, well = (
        (size * square + offset + (longitude, latitude)).tolist()
        for size, offset in ((4e-3, 0), (1e-3, 1e-3), (1e-4, 0))
    )
    zones = [[build_feature(well), build_feature(swap_axes(pond))]]
    with pytest.raises(SprayerError, match=r"no_spray0.*latitude and longitude swapped"):
        load_allowed_ground(tmp_path, boundary=[[build_feature(field)]], no_spray=zones)
    if longitude == 7:
        with pytest.raises(SprayerError, match="latitude and longitude swapped"):
            load_allowed_ground(tmp_path, no_spray=zones)
    else:
        allowed, projection = load_allowed_ground(tmp_path, no_spray=zones)
        points = projection.to_metres(latitude + np.array([1.5e-3, 3e-3]), longitude + np.array([1.5e-3, 3e-3]))
        assert shapely.contains_xy(allowed, points.real, points.imag).tolist() == [False, True]


def build_driven_ring(point_count, sigma_m, seed=0):
    jitter = np.random.default_rng(seed).normal(0, sigma_m, (point_count, 2))
    return build_ring([(0, 0), (0, 100), *(jitter + 100), (100, 0)])


@pytest.mark.parametrize(("point_count", "sigma_m"), [(300, 2.0), (3000, 0.01), (3000, 0.5), (9000, 1.0)])
def test_jitter_at_corner_excludes_only_that_corner(tmp_path, point_count, sigma_m):
    files = [[build_feature(build_driven_ring(point_count, sigma_m))]]
    allowed, _ = load_allowed_ground(tmp_path, boundary=files)
    assert allowed.area == pytest.approx(10_000, abs=5 + 300 * sigma_m)
    assert shapely.get_num_coordinates(allowed) < 300
    allowed, _ = load_allowed_ground(
        tmp_path, 5, boundary=[[build_feature(build_box(-50, -50, 150, 150))]], no_spray=files
    )
    assert 40_000 - allowed.area == pytest.approx(12_078, abs=5 + 300 * sigma_m)


def test_a_boundary_with_rounded_jitter_runs(tmp_path):
    """Coordinates rounded to 7 decimals give nearly collinear intersections, on which floating-point noding fails."""
    paths = write_files(tmp_path, "boundary", [[build_feature(np.round(build_driven_ring(400, 0.03), 7).tolist())]])
    tables = build_boom_tables(8, spray={"mode": "broadcast"}, zones={"boundary": str(paths[0])}, gnss={"ahead_m": 0})
    job = SimulatedJob(Drive([(0, 4)], 3), tables, weeds_per_observation=0, measures_turn=True)
    job.run()
    assert shapely.box(0, 0, 100, 100).contains(compute_wetted_ground(job))


def test_ring_with_too_many_self_intersections_is_rejected(tmp_path):
    random_ring = build_ring(np.random.default_rng(0).uniform(0, 500, (3000, 2)).tolist())
    with pytest.raises(SprayerError, match=r"boundary0.*cross"):
        load_allowed_ground(tmp_path, boundary=[[build_feature(random_ring)]])


ZONE = [(24, -30), (28, -30), (28, 30), (24, 30)]


def build_job(directory, duration_s, yaw_dps=((0, 0),), **tables):
    zones = {"no_spray": write_area(directory / "zone.json", ZONE), "margin_m": 0.1}
    tables = build_boom_tables(4, spray={"mode": "broadcast"}, zones=zones, **tables)
    return SimulatedJob(Drive([(0, 4)], duration_s, list(yaw_dps)), tables, weeds_per_observation=0, measures_turn=True)


@pytest.mark.parametrize(("ahead_m", "turn_dps"), [(-4, 0), (3, 0), (9, 0), (8, 5)])
def test_zone_is_not_sprayed_without_configured_antenna_offset(tmp_path, ahead_m, turn_dps):
    job = build_job(tmp_path, 13, [(0, turn_dps)], gnss={"ahead_m": ahead_m})
    job.rig = build_rig(job.config.model_copy(update={"gnss": GnssConfig()}))
    job.run()
    wetted_ground = compute_wetted_ground(job)
    assert wetted_ground.distance(shapely.Polygon(ZONE)) > 0
    assert wetted_ground.bounds[0] < 10 and wetted_ground.bounds[2] > 40


@pytest.mark.parametrize(("accuracy_m", "is_poor"), [(0.02, False), (1.0, True), (3.0, True)])
def test_margin_scales_with_reported_accuracy(tmp_path, accuracy_m, is_poor):
    job = build_job(tmp_path, 11, gnss={"ahead_m": 2 * accuracy_m})
    # The configured ahead_m is 0, so every fix is two standard deviations too far ahead.
    job.rig = build_rig(job.config.model_copy(update={"gnss": GnssConfig(ahead_m=0)}))
    fixes = [replace(fix, accuracy_m=accuracy_m) for fix in job._generate_fixes()]
    job._generate_fixes = lambda: fixes
    controller = job.run()
    assert 0 < compute_wetted_ground(job).distance(shapely.Polygon(ZONE)) < 0.5 * accuracy_m + 0.3
    assert controller.faults.is_active(Fault.POSITION_POOR) == is_poor


def test_inaccurate_fix_counts_as_lost_until_it_recovers(tmp_path):
    job = build_job(tmp_path, 4, gnss={"ahead_m": 0})
    fixes = [replace(fix, accuracy_m=8.0 if 1 <= fix.at_s < 2 else 0.02) for fix in job._generate_fixes()]
    job._generate_fixes = lambda: fixes
    job.run()
    first_pulse, second_pulse = (pulse for pulse in job.pulses if pulse.nozzle == 1)
    assert (first_pulse.off_s, second_pulse.on_s) == pytest.approx((1, 2), abs=0.05)
