"""The report on Collision and on ten times its grid: size, time to write, and time in a browser.

python -m benchmarks.report [DIR] measures the page of a finished results directory instead.
It needs chromium and chromedriver.
"""

import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from selenium import webdriver

from benchmarks.measuring import BARE, RLSWEEP, measure_command, print_row
from ray_experiments.reporting import drawing, report
from ray_experiments.results.results import load_results

BROWSER_FLAGS = ["--headless", "--no-sandbox", "--disable-background-networking"]
TEN_TIMES = [f"lmbda={[step / 120 for step in range(120)]}", "runs=5", "steps=100"]
TEN_TIMES.append(TEN_TIMES[0].replace("lmbda", "zeta"))

# Both scripts return milliseconds, up to the frame that shows the result.
UNTIL_USABLE = """
const done = arguments[0];
(function check() {
  const isUsable = document.body.dataset.ready && document.querySelector(".leaders .legendtext");
  requestAnimationFrame(isUsable ? () => done(performance.now()) : check);
})();
"""
PICK_A_ROW = """
const [index, done] = arguments;
document.querySelector(".picked").scrollIntoView();
setTimeout(() => {
  const start = performance.now();
  document.querySelectorAll(".explorer tbody tr")[index].click();
  requestAnimationFrame(() => setTimeout(() => done(performance.now() - start)));
}, 300);
"""


def measure_in_browser(page: Path) -> None:
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or "chromium"
    for flag in [*BROWSER_FLAGS, "--window-size=1280,900"]:
        options.add_argument(flag)
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as browser:
        browser.get(page.as_uri())
        print_row(
            "  until usable", browser.execute_async_script(UNTIL_USABLE) / 1000, "s", maximum=2
        )
        pick_seconds = [
            browser.execute_async_script(PICK_A_ROW, index) / 1000 for index in range(3, 11)
        ]
    print_row(
        "  drawing a picked curve, median of 8", statistics.median(pick_seconds), "s", maximum=0.2
    )
    print_row("  drawing a picked curve, slowest", max(pick_seconds), "s", maximum=0.2)


def measure_report(directory: Path) -> float:
    """Print the measurements of `directory`, and return the seconds that its page takes."""
    results = load_results(directory)
    print(f"{results.plan.name}, {len(results.instances):,} instances")
    drawing.save_figures(results)
    start = time.perf_counter()
    page = report.write_report(results)
    seconds = time.perf_counter() - start
    print_row("  writing the page, given the figures", seconds, "s")
    print_row("  the page", page.stat().st_size / 1e6, "MB", maximum=12)
    with tempfile.TemporaryDirectory() as temp_directory:
        cost = measure_command(
            [*RLSWEEP, "report", str(directory), "--out", temp_directory], temp_directory
        )
    print_row("  rlsweep report, drawing every figure", cost.seconds, "s", maximum=10)
    measure_in_browser(page)
    return seconds


def main() -> None:
    if sys.argv[1:]:
        measure_report(Path(sys.argv[1]).resolve())
        return
    with tempfile.TemporaryDirectory() as directory:
        run = measure_command([*RLSWEEP, "run", "collision", "--out", "whole"], directory)
        seconds = measure_report(Path(directory, "whole"))
        share = 100 * seconds / (run.seconds - seconds)
        print_row("  what the page adds to rlsweep run", share, "%", maximum=10)
        overrides = [f"--set={override}" for override in TEN_TIMES]
        measure_command(
            [*RLSWEEP, "run", "collision", "--out", "large", *overrides, *BARE], directory
        )
        measure_report(Path(directory, "large"))


if __name__ == "__main__":
    main()
