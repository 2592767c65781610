"""A day's spraying under live daemons, on one computer or on a boom of three sections.

`run_day` takes any operator with the methods of `HttpOperator`. The ground truth comes from the simulated drive and the
valves' own traces, and shares no code with the coverage tracker.
"""

import csv
import functools
import io
import json
import operator
import re
import signal
import threading
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import psutil
import pytest
import shapely
from PIL import Image

from hil.bench import field
from hil.bench.cab import SECTIONS, CabHarness, Mosquitto, find_free_port, wait_until
from hil.bench.pipes import VirtualValves
from hil.bench.receiver import KNOT_MPS
from hil.bench.simulated_job import SimulatedJob, build_ring, to_lon_lat
from hil.bench.sprayer import LAGS_MS
from hil.bench.wire import FakeSerialPort, set_realtime_priority

CRUISE_MPS, ACCEL_MPS2 = 4.0, 4.0
BAND_M, FLOW_LPM, PATTERN_M, TANK_L = 0.25, 0.6, 0.1, 20.0
FIX_INTERVAL_S = 0.1
# Metres ahead and right of the origin.
NORTH_M = [(-15, -15), (70, -15), (70, 20), (-15, 20)]
POND_M = [(9, -5), (11, -5), (11, -0.4), (9, -0.4)]
SOUTH_M = [(-15, 100), (40, 100), (40, 130), (-15, 130)]
NORTH, SOUTH = 'North <b>&"paddock"', "=South"
PRODUCTS = (
    {
        "name": "Glyphosate 450",
        "registration": "R-1",
        "dose_per_ha": 2,
        "rate_l_ha": 100,
        "min_l_ha": 60,
        "max_l_ha": 200,
    },
    {"name": "Dicamba", "registration": "R-2", "dose_per_ha": 0.6, "rate_l_ha": 120, "min_l_ha": 80, "max_l_ha": 250},
)


def format_kml(*rings_m):
    rings = [" ".join(f"{x:.9f},{y:.9f},0" for x, y in build_ring(ring_m)) for ring_m in rings_m]
    tags = ["outerBoundaryIs", *["innerBoundaryIs"] * len(rings)]
    body = "".join(
        f"<{tag}><LinearRing><coordinates>{ring}</coordinates></LinearRing></{tag}>"
        for tag, ring in zip(tags, rings, strict=False)
    )
    return (
        f'<kml xmlns="http://www.opengis.net/kml/2.2"><Placemark><Polygon>{body}</Polygon></Placemark></kml>'.encode()
    )


class Leg(NamedTuple):
    """A straight drive from rest to rest. Points are metres ahead plus 1j times metres right."""

    start_s: float
    start: complex
    length_m: float = 0.0

    @property
    def end_s(self):
        return self.start_s + (self.length_m / CRUISE_MPS + CRUISE_MPS / ACCEL_MPS2 if self.length_m else 0.0)

    def get_state(self, at_s):
        """Return the boom's position and its speed."""
        elapsed_s = min(max(at_s, self.start_s), self.end_s) - self.start_s
        remaining_s = self.end_s - self.start_s - elapsed_s
        speed_mps = min(CRUISE_MPS, ACCEL_MPS2 * elapsed_s, ACCEL_MPS2 * remaining_s)
        if ACCEL_MPS2 * remaining_s < CRUISE_MPS:
            return self.start + self.length_m - speed_mps * remaining_s / 2, speed_mps
        return self.start + speed_mps * elapsed_s - speed_mps**2 / ACCEL_MPS2 / 2, speed_mps


