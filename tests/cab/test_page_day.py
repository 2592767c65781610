"""A day's jobs from a phone's screen, against a live daemon. The later tests use the records of that day."""

from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from hil.bench.cab import wait_until
from hil.bench.day import NORTH, NORTH_M, TANK_L, Farm, check_day, run_day
from hil.bench.simulated_job import build_ring, to_lon_lat
from tests.cab.browser_operator import BrowserOperator

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    with Farm(tmp_path_factory.mktemp("farm")) as farm:
        yield farm


@pytest.fixture(scope="module")
def page(browser, farm, tmp_path_factory):
    yield BrowserOperator(browser, farm.sections[0], tmp_path_factory.mktemp("phone"))
    browser.get("about:blank")
    assert [line for line in browser.get_log("browser") if line["source"] != "network"] == []


@pytest.fixture(scope="module")
def day(farm, page):
    return run_day(farm, page)


def test_the_totals_of_a_day_agree_with_the_ground_truth(day):
    check_day(day)
    assert all(text in day.reports[0] for text in ("Ana", "R-1", "12 km/h", "Refill at"))


def test_every_screen_fits_every_viewport_and_shows_names_as_text(day, farm, page):
    job = day.entries[0]
    expected_texts = {
        f"job&id={job['id']}": NORTH,
        f"edit-job&id={job['id']}": "Operator",
        f"map&job={job['id']}": "Boundary",
        f"field&id={job['field_id']}": "ha",
        "fields": NORTH,
        "diary": NORTH,
        "new-job": NORTH,
        "products": "Dicamba",
        "product": "New product",
        "recording&role=boundary": "Drive round",
        "jobs": "New job",
        "boom": "Left half",
        "tank": "Tank mix",
        "more": "Set-up",
    }
    for query, expected_text in expected_texts.items():
        page.browser.execute_script(
            "history.pushState(null, '', arguments[0]); dispatchEvent(new Event('popstate'))", f"?screen={query}"
        )
        page.wait_for_text("main", expected_text)
        assert page.list_layout_problems() == [], query


def test_the_map_draws_the_coverage_inside_the_boundary(day, farm, page):
    page.resize_viewport(768, 1024)
    page.browser.get(f"{farm.sections[0].url}?screen=map&job={day.job_ids[0]}")
    page.find_visible_element("#live-map .no_spray path")
    page.find_visible_element("#live-map[data-complete=true] image")
    box = page.browser.execute_script("return document.querySelector('#live-map .boundary').getBoundingClientRect()")
    screenshot = Image.open(BytesIO(page.browser.get_screenshot_as_png())).convert("RGB")
    corners_deg = np.array(build_ring(NORTH_M))

    def is_blue(ahead_m, right_m):
        x, y = (np.array(to_lon_lat(ahead_m, right_m)) - corners_deg.min(0)) / np.ptp(corners_deg, axis=0)
        red, _, blue = screenshot.getpixel((box["left"] + x * box["width"], box["bottom"] - y * box["height"]))
        return blue > red + 100

    assert [is_blue(*point_m) for point_m in [(5, 0), (20, 0), (10, -3), (20, 4)]] == [True, True, False, False]
    page.resize_viewport(390, 740)


def test_a_malformed_or_oversized_upload_names_the_cause(page):
    page.open_screens("jobs", "fields", "field")
    page.upload_boundary("notes.kml", b"<kml><Placemark>")
    page.wait_for_text("#message", "notes.kml")
    page.upload_boundary("large.zip", bytes(17 * 2**20))
    page.wait_for_text("#message", "The file is 17 MB, and the limit is 16 MB.")


def test_a_number_with_an_ambiguous_comma_is_not_sent(page):
    page.open_screens("jobs", "products", "product")
    page.fill_inputs("#product-form", {"name": "Ambiguous", "dose_per_ha": "1,250"})
    page.click("#product-form button")
    assert "comma" in page.find_element("[name=dose_per_ha]").get_property("validationMessage")
    assert page.get_screen() == "product"


def test_the_boom_and_tank_screens_control_the_daemon(day, farm, page):
    (section,) = farm.sections
    page.start_job(day.entries[1]["field_name"], "Glyphosate 450", "Ben")
    page.open_screens("boom")
    page.click_until("#rate-up", lambda: section.get_view()["rate_l_ha"] == 110)
    page.click_until(".section-switch", lambda: section.send_command("status")["off_nozzles"] == [1, 2, 3, 4])
    page.find_visible_element(".section-switch[data-position=off]")
    page.click_until(".nozzle-switch", lambda: section.send_command("status")["off_nozzles"] == [2, 3, 4])
    page.hold_button("#arm", until=lambda: section.armed)
    page.hold_button("[data-prime-s='30']", until=lambda: section.valves.open_valves)
    section.valves.wait_open([0, 4, 5, 6, 7])
    page.disarm()
    section.valves.wait_closed()
    page.open_screens("spray")
    page.hold_button("[data-mode=dual]", until=lambda: section.get_view()["mode"] == "dual")
    page.click_until("[data-mode=spot]", lambda: section.get_view()["mode"] == "spot")

    level_l = section.get_view()["tank_left_l"]
    page.open_screens("tank")
    page.hold_button("#refill", until=lambda: section.get_view()["tank_left_l"] == TANK_L)
    page.click_until("#undo-refill", lambda: section.get_view()["tank_left_l"] == pytest.approx(level_l, abs=0.01))
    page.fill_inputs("#mix-form", {"area_ha": 2, "sprayed_pct": 10})
    page.click("#mix-form button")
    # 2 ha at 10% of 110 L/ha, and a reserve of 10%.
    wait_until(lambda: f"{1.1 * 22 - level_l:.3g} L" in page.get_text("#mix-facts"), "the mix")
