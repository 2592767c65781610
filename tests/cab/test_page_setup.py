"""The set-up page in headless Chromium, against a live daemon."""

import itertools
import socket
import time

import pytest

from hil.bench.cab import find_free_port, wait_until
from sprayerd.config.file import load_config_file
from sprayerd.daemon.systemd_notify import SystemdNotifier
from tests.cab.page_object import CabPageObject


class SetupPageObject(CabPageObject):
    def choose(self, label):
        script = """
            const isMatch = (button) => button.checkVisibility() && button.innerText === arguments[0];
            const button = [...document.querySelectorAll("button")].find(isMatch);
            button?.click();
            return Boolean(button);"""
        wait_until(lambda: self.browser.execute_script(script, label), f"the button {label}")

    def answer(self, question, label):
        self.wait_for_text("#question", question)
        self.choose(label)

    def type_answer(self, question, text):
        self.wait_for_text("#question", question)
        self.find_element("[name=answer]").send_keys(text + "\n")


def test_setup_tests_a_nozzle_calibrates_changes_the_model_and_restarts_disarmed(browser, start_sprayer, colour_model):
    sprayer, page = start_sprayer(cab={"port": find_free_port()}), SetupPageObject(browser)
    sprayer.send_command("arm")
    browser.get(sprayer.wait_for_page() + "setup")
    page.click("#start")
    assert page.get_text("#message") == "Disarm the sprayer to start set-up."
    assert sprayer.request("/api/setup/start", {}).status == 409
    page.click("#disarm")
    page.hold_button("#start", until=lambda: page.get_text("#job") == "The sprayer is stopped")
    assert sprayer.post_command("arm").status == 409
    start_s = time.monotonic()

    page.choose("Camera 1")
    page.wait_for_text("#captions", "Exposure: ")
    wait_until(lambda: page.find_element("#image").get_property("naturalWidth") == 320, "the live view")
    assert page.list_layout_problems("#disarm, #choices button") == []
    page.choose("Done")

    page.choose("Nozzle test")
    page.answer("which nozzle", "3")
    page.wait_for_text("#question", "clean water")
    assert sprayer.valves.list_on_edges(start_s) == []
    page.choose("Yes")
    page.wait_for_text("#question", "which nozzle")
    assert {edge.valve for edge in sprayer.valves.list_on_edges(start_s)} == {2}
    page.choose("Done")

    page.choose("Calibration")
    page.type_answer("Paper", "")
    page.wait_for_text("#sheets", "Download board.pdf")
    assert sprayer.request("/api/setup/sheets/board.pdf").body.startswith(b"%PDF")
    page.type_answer("ruler", "")
    for step_number in itertools.count(1):
        page.wait_for_text("#question", f"Step {step_number} ")
        if "the flow" in page.get_text("#question"):
            break
        page.choose("No")
    page.choose("Yes")
    page.answer("clean water", "Yes")
    page.wait_for_text("#question", "under nozzle 1")
    answer = {"action": "answer", "prompt_id": sprayer.request("/api/setup").json["task"]["prompt"]["id"]}
    start_s = time.monotonic()
    page.choose("Enter")  # opens the valve for 30 s
    wait_until(lambda: sprayer.valves.list_on_edges(start_s), "the valve to open")
    assert sprayer.request("/api/setup/command", answer).status == 409
    page.click("#disarm")
    page.wait_for_text("#error", "Stopped, with the valves closed")
    sprayer.valves.wait_closed()
    wait_until(lambda: page.get_text("#back") == "Back", "the task to exit")
    page.choose("Back")

    (sprayer.directory / "damaged.onnx").write_text("not a model")
    colour_model().move_into(sprayer.directory)
    page.choose("Model")
    page.answer("The model is green", "damaged.onnx")
    page.wait_for_text("#messages", "Not saved: damaged.onnx")
    page.answer("The model is green", "colours.onnx")
    page.wait_for_text("#messages", "The model is now colours.onnx")
    page.choose("Back")
    page.choose("Finish")
    page.wait_for_state("DISARMED")
    assert sprayer.send_command("status")["pid"] == sprayer.process.pid
    assert load_config_file(sprayer.config_path).detector.model == "colours.onnx"
    browser.get("about:blank")
    assert [line for line in browser.get_log("browser") if line["source"] != "network"] == []


@pytest.mark.parametrize(("will_restart", "expected"), [(True, b"WATCHDOG_USEC=0"), (False, b"STOPPING=1")])
def test_the_watchdog_is_disabled_only_during_setup(tmp_path, monkeypatch, will_restart, expected):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(tmp_path / "notify"))
        monkeypatch.setenv("NOTIFY_SOCKET", manager.getsockname())
        monkeypatch.setenv("WATCHDOG_USEC", "2000000")
        SystemdNotifier().send_stopping(will_restart=will_restart)
        SystemdNotifier().send_ready()
        assert [manager.recv(99) for _ in range(3)] == [expected, b"READY=1", b"WATCHDOG_USEC=2000000"]