class Machine:
    """Its RTK receiver, on the middle of the nozzle line, sends to one pty for each section."""

    def __init__(self, directories):
        self.ports = [FakeSerialPort(directory / "day-gnss") for directory in directories]
        self.legs, self.is_silent = [Leg(0.0, 0j)], False
        self._unix_offset_s, self._stop_event = time.time() - time.monotonic(), threading.Event()
        self._thread = threading.Thread(target=self._send_fixes, daemon=True)
        self._thread.start()

    def get_state(self, at_s):
        return next(leg for leg in reversed(self.legs) if leg.start_s <= at_s).get_state(at_s)

    def begin_leg(self, length_m):
        """`length_m` must be enough to reach CRUISE_MPS."""
        now_s = time.monotonic()
        self.legs.append(Leg(now_s, self.get_state(now_s)[0], length_m))

    def wait_until_stopped(self):
        time.sleep(max(0.0, self.legs[-1].end_s + 0.2 - time.monotonic()))

    def _send_fixes(self):
        set_realtime_priority()
        while not self._stop_event.wait(FIX_INTERVAL_S - (time.monotonic() + self._unix_offset_s) % FIX_INTERVAL_S):
            unix_s = round(time.monotonic() + self._unix_offset_s, 2)
            position, speed_mps = self.get_state(unix_s - self._unix_offset_s)
            longitude, latitude = to_lon_lat(position.real, position.imag)
            clock = datetime.fromtimestamp(unix_s + 0.001, UTC)
            time_text, course_deg = clock.strftime("%H%M%S.%f")[:9], SimulatedJob.bearing_deg
            latitude_text = f"{-latitude // 1:02.0f}{-latitude % 1 * 60:010.7f},S"
            point = f"{latitude_text},{longitude // 1:03.0f}{longitude % 1 * 60:010.7f},E"
            bodies = (
                f"GNGGA,{time_text},{point},4,14,0.8,200.0,M,20.0,M,1.0,0001",
                f"GNRMC,{time_text},A,{point},{speed_mps / KNOT_MPS:.3f},{course_deg:.1f},{clock:%d%m%y},,,R",
            )
            data = "".join(f"${body}*{functools.reduce(operator.xor, body.encode()):02X}\r\n" for body in bodies)
            for port in () if self.is_silent else self.ports:
                port.write(data.encode())

    def close(self):
        self._stop_event.set()
        self._thread.join()
        for port in self.ports:
            port.unplug()


class Farm(ExitStack):
    """`sections` are daemons that are running. Their cameras see solid weeds."""

    def __init__(self, directory, *, is_boom=False):
        super().__init__()
        self._directory, self._centres_m = directory, SECTIONS if is_boom else {"sprayer": 0.0}
        self.width_m = len(self._centres_m) * len(field.NOZZLES_RIGHT_M) * BAND_M

    def __enter__(self):
        directories = [self._directory / name for name in self._centres_m]
        for directory in directories:
            directory.mkdir()
        with ExitStack() as stack:
            broker = stack.enter_context(Mosquitto(self._directory)) if len(directories) > 1 else None
            self.machine, self.sections = stack.enter_context(closing(Machine(directories))), []
            for directory, port in zip(directories, self.machine.ports, strict=True):
                centre_m = self._centres_m[directory.name]
                right_m = [centre_m + offset_m for offset_m in field.NOZZLES_RIGHT_M]
                tables = {
                    "camera": field.CAMERA | {"right_m": centre_m, "ahead_m": 1.6, "follow_height": False},
                    "nozzles": {"right_m": right_m, "width_m": BAND_M, "flow_lpm": FLOW_LPM, **LAGS_MS},
                    "speed": {"source": "nmea", "port": str(port.link), "baud": 115200},
                    "job": {"growing": "fallow", "tank_l": TANK_L},
                    "spray": {"cell_mm": 20},
                    "gnss": {"ahead_m": 0.0},
                    "zones": {"margin_m": 0.2},
                    "record": {"frames_gb": 0, "keep_free_gb": 0},
                    "cab": {"port": find_free_port()},
                }
                if broker:
                    tables["boom"] = {"sections": list(SECTIONS), "section": directory.name, **broker.table}
                valves = stack.enter_context(VirtualValves(directory, len(right_m)))
                self.sections.append(stack.enter_context(CabHarness(directory, valves, **tables)))
                self.sections[-1].right_m = right_m
            self.start_sections(self.sections)
            self.push(stack.pop_all())
        return self

    def start_sections(self, sections):
        for section in sections:
            section.start()
        for section in self.sections:
            section.wait_for_page()
        self.wait_for_views(lambda view: "lost" not in [section["state"] for section in view["sections"]], "the boom")
        self._wait_for_positions(are_known=True)

    def wait_for_views(self, predicate, description):
        for section in self.sections:
            wait_until(lambda current=section: predicate(current.get_view()), description)

    def drive(self, length_m):
        self.machine.begin_leg(length_m)
        self.machine.wait_until_stopped()

    def transport(self, position):
        """Move to `position` with the receiver off."""
        self._wait_for_positions(are_known=True)
        self.machine.is_silent = True
        self._wait_for_positions(are_known=False)
        self.machine.legs.append(Leg(time.monotonic(), position))
        self.machine.is_silent = False
        self._wait_for_positions(are_known=True)

    def cut_power(self, section):
        """Kill every process of `section`, discard its unsynced checkpoint, and return the time."""
        processes = [psutil.Process(pid) for pid in section.list_pids()]
        for signal_number in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes:
                process.send_signal(signal_number)
        cut_s = time.monotonic()
        section.process.wait()
        section.valves.record_power_loss(cut_s)
        for path in section.directory.rglob("*.live.json"):
            path.unlink()
        return cut_s

    def list_wet_strips(self, from_s, to_s, sections=None):
        """Return the rectangles that pulses wetted between two times, and their litres."""
        strips, flow_s = [], 0.0
        open_s, close_s, flight_s = (LAGS_MS[key] / 1000 for key in ("open_ms", "close_ms", "flight_ms"))
        for section in sections or self.sections:
            for valve, right_m in enumerate(section.right_m):
                times_s = [change.at_s for change in section.valves.changes if change.valve == valve]
                runs = []
                for on_s, off_s in zip(times_s[::2], times_s[1::2], strict=False):
                    start_s, end_s = max(on_s + open_s, from_s), min(off_s + close_s, to_s)
                    if end_s > start_s:
                        flow_s += end_s - start_s
                        start, end = (self.machine.get_state(at_s + flight_s)[0] for at_s in (start_s, end_s))
                        # Metering pulses blend within the length of the spray pattern.
                        runs.append((runs.pop()[0] if runs and abs(start - runs[-1][1]) < PATTERN_M else start, end))
                lefts_m = [start.imag + right_m - BAND_M / 2 for start, _ in runs]
                strips += [
                    shapely.box(start.real, left_m, end.real, left_m + BAND_M)
                    for (start, end), left_m in zip(runs, lefts_m, strict=True)
                ]
        return strips, flow_s * FLOW_LPM / 60

    def _wait_for_positions(self, *, are_known):
        def has_changed(status):
            return bool(status["position"]) == are_known == (status["speed_kmh"] is not None)

        for section in self.sections:
            wait_until(lambda current=section: has_changed(current.send_command("status")), "the receiver")
        self.wait_for_views(lambda view: bool(view["position"]) == are_known, "the position on the page")


