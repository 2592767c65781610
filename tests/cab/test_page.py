"""The page in headless Chromium."""

import os
import signal
import time
from base64 import b64encode
from contextlib import closing, suppress

import numpy as np
import pytest

from hil.bench.cab import find_free_port, suspend_processes, wait_until
from sprayerd.export.output_files import write_video_atomically
from sprayerd.replay.video_encoder import VideoEncoder
from tests.cab.page_object import CabPageObject

JOB_NAME = '<img src=x onerror="document.title=1"> & sons'


@pytest.fixture(scope="module")
def sprayer(start_module_sprayer):
    return start_module_sprayer(
        cab={"port": find_free_port()}, job={"name": JOB_NAME, "growing": "fallow", "tank_l": 100}
    )


@pytest.fixture
def page(browser, sprayer):
    sprayer.send_command("disarm")
    page = CabPageObject(browser)
    page.resize_viewport(390, 740)
    browser.get(sprayer.wait_for_page())
    page.wait_for_state("DISARMED")
    yield page
    page.block_urls()
    page.wait_for_text("#disarm:not([aria-busy=true])", "DISARM")
    browser.get("about:blank")
    assert [line for line in browser.get_log("browser") if line["source"] != "network"] == []


def test_arm_requires_a_long_press_and_disarm_a_click(page, sprayer):
    page.browser.execute_script(
        "for (const kind of ['pointerdown', 'pointerup']) arguments[0].dispatchEvent(new Event(kind))",
        page.find_element("#arm"),
    )
    assert page.get_text("#message") == "Keep it pressed to arm."
    assert not sprayer.armed
    page.hold_button("#arm", until=lambda: sprayer.armed)
    page.wait_for_state("ARMED")
    sprayer.valves.wait_open()
    wait_until(lambda: len(page.browser.find_elements("css selector", ".nozzles [data-mark=s]")) == 8, "the nozzle bar")
    wait_until(lambda: page.find_element("#cameras img").get_property("naturalWidth") == 320, "the camera image")
    page.wait_for_text("#speed", "2.9")
    page.find_element("#disarm").click()
    page.wait_for_state("DISARMED")
    sprayer.valves.wait_closed()


@pytest.mark.parametrize("device", ["touch", "mouse"])
def test_pointer_leaving_the_arm_button_cancels_the_long_press(page, sprayer, device):
    # Extend the long-press timeout, so that the pointer moves before it expires on a slow host.
    page.browser.execute_script(
        "const schedule = setTimeout;"
        "window.setTimeout = (task, ms) => schedule(task, ms === 600 ? window.holdMs ?? 1e6 : ms)"
    )
    page.dispatch_pointer(device, "down", "#arm")
    page.dispatch_pointer(device, "move", "#speed")
    page.wait_for_text("#message", "Keep it pressed to arm.")
    page.dispatch_pointer(device, "move", "#arm")
    assert "held" not in page.find_element("#arm").get_attribute("class")
    page.dispatch_pointer(device, "up", "#arm")
    assert not sprayer.armed
    page.browser.execute_script("window.holdMs = 600")
    page.dispatch_pointer(device, "down", "#arm")
    wait_until(lambda: sprayer.armed, "an uninterrupted hold to arm")
    page.dispatch_pointer(device, "up", "#arm")


def test_a_long_press_continues_when_the_finger_drifts_or_the_button_moves(page, sprayer):
    sprayer.send_command("refill", litres=42)
    page.click("#tank-readout")
    page.wait_for_text("#tank-level", "42.0")
    page.resize_viewport(667, 200)  # the screen can scroll, which would cancel the touch
    page.browser.execute_script("""
        document.querySelector("#refill").scrollIntoView({ block: "center" });
        document.querySelector("#refill").addEventListener("pointermove", ({ target }) => {
            target.style.translate = "0 -100px";
        });
    """)
    page.dispatch_pointer("touch", "down", "#refill")
    page.dispatch_pointer("touch", "move", "#refill", down_px=-40)
    wait_until(lambda: sprayer.send_command("status")["tank_left_l"] == 100, "the refill")
    page.dispatch_pointer("touch", "up", "#refill")


