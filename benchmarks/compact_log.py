"""How much smaller a job's logs of model calls are in their compact form, and what writing that costs.

Run it as `python benchmarks/compact_log.py JOB`, on logs of either form. It changes nothing.
"""

import argparse
import gzip
import json
import sys
import time
from pathlib import Path

from pytest_benchflow.core.call_log import logged_lines
from pytest_benchflow.core.line_deltas import LineEncoder


def measure(rollout: Path) -> str | None:
    """A line with the sizes, and the CPU time of encoding as a share of that of parsing the same lines."""
    lines = list(logged_lines(rollout))
    if not lines:
        return None
    start = time.process_time()
    compact = sum(map(len, map(LineEncoder().encode, lines)))
    encoded = time.process_time()
    for line in lines:
        json.loads(line)
    share = (encoded - start) / (time.process_time() - encoded)
    plain = b"".join(lines)
    return (
        f"{rollout.name}: {len(lines)} calls, {len(plain) / 1e6:.1f} MB; "
        f"gzip 1/{len(plain) / len(gzip.compress(plain)):.1f}; "
        f"compact 1/{len(plain) / compact:.0f}, written in {share:.1f} times the CPU of json.loads"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    job = parser.parse_args().job
    if not (rows := list(filter(None, map(measure, sorted(job.glob("*/")))))):
        sys.exit(f"{job}: has no rollout with a log of model calls. Name a job that ran with a model.")
    print("\n".join(rows))
