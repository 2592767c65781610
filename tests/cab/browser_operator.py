"""The operator of `hil.bench.day`, using only the page on a phone's screen."""

from hil.bench.cab import wait_until
from tests.cab.page_object import CabPageObject


class BrowserOperator(CabPageObject):
    def __init__(self, browser, section, directory):
        super().__init__(browser)
        self._section, self._directory = section, directory
        self.resize_viewport(390, 740)
        browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(directory)})
        browser.get(section.url)
        self.wait_for_state("DISARMED")

    def open_screens(self, *names):
        for name in names:
            self.click_until(f"button[data-open={name}]", lambda screen=name: self.get_screen() == screen)

    def get_screen(self):
        return self.browser.execute_script("return document.body.dataset.currentScreen")

    def click_until(self, selector, condition):
        """Click again after a message, or after a lapse of the connection has hidden the screen."""

        def attempt_click():
            if not condition():
                self.click(selector)
            return wait_until(lambda: condition() or self.get_text("#message:not(.success)"), selector) and condition()

        wait_until(attempt_click, f"{selector} to act")

    def fill_inputs(self, form_selector, values):
        """One script, since each simulated key takes a round trip."""
        script = """
            for (const [name, text] of Object.entries(arguments[1])) {
                arguments[0].elements[name].focus();
                arguments[0].elements[name].select();
                if (!document.execCommand("insertText", false, text)) return false;
            }
            return true;"""
        form, texts = self.find_visible_element(form_selector), {name: str(value) for name, value in values.items()}
        wait_until(lambda: self.browser.execute_script(script, form, texts), f"the inputs of {form_selector}")

    def add_product(self, product):
        self.open_screens("jobs", "products", "product")
        self.fill_inputs("#product-form", {key: str(value).replace(".", ",") for key, value in product.items()})
        self.click("#product-form button")
        self.wait_for_text("#product-list", product["name"])

    def upload_boundary(self, filename, content):
        (self._directory / filename).write_bytes(content)
        self.find_element("input[data-role=boundary]").send_keys(str(self._directory / filename))

    def add_field(self, name, filename, content):
        self.open_screens("jobs", "fields", "field")
        self.fill_inputs("#field-form", {"name": name})
        self.upload_boundary(filename, content)
        self.find_visible_element("#preview-map .boundary path")
        assert name not in [field["name"] for field in self._section.request("/api/fields").json["fields"]]
        self.click("#accept-preview")
        self.find_visible_element("#field-map .boundary path")
        self.click("#field-form button")
        self.wait_for_text("#field-list", name)

    def start_job(self, field_name, product_name, operator_name):
        wait_until(lambda: self._section.request("/api/fields").json["nearest_id"], "a position")
        self.open_screens("jobs", "new-job")
        script = """
            const { field_id, product_id, growing } = document.querySelector("#new-job-form").elements;
            product_id.selectedIndex = [...product_id.options].findIndex((option) => option.text === arguments[0]);
            growing.value = "fallow";
            return product_id.value && field_id.selectedOptions[0].text;"""
        assert wait_until(lambda: self.browser.execute_script(script, product_name), "the lists").startswith(field_name)
        self.fill_inputs("#new-job-form", {"operator": operator_name, "weather.wind_kmh": 12})
        self.click_until("#start-new-job", lambda: self.get_screen() != "new-job")
        wait_until(lambda: self.get_screen() == "spray" or self.get_text("#message"), "the start")
        self.click_until("#job-controls [data-job-action=start]", lambda: self.get_screen() == "spray")
        self.wait_for_text("#job", field_name)

    def change_job(self, action):
        self.open_screens("jobs")
        selector = f"#loaded-job-controls [data-job-action={action}]"
        if action == "finish":
            self.hold_button(selector, until=lambda: self.get_screen() == "job")
        elif action == "pause":
            self.click_until(selector, lambda: self.get_text("#job").startswith("Paused"))
        else:
            self.click_until(selector, lambda: self.get_screen() == "spray")

    def arm(self):
        self.open_screens("map")
        self.hold_button("#arm", until=lambda: self.get_text("#state").startswith("ARMED"))

    def disarm(self):
        self.click("#disarm")
        self.wait_for_state("DISARMED")

    def refill(self):
        self.open_screens("more", "tank")
        self.hold_button("#refill", until=lambda: self.get_text("#undo-refill"))

    def download(self, job_id, name):
        self.browser.get(f"{self._section.url}?screen=job&id={job_id}")
        return self.click_to_download(f"[data-download='{name}']", name)

    def click_to_download(self, selector, name):
        wait_until(lambda: self.is_enabled(selector), "the download")
        self.click(selector)
        path = wait_until(lambda: next(self._directory.glob(f"*{name}"), None), name)
        content = wait_until(path.read_bytes, name)
        path.unlink()
        return content