class HttpOperator:
    """Uses the page's API on one section."""

    def __init__(self, section):
        self.section = section

    def request(self, path, body=None, **options):
        """Repeat it while a loaded computer makes the daemon seem unresponsive."""

        def send_request():
            response = self.section.request(path, body, **options)
            is_transient = re.search(rb"does not answer|expired|being read|disarm the sprayer", response.body[:200])
            assert response.status == 200 or is_transient, response.body
            return response.status == 200 and response

        return wait_until(send_request, path)

    def add_product(self, product):
        self.request("/api/products", product)

    def add_field(self, name, filename, content):
        preview = self.request(f"/api/previews?role=boundary&filename={filename}", content, method="PUT").json
        self.request(f"/api/previews/{preview['id']}/accept", {"name": name})

    def start_job(self, field_name, product_name, operator_name):
        """`field_name` must be the field that is offered as the nearest."""
        fields = wait_until(lambda: (found := self.request("/api/fields").json)["nearest_id"] and found, "a position")
        products = self.request("/api/products").json["products"]
        assert (fields["fields"][0]["name"], fields["fields"][0]["id"]) == (field_name, fields["nearest_id"])
        product_id = next(product["id"] for product in products if product["name"] == product_name)
        values = {"field_id": fields["nearest_id"], "product_id": product_id, "operator": operator_name}
        job = self.request("/api/jobs", values | {"growing": "fallow"}).json
        self.request(f"/api/jobs/{job['id']}/start", {})

    def change_job(self, action):
        """`action` is "pause", "start" or "finish", for the loaded job."""
        self.request(f"/api/jobs/{self.section.get_view()['job_id']}/{action}", {})

    def arm(self):
        wait_until(lambda: self.section.post_command("arm").status == 200, "permission to arm")

    def disarm(self):
        wait_until(lambda: self.section.post_command("disarm").status == 200, "the disarm")

    def refill(self):
        self.request("/api/command", {"action": "refill"})

    def download(self, job_id, name):
        return self.request(f"/api/jobs/{job_id}/download/{name}").body


