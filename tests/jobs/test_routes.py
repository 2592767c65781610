"""The job routes of one live daemon, at a standstill."""

import json

import pytest

from hil.bench.cab import wait_until
from hil.bench.day import NORTH_M, PRODUCTS, SOUTH_M, Farm, HttpOperator, format_kml
from hil.bench.simulated_job import build_ring, to_lon_lat
from sprayerd.cab.jobs.preview_routes import BoundaryRecorder
from sprayerd.core.status import BoomPosition


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    with Farm(tmp_path_factory.mktemp("farm")) as farm:
        yield farm


@pytest.fixture(scope="module")
def page(farm):
    page = HttpOperator(farm.sections[0])
    page.add_product(PRODUCTS[0])
    page.add_field("North", "north.kml", format_kml(NORTH_M))
    return page


def create_job(page, **values):
    ids = {f"{kind}_id": page.request(f"/api/{kind}s").json[f"{kind}s"][0]["id"] for kind in ("field", "product")}
    return page.section.request("/api/jobs", ids | {"growing": "fallow"} | values)


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/api/products", {"name": " "}, 400, "name must not be empty"),
        ("/api/products", {"name": "glyphosate 450"}, 409, "already a product"),
        ("/api/products", {"name": "A", "rate_l_ha": 90}, 400, "give all of"),
        ("/api/products", {"name": "A", "dose_per_ha": "2,5"}, 400, "dose_per_ha"),
        ("/api/products", {"name": "A", "colour": 1}, 400, "'colour' is not one of"),
        ("/api/products", {"name": "A" * 20_000}, 413, "16 kB"),
        ("/api/jobs", {"field_id": "0", "product_id": "0", "growing": "fallow"}, 404, "no such field"),
        ("/api/jobs/0/start", {}, 404, "no such job"),
        ("/api/boundary-recording", {"action": "finish"}, 409, "no boundary is being recorded"),
        ("/api/tank-mix?area_ha=nan", None, 400, "area_ha must be"),
        ("/api/command", {"action": "switch_off", "nozzles": [0]}, 400, "does not take"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_input_is_rejected_with_its_cause(page, path, body, status, cause):
    response = page.section.request(path, body)
    assert response.status == status and cause in response.json["error"]


def test_a_malformed_oversized_or_cross_origin_upload_is_rejected(page):
    def upload_file(content, **headers):
        return page.section.request("/api/previews?filename=a.kml", content, "PUT", **headers)

    assert "cannot use a.kml: its XML is malformed" in upload_file(b"<kml>").json["error"]
    assert upload_file(b"", **{"Content-Length": str(10**9)}).status == 413
    assert upload_file(format_kml(SOUTH_M), Origin="http://other.example").status == 403


def test_a_job_that_would_kill_the_crop_does_not_start(page):
    job = create_job(page, growing="crop").json
    response = page.section.request(f"/api/jobs/{job['id']}/start", {})
    assert response.status == 409 and "not selective" in response.json["error"]
    assert page.section.get_view()["job_state"] is None
    assert create_job(page, rate_l_ha=500).status == 400


def test_a_job_keeps_its_settings_zones_and_interlocks(farm, page):
    section, job = page.section, create_job(page).json
    page.request("/api/command", {"action": "switch_off", "section": 1, "nozzles": [1, 8]})
    page.request(f"/api/jobs/{job['id']}/start", {})
    page.request("/api/command", {"action": "set", "mode": "dual", "rate_l_ha": 150})
    farm.wait_for_views(lambda view: view["position"] and view["speed_kmh"] == 0, "a fix")
    page.arm()
    assert section.request(f"/api/jobs/{job['id']}/finish", {}).status == 409
    assert section.request(f"/api/fields/{job['field_id']}", {"clear": "boundary"}).status == 409
    wait_until(lambda: section.post_command("prime", seconds=60).status == 200, "priming")
    section.valves.wait_open(range(1, 7))
    page.change_job("pause")
    section.valves.wait_closed()

    # A zone under the boom applies at once, and after a clean stop.
    zone = json.dumps({"type": "Polygon", "coordinates": [build_ring([(-3, -3), (3, -3), (3, 3), (-3, 3)])]})
    preview = page.request("/api/previews?role=no_spray", zone.encode(), method="PUT").json
    page.request(f"/api/previews/{preview['id']}/accept", {"field_id": job["field_id"]})
    wait_until(lambda: "in_no_spray_zone" in section.get_fault_codes(), "the zone")
    section.stop()
    farm.start_sections([section])
    wait_until(lambda: "in_no_spray_zone" in section.get_fault_codes(), "the zone")
    farm.wait_for_views(lambda view: view["job_state"] == "paused", "the catalog")
    view, totals = section.get_view(), section.send_command("status")["totals"]
    assert (view["job_id"], view["mode"], view["rate_l_ha"]) == (job["id"], "dual", 150)
    assert view["sections"][0]["off_nozzles"] == [1, 8] and totals["primed_litres"] == pytest.approx(totals["litres"])
    assert [feature["properties"]["role"] for feature in page.request("/api/map/geometry").json["features"]] == [
        "boundary",
        "no_spray",
    ]

    # A job that cannot be loaded must not leave the sprayer with no boundary.
    section.stop()
    (section.directory / "jobs.sqlite3").write_bytes(b"damaged" * 1000)
    farm.start_sections([section])
    status = section.send_command("status")
    assert "job_not_loaded" in section.get_fault_codes() and len(status["faulted_nozzles"]) == 8
    assert "jobs.sqlite3" in wait_until(lambda: section.get_displayed_faults().get("diary_not_saved"), "it")["detail"]


def test_a_driven_boundary_follows_the_tip_of_the_boom():
    recorder = BoundaryRecorder("boundary", right_m=-6.0)
    for ahead_m in range(20):
        recorder.add_position(BoomPosition(*to_lon_lat(0.3 * ahead_m, 0.0), heading_deg=37.0, accuracy_m=0.02))
    assert len(recorder.points) == 10 and recorder.length_m == pytest.approx(5.4, rel=0.01)
    assert recorder.measure_distance_m(0, to_lon_lat(0.0, -6.0)) < 0.03