def test_a_finger_resting_on_the_tank_readout_does_not_refill(page, sprayer):
    sprayer.send_command("refill", litres=42)
    page.dispatch_pointer("touch", "down", "#tank-readout")
    time.sleep(0.8)
    page.dispatch_pointer("touch", "up", "#tank-readout")
    assert sprayer.send_command("status")["tank_left_l"] == 42


def test_a_disabled_button_shows_its_reason(page, sprayer):
    sprayer.send_command("set", sensitivity=9)
    sprayer.send_command("arm")
    page.wait_for_state("ARMED")
    for selector, reason in (("#sensitivity-up", "That is the highest setting."), ("#arm", "It is already armed.")):
        page.click(selector)
        assert page.get_text("#message") == reason
    sprayer.send_command("set", sensitivity=5)


def test_a_lost_connection_keeps_a_form_on_screen_while_disarmed(page):
    for screen in ("jobs", "products", "product"):
        page.click(f"[data-open={screen}]")
    page.block_urls("*/api/*")
    page.wait_for_state("NO CONNECTION")
    assert (page.get_text("#product-title"), page.get_text("#lost")) == ("New product", "")


def test_the_night_theme_is_dark_and_persists(page):
    def get_background():
        return page.find_element("body").value_of_css_property("background-color")

    page.click("[data-open=more]")
    page.click("#theme")
    page.browser.refresh()
    assert get_background() == "rgba(0, 0, 0, 1)"
    page.click("#theme")
    assert get_background() == "rgba(233, 237, 240, 1)"


def test_disarm_stays_pending_across_a_network_outage_and_a_reload(page, sprayer):
    sprayer.send_command("arm")
    page.wait_for_state("ARMED")
    page.block_urls("*/api/*")
    for phase in ("down", "up"):
        page.dispatch_pointer("touch", phase, "#disarm")
    assert page.get_text("#disarm") == "DISARM PENDING"
    page.browser.refresh()
    page.wait_for_text("#pending", "not confirmed")
    assert sprayer.armed
    assert not page.is_enabled("#arm")
    page.block_urls()
    page.wait_for_state("DISARMED")
    wait_until(lambda: not page.get_text("#pending"), "the confirmation")
    page.browser.refresh()
    assert page.get_text("#disarm") == "DISARM"


def test_disarm_is_pending_while_the_main_process_is_stalled(page, sprayer):
    sprayer.send_command("arm")
    with suspend_processes(sprayer.process.pid):
        page.wait_for_state("NO CONNECTION")
        page.find_element("#disarm").click()
        page.wait_for_text("#pending", "not confirmed")
        resumed_s = time.monotonic()
    page.wait_for_state("DISARMED")
    assert sprayer.valves.list_on_edges(resumed_s) == []


@pytest.mark.parametrize("failure", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
def test_disarm_is_resent_to_a_restarted_service_process(page, sprayer, failure):
    service_pid = sprayer.send_command("arm")["service_pid"]
    page.wait_for_state("ARMED")
    with suspend_processes(service_pid):
        page.find_element("#disarm").click()
        page.wait_for_text("#pending", "valves may be open")
        with suppress(ProcessLookupError):  # the daemon kills a hung service process
            os.kill(service_pid, failure)
        wait_until(lambda: not sprayer.armed, "the Disarm to be resent")
    page.wait_for_state("DISARMED")


def test_settings_sync_between_page_and_daemon(page, sprayer):
    for stepper, expected_text in (("#sensitivity", "6"), ("#sensitivity", "7"), ("#min-weed", "10")):
        page.find_element(f"{stepper}-up").click()
        page.wait_for_text(stepper, expected_text)
    status = sprayer.send_command("status")
    assert (status["sensitivity"], status["min_weed_mm"]) == ("high", 10)
    page.hold_button("[data-mode=broadcast]", until=lambda: sprayer.send_command("status")["mode"] == "broadcast")
    sprayer.send_command("set", mode="spot", sensitivity=1)
    page.wait_for_text("#sensitivity", "1")
    assert not page.is_enabled("#sensitivity-down")
    sprayer.send_command("refill", litres=42)
    page.wait_for_text("#tank", "42.0")
    page.click("#tank-readout")
    page.hold_button("#refill", until=lambda: "100.0 of 100 L" in page.get_text("#tank-level"))
    assert (page.get_text("#job"), page.browser.title) == (JOB_NAME, "sprayerd")


def test_a_camera_fault_is_displayed_with_an_alarm_until_cleared(page, sprayer):
    page.hold_button("#arm", until=lambda: sprayer.armed)
    sprayer.set_camera("dead")
    page.wait_for_text("[data-code=camera_lost]", "A camera sends no pictures")
    page.wait_for_text("[data-code=camera_lost]", "Check its cable and power.")
    page.wait_for_text("#state", "ARMED: FAULT")
    page.wait_for_beep()
    page.wait_for_text("#cameras", "No picture")
    assert len(page.browser.find_elements("css selector", ".nozzles [data-mark=f]")) == 8
    page.find_element("#sound").click()
    page.wait_for_text("#sound", "Silenced")
    sprayer.set_camera("green")
    wait_until(
        lambda: not page.get_text("[data-code=camera_lost]") and "No picture" not in page.get_text("#cameras"),
        "the fault to clear",
    )
    sprayer.valves.wait_open()


@pytest.mark.parametrize("failure", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "killed"])
def test_a_lost_connection_hides_the_readouts_and_recovers(page, sprayer, failure):
    page.hold_button("#arm", until=lambda: page.get_text("#state").startswith("ARMED"))
    sprayer.process.send_signal(failure)
    page.wait_for_state("NO CONNECTION")
    page.wait_for_text("#lost", "It may still be spraying")
    assert page.get_text("#speed") == page.get_text("#cameras") == ""
    assert page.is_enabled("#disarm")
    assert not page.is_enabled("#arm")
    page.wait_for_beep()
    if failure == signal.SIGKILL:
        sprayer.start()
    else:
        sprayer.process.send_signal(signal.SIGCONT)
    page.wait_for_state("DISARMED" if failure == signal.SIGKILL else "ARMED")


