"""What a release makes public, as lines of text that a later release must still have.

To record a release, run this with that release on the path: `python surface.py > COMMIT/surface.json`.
With a record's path as its argument, it prints what the installed code no longer has.

The `surface_*.py` modules make the lines. They use only what is public, so they run on every release. To
guard something more, extend one of them, and record each release again from that release's own code.
"""

import json
import sys
from pathlib import Path

from surface_commands import command_surface, pytest_surface
from surface_python import python_lines, python_surface
from surface_samples import sample_surface

#: A line that starts with this is a demand on users, so a later release may drop it but not add one.
DEMAND = "demands "


def breaks(released):
    """Each way in which a program written against the `released` surface could fail now."""
    now = pytest_surface() | command_surface() | sample_surface()
    for path, lines in released.items():
        try:
            present = python_lines(path, lines) if path.startswith("pytest_benchflow") else now[path]
        except (ImportError, AttributeError, KeyError):
            yield f"{path}: is gone"
            continue
        for line in lines:
            if line not in present and not line.startswith(DEMAND):
                yield f"{path}: lost `{line}`"
        for line in present:
            if line.startswith(DEMAND) and line not in lines:
                yield f"{path}: now {line}"


if __name__ == "__main__":
    if sys.argv[1:]:
        print(*breaks(json.loads(Path(sys.argv[1]).read_bytes())), sep="\n", end="")
    else:
        whole = python_surface() | pytest_surface() | command_surface() | sample_surface()
        entries = (
            f"{json.dumps(path)}: {json.dumps(list(dict.fromkeys(lines)))}" for path, lines in whole.items()
        )
        print("{", ",\n".join(entries), "}", sep="\n")
