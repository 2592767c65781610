"""The report and its map component in headless Chromium."""

import shutil
import subprocess
from base64 import b64decode

import pytest

from hil.bench.cab import wait_until
from hil.bench.simulated_job import SimulatedJob, build_boom_tables
from sprayerd.core.events import FaultChange, OperatorCommand
from sprayerd.core.faults import Fault
from sprayerd.simulation.drive import Drive
from tests.cab.page_object import CabPageObject


@pytest.fixture(scope="module")
def report_path(tmp_path_factory, sprayerd):
    """A U-turn, so that the centre of the map is blank."""
    directory = tmp_path_factory.mktemp("report")
    faults = [FaultChange(at_s, Fault.PRESSURE_LOW, on, detail="x" * 80) for at_s, on in ((2, True), (3, False))]
    drive = Drive([(0, 3)], 12, ((0, 0), (3, 0), (3.1, 30), (9, 30), (9.1, 0)))
    tables = build_boom_tables(gnss={"ahead_m": 0}, job={"name": "North" * 20, "growing": "fallow"})
    job = SimulatedJob(drive, tables, events=[OperatorCommand(0, "start"), *faults], measures_turn=True)
    job.run(directory / "job.mcap")
    sprayerd("report", directory / "job.mcap", "--out", directory / "job.html")
    return directory / "job.html"


@pytest.fixture
def page(browser, report_path):
    page = CabPageObject(browser)
    page.resize_viewport(390, 740)
    browser.get(report_path.as_uri())
    page.wait_for_text(".map-scale", " m")
    browser.execute_script("document.querySelector('.map').scrollIntoView()")
    yield page
    assert browser.get_log("browser") == []


def get_view_box(page):
    script = "requestAnimationFrame(() => arguments[0](document.querySelector('svg').getAttribute('viewBox')))"
    return [float(number) for number in page.browser.execute_async_script(script).split()]


def swipe_map(page, *finger_paths_px):
    """Each path is a finger's first and last x, relative to the map's centre."""
    box = page.browser.execute_script("return document.querySelector('svg').getBoundingClientRect()")
    for event_type, index in (("touchStart", 0), ("touchMove", 1), ("touchEnd", None)):
        points = [
            {"id": finger, "x": box["x"] + box["width"] / 2 + path_px[index], "y": box["y"] + box["height"] / 2}
            for finger, path_px in enumerate(finger_paths_px if index is not None else ())
        ]
        page.browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})


def test_the_map_pinches_pans_within_its_bounds_and_resets(page):
    left_m, _, width_m, _ = full_box = get_view_box(page)
    swipe_map(page, (-20, -80), (20, 80))
    wait_until(lambda: get_view_box(page)[2] == pytest.approx(width_m / 4), "the pinch")
    for _ in range(4):
        swipe_map(page, (-150, 100))
    assert left_m <= get_view_box(page)[0] < left_m + width_m / 4
    page.click("[aria-label='Show all']")
    page.click("[aria-label='Zoom out']")
    assert get_view_box(page) == pytest.approx(full_box)


def test_the_map_zooms_toward_covered_ground(page):
    script = """
        const { left, right, top, bottom } = document.querySelector("svg").getBoundingClientRect();
        return document.elementFromPoint((left + right) / 2, (top + bottom) / 2).tagName;"""
    assert page.browser.execute_script(script) == "svg"
    for _ in range(4):
        page.click("[aria-label='Zoom in']")
    assert page.browser.execute_script(script) == "path"


def test_the_report_fits_a_phone(page):
    for width_px in (320, 390):
        page.resize_viewport(width_px, 740)
        assert page.browser.execute_script("return document.documentElement.scrollWidth") <= width_px


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext: apt install poppler-utils")
def test_the_printed_legend_omits_hidden_layers(page):
    page.click(".map-legend input")
    pdf = b64decode(page.browser.print_page())
    text = subprocess.run(["pdftotext", "-", "-"], input=pdf, capture_output=True, check=True).stdout.decode()
    assert "Covered" in page.get_text(".map-legend")
    assert "Sprayed" in text
    assert "Covered" not in text


def test_an_empty_report_contains_the_never_armed_notice(tmp_path, sprayerd, report_path):
    SimulatedJob(Drive([(0, 2)], 1), build_boom_tables(), events=[]).run(tmp_path / "job.mcap")
    sprayerd("report", tmp_path / "job.mcap", "--out", tmp_path / "job.html")
    assert "never armed" in (tmp_path / "job.html").read_text()
    assert "never armed" not in report_path.read_text()