def test_faults_hide_no_control_on_any_viewport_and_format_their_commands(page):
    wait_until(lambda: page.find_element("#cameras img").get_property("naturalWidth"), "the camera image")
    assert page.find_element("#cameras img").value_of_css_property("object-fit") == "contain"
    required_selector = "#disarm, #arm, nav button, #sections, #panel button"
    assert page.list_layout_problems(required_selector) == []
    page.browser.execute_script("""
        const fault = { code: "test", severity: "stop", text: "A fault", effect: "closes", detail: "", sections: [] };
        const faults = Array(4).fill({ ...fault, remedy: "Run `sprayerd check <b>`, and read what it says." });
        const parseJson = Response.prototype.json;
        Response.prototype.json = async function () { return { ...(await parseJson.call(this)), faults }; };
    """)
    page.wait_for_text("[data-code=test] code", "sprayerd check <b>")
    assert "`" not in page.get_text("#faults")
    assert page.list_layout_problems(required_selector) == []


def test_a_replay_video_plays(browser, tmp_path):
    with write_video_atomically(tmp_path / "a.mp4") as path, closing(VideoEncoder(path, (64, 48), 29.97)) as encoder:
        for _ in range(6):
            encoder.write_frame(np.full((48, 64, 3), (40, 160, 220), np.uint8))
    script = """
        const video = document.createElement("video"), context = new OffscreenCanvas(1, 1).getContext("2d");
        Object.assign(video, { muted: true, src: arguments[0], onended: () => {
            context.drawImage(video, 0, 0);
            arguments[1]([...context.getImageData(0, 0, 1, 1).data]);
        } }).play().catch((error) => arguments[1](String(error)));"""
    browser.get("about:blank")
    rgba = browser.execute_async_script(
        script, f"data:video/mp4;base64,{b64encode((tmp_path / 'a.mp4').read_bytes()).decode()}"
    )
    assert rgba == pytest.approx([220, 160, 40, 255], abs=12)


def test_the_link_contains_the_token(browser, start_sprayer):
    sprayer, page = start_sprayer(cab={"port": 0, "token_file": "token"}), CabPageObject(browser)
    browser.get(sprayer.wait_for_page())
    page.wait_for_state("NO ACCESS")
    page.wait_for_text("#lost", "sprayerd cab")
    browser.get(sprayer.run_cli("cab").stdout.strip())
    page.wait_for_state("DISARMED")
    for suffix in ("?#token=mistyped-0123456789", ""):  # a wrong link does not replace the stored token
        browser.get(sprayer.url + suffix)
        page.wait_for_state("DISARMED")
    browser.get("about:blank")
