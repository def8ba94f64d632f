"""The table of what each backend can do is made from what they declare."""

import os
import re
from pathlib import Path
from typing import get_args

from pytest_benchflow.core.backend import Feature, ProviderSettings
from pytest_benchflow.sandbox.registry import BACKENDS

PAGE = Path(__file__).parents[2] / "docs/cloud.md"
NAMES = ("docker", "remote-docker", "podman", "local", "daytona", "modal")
#: These are known only once a machine has been asked.
VARYING = {("local", "users")} | {
    (name, limit) for name in NAMES[:3] for limit in ("cpus", "memory", "storage")
}


def table():
    capabilities = {name: BACKENDS.load(name)(ProviderSettings()).capabilities for name in NAMES}

    def cell(name, feature):
        has = capabilities[name].features
        lacks = " or ".join(
            f"`{each}`" for each in sorted(capabilities[name].excludes.get(feature, set()) & has)
        )
        yes = f"not with {lacks}" if lacks else "yes"
        if (name, feature) in VARYING:
            return "depends"
        return yes if feature in has else "no"

    rows = [["", *(f"`{name}`" for name in NAMES)], ["---"] * (len(NAMES) + 1)]
    rows.append(
        ["The task's own image", *("yes" if capabilities[name].task_image else "no" for name in NAMES)]
    )
    rows += [[f"`{feature}`", *(cell(name, feature) for name in NAMES)] for feature in get_args(Feature)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def test_the_table_is_current():
    current = re.sub(r"(?s)(test_table.py -->\n).*(<!-- End)", rf"\1\n{table()}\n\2", PAGE.read_text())
    if os.environ.get("UPDATE_DOCS"):
        PAGE.write_text(current)
    assert PAGE.read_text() == current and table() in current