def run_day(farm, driver):
    """`driver` operates the first section's page. The last section loses power."""
    page, cut_section = HttpOperator(farm.sections[0]), farm.sections[-1]

    def set_armed(is_armed):
        def send_command():
            driver.arm() if is_armed else driver.disarm()
            deadline_s = time.monotonic() + 2
            while not (is_done := all(section.armed == is_armed for section in farm.sections)):
                if time.monotonic() > deadline_s:
                    break
                time.sleep(0.05)
            return is_done

        wait_until(send_command, "the whole boom")

    for product in PRODUCTS:
        driver.add_product(product)
    driver.add_field(
        SOUTH, "south.geojson", json.dumps({"type": "Polygon", "coordinates": [build_ring(SOUTH_M)]}).encode()
    )
    driver.add_field(NORTH, "north.kml", format_kml(NORTH_M, POND_M))
    driver.start_job(NORTH, PRODUCTS[0]["name"], "Ana")
    north_id, start_s = page.section.get_view()["job_id"], time.monotonic()
    set_armed(True)
    farm.machine.begin_leg(34)
    wait_until(lambda: farm.machine.get_state(time.monotonic())[0].real > 26, "the middle of the pass")
    cut_s = farm.cut_power(cut_section)
    farm.machine.wait_until_stopped()
    farm.start_sections([cut_section])
    restarted = cut_section.send_command("status")

    def refill_tank():
        driver.refill()
        time.sleep(0.3)
        return all(section.send_command("status")["tank_left_l"] == TANK_L for section in farm.sections)

    wait_until(refill_tank, "every section to have the refill")
    refill_s = time.monotonic()
    driver.change_job("pause")
    farm.wait_for_views(lambda view: view["job_state"] == "paused" and view["state"] == "disarmed", "the pause")
    farm.transport(8 + 0.5j * farm.width_m)  # half of the boom is over the first pass
    driver.change_job("start")
    set_armed(True)
    return_s = time.monotonic()
    farm.drive(17)
    set_armed(False)
    totals_keys = "covered_ha", "missed_m2", "commanded_l", "overlap_m2"

    def list_boom_totals():
        views = [section.get_view() for section in farm.sections]
        statuses = [section.send_command("status") for section in farm.sections]
        litres = sum(status["totals"]["litres"] for status in statuses)
        totals = [
            [litres, status["tank_left_l"], *(view[key] for key in totals_keys)]
            for view, status in zip(views, statuses, strict=True)
        ]
        is_current = views[0]["commanded_l"] == pytest.approx(litres)
        return is_current and all(other == pytest.approx(totals[0], rel=1e-4) for other in totals) and views

    north_views = wait_until(list_boom_totals, "every section to show the same totals")
    driver.change_job("finish")
    farm.transport(110j)
    driver.start_job(SOUTH, PRODUCTS[1]["name"], "Ben")
    south_id, south_s = page.section.get_view()["job_id"], time.monotonic()
    set_armed(True)
    farm.drive(14)
    set_armed(False)
    wait_until(list_boom_totals, "every section to show the same totals")
    driver.change_job("finish")
    return SimpleNamespace(
        farm=farm,
        job_ids=(north_id, south_id),
        times_s=SimpleNamespace(start=start_s, cut=cut_s, refill=refill_s, overlap=return_s, south=south_s),
        restarted=restarted,
        north_view=north_views[0],
        reports=[driver.download(job_id, "report.html").decode() for job_id in (north_id, south_id)],
        entries=[page.request(f"/api/jobs/{job_id}").json for job_id in (north_id, south_id)],
        diary=list(csv.DictReader(io.StringIO(page.request("/api/diary.csv").body.decode("utf-8-sig")))),
        was_overloaded=any(
            re.search("boom_lapsed|lease_lapsed", (section.directory / "log").read_text()) for section in farm.sections
        ),
        tank_left_l=page.section.get_view()["tank_left_l"],
    )


