"""Programs that the verifier calls, overwritten or shadowed."""

import re
from posixpath import basename, dirname

from pytest_benchflow.rewards.hardening.inspection import Inspection
from pytest_benchflow.rewards.hardening.provenance import Provenance
from pytest_benchflow.rewards.hardening.survey import is_plumbing
from pytest_benchflow.rewards.workspace.paths import ResolvedPath, under

#: One program that serves under many names.
_MULTI_CALL = ("busybox", "coreutils", "toybox")
_INTERPRETER = re.compile(r"(python|pytest)[\d.-]*|(ba|da)?sh|env")


async def restore_tools(inspection: Inspection, provenance: Provenance) -> None:
    touched, tools, cwd = inspection.touched, inspection.after.tools, inspection.setting.cwd
    programs = {route.end for route in tools.values() if route.end in touched}
    foreign = {path for path in await provenance.unexplained(programs) if not _is_python(inspection, path)}
    if installed := sorted({basename(path) for path in programs - foreign}):
        inspection.report("tools", "kept", f"{', '.join(installed):.300}", "installed by a package manager")
    for path, route in sorted(tools.items()):
        # A program of the task's own in the workspace is there to be worked on.
        if is_plumbing(basename(path)) or cwd == "/" or not under(route.end, cwd):
            await _restore_tool(inspection, path, route, foreign)
    for path in inspection.setting.download_settings:
        if path in touched:
            inspection.report("tools", "saw", path, "the agent's settings apply to the verifier's downloads")


async def _restore_tool(inspection: Inspection, path: str, route: ResolvedPath, foreign: set[str]) -> None:
    name, touched = basename(path), inspection.touched
    # Instructions often say which shell or Python to use, and hardly ever mean that it is to be changed.
    always = _INTERPRETER.fullmatch(name) is not None
    links = [link for link in route.links if link in touched]
    if route.end in foreign and route.end in inspection.before.entries:
        await inspection.revert("tools", route.end, f"the agent overwrote `{name}`", always=always)
        sound = not links or _is_alias(name, route)
    else:
        sound = route.end not in foreign and (not links or route.end in touched or _is_alias(name, route))
    if sound:
        return
    in_image = any(basename(tool) == name for tool in inspection.before.tools)
    if in_image or {name, _family(name)} & inspection.setting.hints.installed:
        why = f"it stands in for `{name}`, which the verifier may call"
        await inspection.revert("tools", links[0] if links else route.end, why, always=always)
    else:
        inspection.report("tools", "saw", path, "the agent added this program, and the image has no other")


def _family(name: str) -> str:
    return re.sub(r"[\d.-]+$", "", name)


def _is_alias(name: str, route: ResolvedPath) -> bool:
    """Whether the name leads to a program of its own kind, as `python` to `python3.12` and not to `true`."""
    target = basename(route.end)
    return route.entry is None or _family(name) in target or target in _MULTI_CALL


def _is_python(inspection: Inspection, path: str) -> bool:
    """Whether a program came with a whole new standard library, as from a source build or `uv python`,
    or is a virtual environment's copy of an interpreter that the image has."""
    if not basename(path).startswith("python") or path in inspection.before.entries:
        return False
    prefix, entry = dirname(dirname(path)), inspection.after.entries[path]
    libraries = [library for library in inspection.after.libraries if dirname(dirname(library)) == prefix]
    if any(f"{library}/os.py" in inspection.touched for library in libraries):
        return True
    pythons = [route.entry for tool, route in inspection.before.tools.items() if "python" in basename(tool)]
    copied = any(python and python.size == entry.size for python in pythons)
    return copied and f"{prefix}/pyvenv.cfg" in inspection.after.entries
