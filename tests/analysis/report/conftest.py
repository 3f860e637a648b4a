"""Fixtures that open a report in Chromium."""

import base64
import json
import os
import shutil
import subprocess

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

QUIET_FLAGS = [
    *("headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"),
    *("disable-background-networking", "disable-component-update"),
]


@pytest.fixture(scope="session")
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    driver = shutil.which("chromedriver")
    if not program or not driver:
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in QUIET_FLAGS:
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def open_report(chromium, tmp_path):
    """Open a report. At teardown, check that it made no request and logged no error."""
    tabs = []

    def open_page(path, **screen):
        tabs.append(ReportTab(chromium, path, tmp_path / "downloads", **screen))
        return tabs[-1]

    yield open_page
    assert chromium.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in chromium.get_log("performance")]
    sent = [event["params"] for event in events if event["method"] == "Network.requestWillBeSent"]
    pages = {tab.url for tab in tabs}
    requested = {event["request"]["url"] for event in sent if event["documentURL"] in pages}
    assert {url for url in requested if not url.startswith(("data:", "blob:"))} == pages


@pytest.fixture
def compile_to_text(tmp_path):
    """A function that compiles LaTeX with pdflatex, and returns the text within the pages."""
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("needs pdflatex and pdftotext on PATH")

    def compile_source(source, packages="booktabs"):
        preamble = rf"\documentclass[12pt]{{article}}\usepackage{{{packages}}}\begin{{document}}"
        (tmp_path / "paper.tex").write_text(f"{preamble}\n{source}\n\\end{{document}}")
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert process.returncode == 0, process.stdout
        assert "Float too large" not in process.stdout
        command = ["pdftotext", "-layout", tmp_path / "paper.pdf", "-"]
        return subprocess.check_output(command, text=True)

    return compile_source


class ReportTab:
    """A browser tab that shows a report."""

    def __init__(self, browser, path, downloads, width=1280, height=800, scheme="light"):
        self.browser, self.url, self.downloads = browser, path.as_uri(), downloads
        command = browser.execute_cdp_cmd
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 500}
        command("Emulation.setDeviceMetricsOverride", screen)
        command("Emulation.setTouchEmulationEnabled", {"enabled": screen["mobile"]})
        preference = {"name": "prefers-color-scheme", "value": scheme}
        command("Emulation.setEmulatedMedia", {"features": [preference]})
        command(
            "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(downloads)}
        )
        browser.get("about:blank")  # A new history entry, without an earlier test's choices.
        browser.get(self.url)
        self.wait_until_ready()

    def wait_until_ready(self):
        self.wait_until(lambda: self.evaluate("document.body.dataset.ready"))

    def wait_until(self, condition):
        return WebDriverWait(self.browser, 30, poll_frequency=0.02).until(lambda _: condition())

    def evaluate(self, expression, *arguments):
        return self.browser.execute_script(f"return {expression}", *arguments)

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def find_all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def get_texts(self, selector):
        elements = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{elements}.map(each => each.textContent.trim())")

    def get_column(self, heading, table=".explorer"):
        """Return the cells under `heading`, on the current page of `table`."""
        index = self.get_texts(f"{table} th").index(heading) + 1
        return self.get_texts(f"{table} tbody td:nth-child({index})")

    def sort(self, heading):
        self.browser.find_element(By.XPATH, f"//th/button[text()='{heading}']").click()

    def filter(self, heading, text):
        box = self.find(f"[aria-label='Filter by {heading}']")
        box.send_keys(Keys.CONTROL, "a", Keys.NULL, Keys.DELETE, text)

    def get_curves(self, chart=".picked"):
        """Scroll to `chart`, and return the x and y of its lines by name."""
        plot = self.find(f"{chart} .plot")
        self.evaluate("arguments[0].scrollIntoView()", plot)
        self.wait_until(lambda: self.evaluate("arguments[0].layout !== undefined", plot))
        lines = "arguments[0].data.filter(each => each.name).map(each => [each.x, each.y])"
        return dict(
            zip(self.get_texts(f"{chart} .legendtext"), self.evaluate(lines, plot), strict=True)
        )

    def get_axis_ranges(self, chart=".picked"):
        layout = f"document.querySelector('{chart} .plot').layout"
        return self.evaluate(f"[{layout}.xaxis.range, {layout}.yaxis.range]")

    def drag_to_zoom(self, chart=".picked"):
        [x_range, _] = self.get_axis_ranges(chart)
        area = self.find(f"{chart} .nsewdrag")
        ActionChains(self.browser).drag_and_drop_by_offset(area, 120, 60).perform()
        self.wait_until(lambda: self.get_axis_ranges(chart)[0] != x_range)

    def tap(self, selector):
        """Touch an element's center, and wait for the mouse events that the browser adds."""
        self.browser.execute_script(
            "window.isTapComplete = false;"
            "addEventListener('mouseup', () => setTimeout(() => (isTapComplete = true)), true);"
        )
        box = self.evaluate("arguments[0].getBoundingClientRect()", self.find(selector))
        point = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for event, points in (("touchStart", [point]), ("touchEnd", [])):
            parameters = {"type": event, "touchPoints": points}
            self.browser.execute_cdp_cmd("Input.dispatchTouchEvent", parameters)
        self.wait_until(lambda: self.evaluate("isTapComplete"))

    def download(self, target):
        """Click an element or a selector's, and return the path of the downloaded file."""
        shutil.rmtree(self.downloads, ignore_errors=True)
        self.downloads.mkdir()
        (self.find(target) if isinstance(target, str) else target).click()

        def get_finished_file():
            files = list(self.downloads.iterdir())
            is_complete = len(files) == 1 and files[0].suffix != ".crdownload"
            return is_complete and not files[0].name.startswith(".") and files[0]

        return self.wait_until(get_finished_file)

    def print_to_pdf(self):
        pdf = self.browser.execute_cdp_cmd("Page.printToPDF", {"preferCSSPageSize": True})
        return base64.b64decode(pdf["data"])