def measure_day(day):
    """Return the ground truth of each job, and of the spray that the power cut left out of the totals."""
    farm, times_s, restored = day.farm, day.times_s, day.restarted["totals"]

    def measure_interval(from_s, to_s, sections=None):
        strips, litres = farm.list_wet_strips(from_s, to_s, sections)
        return SimpleNamespace(ground=shapely.union_all(strips), sprayed_m2=sum(shapely.area(strips)), litres=litres)

    before_cut = measure_interval(times_s.start, times_s.cut, farm.sections[-1:])
    lost_l = before_cut.litres - restored["litres"]
    return SimpleNamespace(
        jobs=[measure_interval(times_s.start, times_s.south), measure_interval(times_s.south, np.inf)],
        passes=[measure_interval(times_s.start, times_s.overlap), measure_interval(times_s.overlap, times_s.south)],
        since_refill=measure_interval(times_s.refill, np.inf),
        lost_l=lost_l,
        lost_m2=before_cut.sprayed_m2 - restored["sprayed_m2"],
        lost_s=lost_l / (len(field.NOZZLES_RIGHT_M) * FLOW_LPM / 60),
    )


def read_map_class(page, job_id, position):
    """Return the class that the live map shows at a point, or None if it shows none."""
    longitude, latitude = to_lon_lat(position.real, position.imag)
    x, y = 2**21 * (longitude / 360 + 0.5), 2**20 * (1 - np.arcsinh(np.tan(np.radians(latitude))) / np.pi)
    png = page.section.request(f"/api/map/tile/21/{int(x)}/{int(y)}?job={job_id}").body
    pixel = Image.open(io.BytesIO(png)).getpixel((int(x % 1 * 256), int(y % 1 * 256))) if png else ()
    legend = page.request("/api/map").json["legend"]
    return next((entry["class"] for entry in legend if f"{entry['colour']}ff" == f"#{bytes(pixel).hex()}"), None)


def check_day(day):
    """How little the cut loses is a timing target, which `benchmarks.cab_day` measures."""
    truth, (north, south) = measure_day(day), day.entries
    assert day.restarted["job_id"] == north["id"] and truth.lost_l > -0.01
    for entry, job, lost_m2, lost_l in zip(day.entries, truth.jobs, (truth.lost_m2, 0), (truth.lost_l, 0), strict=True):
        assert 10_000 * entry["sprayed_ha"] == pytest.approx(job.sprayed_m2 - lost_m2, rel=0.02)
        assert entry["litres"] == pytest.approx(job.litres - lost_l, rel=0.02)
        assert entry["state"] == "finished" and entry["started_at"] <= entry["ended_at"]
    assert south["product_used"] == pytest.approx(south["litres"] * 0.6 / 120)
    assert not truth.jobs[0].ground.intersects(shapely.Polygon(POND_M))
    assert TANK_L - day.tank_left_l == pytest.approx(truth.since_refill.litres, rel=0.02)
    assert north["refills"][-1]["level_l"] == TANK_L
    assert [(row["field_name"], row["registration"], row["operator"]) for row in day.diary] == [
        (NORTH, "R-1", "Ana"),
        (f"'{SOUTH}", "R-2", "Ben"),
    ]
    for report, entry in zip(day.reports, day.entries, strict=True):
        numbers = [float(text) for text in re.findall(r"([0-9.]+)\s*m²", re.sub("<[^>]*>", " ", report))]
        assert pytest.approx(10_000 * entry["sprayed_ha"], rel=0.005) in numbers
        assert "<b>&" not in report and "no recording of section" not in report
    if not day.was_overloaded:  # a lapsed lease leaves ground unsprayed, which the checks above allow for
        _check_covered_ground(day, truth)


def _check_covered_ground(day, truth):
    farm, page = day.farm, HttpOperator(day.farm.sections[0])
    assert "restarted" in [fault["code"] for fault in day.restarted["faults"]]
    assert day.restarted["totals"]["litres"] > truth.lost_l
    assert 10_000 * day.entries[1]["covered_ha"] == pytest.approx(14 * farm.width_m, rel=0.02)
    # From where the heading is known, and inside the margins, the second pass is held off.
    overlap = shapely.box(14, 0.25, 21, farm.width_m / 2 - 0.25)
    first_m2, twice_m2 = (
        shapely.intersection_all([overlap, *(item.ground for item in truth.passes[:count])]).area for count in (1, 2)
    )
    assert twice_m2 < 0.5 * first_m2 < day.north_view["overlap_m2"]
    # The first section's map shows what the last one sprayed.
    assert read_map_class(page, day.job_ids[1], 7 + 110j + 0.45j * farm.width_m) == "sprayed"
    assert read_map_class(page, day.job_ids[0], 10 - 0.8j) is None  # the pond
    if farm.machine.get_state(day.times_s.cut)[0].real < 32:
        assert read_map_class(page, day.job_ids[0], 33 + 0.45j * farm.width_m) == "missed"
