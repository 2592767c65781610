"""Times the live map of 200 ha in headless Chromium on a phone's screen, and the map of each given report.

python -m benchmarks.cab_map [REPORT.html ...]
"""

import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.cab_day import measure_map
from hil.bench.cab import NOZZLE_COUNT, CabHarness
from hil.bench.pipes import VirtualValves
from tests.cab.page_object import CabPageObject, start_browser

RUN_COUNT = 3
OPENING_SCRIPT = """
    const poll = () => document.querySelector("#live-map[data-complete=true] image")
        ? requestAnimationFrame(() => arguments[0](performance.now())) : setTimeout(poll, 10);
    poll();"""
# Drags the map by 8 px in each frame, and returns the frames' intervals.
PAN_SCRIPT = """
    const svg = [...document.querySelectorAll(".map svg")].find((element) => element.checkVisibility());
    const send = (type, step) => svg.dispatchEvent(new PointerEvent(type, { clientX: 8 * Math.abs(step - 60) }));
    const [times, resolve] = [[], arguments[0]];
    svg.setPointerCapture = () => {};
    send("pointerdown", 0);
    requestAnimationFrame(function move() {
        send("pointermove", times.push(performance.now()));
        if (times.length <= 120) return requestAnimationFrame(move);
        send("pointerup", 0);
        resolve(times);
    });"""


def measure_pan(page, name):
    for zoom_factor in (2, 8):
        for _ in range(1 if zoom_factor == 2 else 2):
            page.click("[aria-label='Zoom in']")
        intervals_ms = np.diff(page.browser.execute_async_script(PAN_SCRIPT))
        median_ms, p95_ms = np.percentile(intervals_ms, [50, 95])
        print(f"{name}, zoomed {zoom_factor} times: a frame takes {median_ms:.0f} ms, and {p95_ms:.0f} ms at p95")


def measure_live_map(page, directory):
    measure_map(directory)
    with VirtualValves(directory, NOZZLE_COUNT) as valves, CabHarness(directory, valves) as sprayer:
        sprayer.start()
        sprayer.wait_for_page()
        sprayer.get_view()
        ids = {
            f"{kind}_id": sprayer.request(f"/api/{kind}s", {"name": "A"}).json["id"] for kind in ("field", "product")
        }
        job_id = sprayer.request("/api/jobs", ids | {"growing": "fallow"}).json["id"]
        with closing(sqlite3.connect(directory / "maps.sqlite3")) as connection, connection:
            connection.execute("UPDATE tiles SET job_id = ?", (job_id,))
        for _ in range(RUN_COUNT):
            page.browser.get(f"{sprayer.url}?screen=map&job={job_id}")
            print(
                f"the live map is complete {page.browser.execute_async_script(OPENING_SCRIPT):.0f} ms after navigation"
            )
        measure_pan(page, "the live map")


if __name__ == "__main__":
    with start_browser() as browser, tempfile.TemporaryDirectory() as directory:
        page = CabPageObject(browser)
        page.resize_viewport(390, 740)
        browser.set_script_timeout(300)
        measure_live_map(page, Path(directory))
        for path in sys.argv[1:]:
            browser.get(Path(path).absolute().as_uri())
            measure_pan(page, path)
