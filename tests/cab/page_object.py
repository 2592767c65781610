"""Drives a page in headless Chromium."""

import shutil
from contextlib import suppress

from selenium import webdriver
from selenium.common import exceptions
from selenium.webdriver import ActionChains

from hil.bench.cab import wait_until

HIDDEN_ELEMENT_ERRORS = (
    exceptions.ElementClickInterceptedException,
    exceptions.ElementNotInteractableException,
    exceptions.StaleElementReferenceException,
)
BEEP_COUNTER_SCRIPT = """
    window.beeps = 0;
    const start = OscillatorNode.prototype.start;
    OscillatorNode.prototype.start = function (...when) { window.beeps++; start.apply(this, when); };
"""
# Phones both ways up, without the browser's own bars, and a tablet.
VIEWPORTS_PX = [(320, 568), (390, 740), (667, 331), (844, 390), (768, 1024), (1180, 760)]
LAYOUT_CHECK_SCRIPT = """
    const problems = [], describe = (element) => element.id || element.name || element.innerText.slice(0, 30);
    for (const element of document.querySelectorAll("body *:not(svg *)")) {
        if (!element.checkVisibility()) continue;
        const box = element.getBoundingClientRect(), style = getComputedStyle(element);
        const isTarget = element.matches("button, select, input:not([type=checkbox])");
        if (isTarget && Math.min(box.width, box.height) < 55.9) problems.push(`small: ${describe(element)}`);
        if (box.left < -0.5 || box.right > innerWidth + 0.5) problems.push(`off screen: ${describe(element)}`);
        const mayOverflow = style.textOverflow === "ellipsis" || element.matches("input, select, .nozzles");
        const isTooWide = element.clientWidth && element.scrollWidth > element.clientWidth + 1;
        const isTooHigh = style.overflowY === "hidden" && element.scrollHeight > element.clientHeight + 1;
        if (!mayOverflow && (isTooWide || isTooHigh)) problems.push(`clipped: ${describe(element)}`);
    }
    for (const element of document.querySelectorAll(arguments[0])) {
        const { left, right, top, bottom } = element.getBoundingClientRect(), x = (left + right) / 2;
        if (![top + 2, bottom - 2].every((y) => element.contains(document.elementFromPoint(x, y)))) {
            problems.push(`hidden: ${describe(element)}`);
        }
    }
    return problems;
"""


def start_browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    offline_arguments = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    for argument in ("--headless=new", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", *offline_arguments):
        options.add_argument(argument)
    options.add_argument("--hide-scrollbars")  # a phone's take no width
    browser = webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))
    browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": BEEP_COUNTER_SCRIPT})
    return browser


class CabPageObject:
    def __init__(self, browser):
        self.browser = browser

    def find_element(self, selector):
        return self.browser.find_element("css selector", selector)

    def get_text(self, selector):
        """Return the element's text, or "" if it is not visible."""
        script = "const e = document.querySelector(arguments[0]); return e?.checkVisibility() ? e.innerText : ''"
        return self.browser.execute_script(script, selector)

    def wait_for_text(self, selector, expected_text):
        wait_until(lambda: expected_text in self.get_text(selector), f"{selector} to contain {expected_text}")

    def wait_for_state(self, state):
        wait_until(lambda: self.get_text("#state").partition(":")[0] == state, state)

    def is_enabled(self, selector):
        return self.find_visible_element(selector).get_attribute("aria-disabled") != "true"

    def click(self, selector):
        def attempt_click():
            # On a loaded host, a lapse of the connection can hide the screen at any moment.
            with suppress(*HIDDEN_ELEMENT_ERRORS):
                self.find_visible_element(selector).click()
                return True

        wait_until(attempt_click, f"a click on {selector}")

    def find_visible_element(self, selector):
        script = """
            const element = [...document.querySelectorAll(arguments[0])].find((match) => match.checkVisibility());
            element?.scrollIntoView({ block: "nearest" });
            return element;"""
        return wait_until(lambda: self.browser.execute_script(script, selector), selector)

    def list_layout_problems(self, required_selector="#disarm"):
        """Check every viewport. The elements that match `required_selector` must be reachable without scrolling."""
        problems = []
        for size_px in VIEWPORTS_PX:
            self.resize_viewport(*size_px)
            problems += [
                f"{size_px} {text}" for text in self.browser.execute_script(LAYOUT_CHECK_SCRIPT, required_selector)
            ]
        self.resize_viewport(*VIEWPORTS_PX[1])
        return problems

    def hold_button(self, selector, until):
        """Hold again if the page reports a failure: on a loaded host the connection can lapse during a hold."""

        def attempt_hold():
            element = self.find_visible_element(selector)
            self.browser.execute_script("document.querySelector('#message').hidden = true")
            ActionChains(self.browser, duration=0).click_and_hold(element).perform()
            wait_until(lambda: until() or self.get_text("#message:not(.success)"), f"{selector} to act")
            ActionChains(self.browser, duration=0).release().perform()
            return until()

        def is_done():
            with suppress(*HIDDEN_ELEMENT_ERRORS):
                return self.is_enabled(selector) and attempt_hold()

        wait_until(is_done, f"{selector} to act")

    def get_centre(self, selector):
        box = self.find_element(selector).rect
        return {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}

    def dispatch_pointer(self, device, phase, selector, down_px=0):
        """Send trusted input. `device` is "touch" or "mouse"; `phase` is "down", "move" or "up"."""
        point = self.get_centre(selector)
        point["y"] += down_px
        if device == "touch":
            event_type = {"down": "touchStart", "move": "touchMove", "up": "touchEnd"}[phase]
            event = {"type": event_type, "touchPoints": [] if phase == "up" else [point]}
        else:
            event_type = {"down": "mousePressed", "move": "mouseMoved", "up": "mouseReleased"}[phase]
            event = {"type": event_type, "button": "left", "clickCount": 1, **point}
        self.browser.execute_cdp_cmd(f"Input.dispatch{device.title()}Event", event)

    def block_urls(self, *patterns):
        self.browser.execute_cdp_cmd("Network.enable", {})
        self.browser.execute_cdp_cmd("Network.setBlockedURLs", {"urls": patterns})

    def wait_for_beep(self):
        self.browser.execute_script("beeps = 0")
        wait_until(lambda: self.browser.execute_script("return beeps"), "a beep")

    def resize_viewport(self, width_px, height_px):
        metrics = {"width": width_px, "height": height_px, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
