"""How soon `view` shows a large job in Chromium from a cold start, and how long `report` takes on it.

Run it from the project's root as `python -m benchmarks.viewer [JOB]`. Without a job it makes up one of 10,000
rollouts. Each time is also given as a multiple of the CPU time that one Python process takes to read the
job's results. It needs Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.large_job import write_job
from tests.support.browser import Page, open_browser

COMMAND = [sys.executable, "-m", "pytest_benchflow"]
READ_RESULTS = "import sys, pytest_benchflow.jobs.reading as jobs; jobs.read_job(sys.argv[1])"
PATIENCE_SEC = 1800


def run_timed(*command: str | Path) -> tuple[float, float]:
    """The seconds that a command takes, on the clock and of CPU."""
    start, before = time.monotonic(), os.times()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    after = os.times()
    return time.monotonic() - start, sum(after[2:4]) - sum(before[2:4])


def cpu_so_far(process: subprocess.Popen[str]) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def time_viewer(job: Path, browser: Page) -> dict[str, tuple[float, float]]:
    """The seconds from the command's start to each stage of the page, and the server's CPU time by then."""
    stages = {
        "first page": "job",
        "scores of all results": "!isPending.startsWith('The figures')",
        "tokens and costs": "job.rows.some((row) => row.tokens) || !isPending",
        "groups of failures": "job.groups.length || !isPending",
        "all reviews": "!isPending",
    }
    times = {}
    browser.open("about:blank")
    time.sleep(2)  # A user's browser has long finished starting.
    start = time.monotonic()
    with subprocess.Popen([*COMMAND, "view", job], stdout=subprocess.PIPE, text=True) as server:
        try:
            browser.open(server.stdout.readline().split()[-1])
            for stage, is_shown in stages.items():
                browser.wait_until(is_shown, PATIENCE_SEC)
                times[f"view: {stage}"] = (time.monotonic() - start, cpu_so_far(server))
        finally:
            server.terminate()
    return times


def time_table(browser: Page) -> dict[str, float]:
    """The milliseconds that the open page takes to draw the table after each kind of change."""
    changes = {
        "open": "view: 'rollouts'",
        "sort": "sort: '-why'",
        "page": "page: 2",
        "search": "text: 'key 7'",
    }
    timed = "{{ const t = performance.now(); go({{{}}}); document.body.offsetTop; performance.now() - t }}"
    return {name: browser.evaluate(timed.format(change)) for name, change in changes.items()}


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", nargs="?", type=Path)
    parser.add_argument("--rollouts", type=int, default=10_000, help="in the made-up job")
    options = parser.parse_args()
    job = options.job or write_job(scratch / "large", options.rollouts)
    run_timed(sys.executable, "-c", READ_RESULTS, job)  # So that no measure alone pays for a cold disk.
    times = {"reading the results": run_timed(sys.executable, "-c", READ_RESULTS, job)}
    with open_browser(scratch / "profile") as browser:
        times |= time_viewer(job, browser)
        table = time_table(browser)
    times["report"] = run_timed(*COMMAND, "report", job, "-o", scratch / "report.html")
    unit = times["reading the results"][1]
    for name, (seconds, cpu) in times.items():
        print(f"{name:28}{seconds:7.2f} s{cpu:7.2f} s of CPU{cpu / unit:6.1f} times the reading")
    print("the table:", ", ".join(f"{name} {ms:.0f} ms" for name, ms in table.items()))
    print(
        f"the report: {(scratch / 'report.html').stat().st_size / 1e6:.0f} MB; load {os.getloadavg()[0]:.1f}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        main(Path(folder))
