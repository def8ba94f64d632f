"""A pytest plugin that notes its process's memory after each item, in `$RECORD_MEMORY_DIR/NAME.json`."""

import json
import os
from array import array
from pathlib import Path

_samples = array("d")


def _megabytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def pytest_runtest_logfinish() -> None:
    _samples.append(_megabytes("VmRSS"))


def pytest_unconfigure(config) -> None:
    """`growth` is the last figure over the one after a tenth of the items, when all is imported."""
    if _samples:
        name = getattr(config, "workerinput", {}).get("workerid", "main")
        figures = {"peak": _megabytes("VmHWM"), "growth": _samples[-1] / _samples[len(_samples) // 10]}
        Path(os.environ["RECORD_MEMORY_DIR"], f"{name}.json").write_text(json.dumps(figures))
