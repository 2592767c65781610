"""The tap page in headless Chromium: on a phone's video, and on a live sprayer's cameras."""

import csv
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request

import cv2
import psutil
import pytest

from hil.bench import device
from hil.bench.cab import CabHarness, wait_until
from hil.bench.pipes import VirtualValves
from sprayerd.simulation.drive import Drive
from tests.cab.page_object import CabPageObject
from tests.learning.scenes import FieldVideo, generate_field, write_hub_cache
from tests.rigs import CAMERA, build_config, build_lanes, simulate_pass

LEARNING_TIMEOUT_S = 200


class TapPageObject(CabPageObject):
    def count_elements(self, selector):
        return len(self.browser.find_elements("css selector", selector))

    def wait_for_learning(self, selector, expected_text):
        def has_text():
            assert not self.get_text("#message")
            return expected_text in self.get_text(selector)

        device.wait_until(lambda: has_text() or time.sleep(0.3), expected_text, LEARNING_TIMEOUT_S)

    def click_button(self, selector):
        self.browser.execute_script("document.querySelector(arguments[0]).click()", selector)

    def tap_image(self, x_fraction, y_fraction):
        script = "return photo.checkVisibility({visibilityProperty: true}) && photo.getBoundingClientRect()"
        box = wait_until(lambda: self.browser.execute_script(script), "the image")
        point = {"x": box["x"] + x_fraction * box["width"], "y": box["y"] + y_fraction * box["height"]}
        for event_type in ("mousePressed", "mouseReleased"):
            event = {"type": event_type, "button": "left", "clickCount": 1, **point}
            self.browser.execute_cdp_cmd("Input.dispatchMouseEvent", event)


@pytest.fixture
def page(browser):
    page = TapPageObject(browser)
    page.resize_viewport(390, 740)
    yield page
    browser.get("about:blank")
    assert [line for line in browser.get_log("browser") if line["source"] != "network"] == []


@pytest.fixture
def video(tmp_path):
    return FieldVideo(tmp_path / "walk.mp4", 14)


@pytest.fixture
def link(tmp_path, video):
    """The link that a running `sprayerd learn` prints."""
    environment = os.environ | write_hub_cache(tmp_path / "hub") | {"STATE_DIRECTORY": str(tmp_path)}
    command = [sys.executable, "-m", "sprayerd", "learn", video.path, "--mm-per-px", "2"]
    command += ["--out", tmp_path / "crop.onnx", "--listen", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_a_phone_video_and_taps_give_a_model_that_sprays_the_weeds(page, tmp_path, video, link):
    with pytest.raises(urllib.error.HTTPError, match="401") as rejection:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(link.replace("learn#", "api/learn/state#"))
    rejection.value.close()
    page.browser.get(link)
    page.wait_for_learning("#status", "0 crop, 0 weed")
    taps, position = video.select_taps(9), 0
    for frame, x, y, name in taps:
        for _ in range(frame - position):
            page.click_button("#next")
        position = frame
        page.click_button(f"[data-brush={name}]")
        page.tap_image(x / video.size_px[0], y / video.size_px[1])
    page.wait_for_text("#status", "9 crop, 9 weed")

    page.browser.refresh()
    page.wait_for_text("#status", "9 crop, 9 weed")
    assert page.count_elements("#markers i") == sum(tap[0] == position for tap in taps)
    with (tmp_path / "walk.mp4.taps.csv").open() as file:
        for row, (frame, x, y, name) in zip(csv.DictReader(file), taps, strict=True):
            assert (row["image"], row["class"]) == (str(frame), name)
            assert (float(row["x"]), float(row["y"])) == pytest.approx((x, y), abs=1.5)
    wait_until(lambda: page.find_element("#overlay").get_property("naturalWidth"), "the overlay")

    page.click_button("#ask")
    assert page.count_elements("#markers .suggestion") == 1
    page.click_button("[data-answer=weed]")
    page.wait_for_text("#status", "10 weed")
    page.click_button("#undo")
    page.wait_for_text("#status", "9 crop, 9 weed")
    page.click_button("#save")
    page.wait_for_learning("#estimate", "Estimate")
    assert "Fit for a trial" in page.get_text("#estimate")

    config = build_config(
        camera={"size_px": [640, 480]}, detector={"model": str(tmp_path / "crop.onnx")}, nozzles=build_lanes(32, 0.04)
    )
    field = generate_field(4, seed=2)
    score = simulate_pass(field, Drive.from_length(field.length_m + 0.5, ((0, 2.0),)), config).score
    assert score.hit_pct >= 90
    assert score.crop_wetted_pct <= 10


def test_the_cab_learns_from_its_cameras_until_it_is_armed(page, tmp_path):
    (tmp_path / "frames").mkdir()
    for index in range(2):
        cv2.imwrite(str(tmp_path / f"frames/{index}.jpg"), generate_field(1, seed=index).image[-480:])
    for index in range(2, 2000):
        (tmp_path / f"frames/{index}.jpg").hardlink_to(tmp_path / f"frames/{index % 2}.jpg")
    camera = CAMERA | {"source": "frames", "size_px": [640, 480], "fps": 8, "every_nth_frame": 3}
    with VirtualValves(tmp_path, 8) as valves, CabHarness(tmp_path, valves, camera=camera) as sprayer:
        sprayer.environment |= write_hub_cache(tmp_path / "hub")
        sprayer.start()
        page.browser.get(sprayer.wait_for_page())
        page.wait_for_state("DISARMED")
        page.click("[data-open=more]")
        page.click("#learn")
        page.wait_for_text("#capture", "Take new photos")
        page.click_button("#capture")
        page.wait_for_learning("#status", "Photos: 2")
        page.click_button("#analyse")
        page.wait_for_learning("#status", "0 crop, 0 weed")
        page.click_button("#ask")
        page.click_button("[data-answer=crop]")
        page.wait_for_text("#status", "1 crop")
        # The camera sees 1.28 m across, and images are stored at 1.5 mm a pixel.
        assert cv2.imread(str(tmp_path / "learning/0001/photos/001-camera-1.jpg")).shape == (640, 853, 3)
        assert (tmp_path / "learning/0001/photos.taps.csv").read_text().count("crop") == 1

        (worker,) = psutil.Process(sprayer.send_command("status")["service_pid"]).children()
        sprayer.send_command("arm")
        page.wait_for_text("#status", "Disarm the sprayer")
        wait_until(lambda: not worker.is_running(), "the learning process to exit")
        for path in ("capture", "analyse", "command"):
            assert sprayer.request(f"/api/learn/{path}", {"action": "save"}).status == 409
        page.click("#disarm")
        wait_until(lambda: not sprayer.armed, "the Disarm")
